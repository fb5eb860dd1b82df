"""What each Blackwell card achieves on NVFP4 GEMMs: the tactic model's prior for that card.

``python -m benchmarks.fit_card_constants`` writes the file, from NVIDIA's published tables.
"""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

from autotune_model.tactics.device import Device

CONSTANTS_FILE = Path(__file__).parents[1] / "data" / "card_constants.json"


class CardConstants(NamedTuple):
    launch_us: float  # One GEMM of next to no work, in a CUDA graph.
    memory_efficiency: float  # Of the datasheet bandwidth, streaming weights.
    fp4_math_efficiency: float  # Of the datasheet FP4 rate, in the main loop.
    # The roofline's figures are for 16-bit MMAs. With FP4 ones, these multiply its costs of
    fp4_latency_factor: float = 1.0  # stepping along K,
    fp4_feed_factor: float = 1.0  # and moving tiles from L2 into an SM.


@cache
def card_constants(device: Device) -> CardConstants | None:
    """This card's, or else those of a card of its generation. None if there is none."""
    cards = json.loads(CONSTANTS_FILE.read_bytes())["cards"]
    nearest = min(
        (card for card in cards if card["sm_version"] // 10 == device.sm_version // 10),
        key=lambda card: (card["name"] != device.name, abs(card["sm_version"] - device.sm_version)),
        default=None,
    )
    return nearest and CardConstants(*(nearest[name] for name in CardConstants._fields))
