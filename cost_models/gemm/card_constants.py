"""How each Blackwell card differs from the Hopper cards that the other constants come from.

``python -m benchmarks.fitting cards`` writes the file.
"""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from autotune_model.cost_models.arrays import Floats
from autotune_model.cost_models.gemm.features import ROW
from autotune_model.cost_models.gemm.kernels import Operands
from autotune_model.tactics.device import Device

CARDS_FILE = Path(__file__).parents[1] / "data" / "card_constants.json"
ANY_OPERANDS = ("launch", "memory")  # The other factors hold for FP4 MMAs only.


class CardConstants(NamedTuple):
    factors: Mapping[str, float]  # On the roofline's costs.
    # In log latency, for each unit of a product of features, such as "swap_ab*waves". They order
    # kernels that the roofline cannot tell apart.
    offsets: Mapping[str, float]


@cache
def card_constants(device: Device, operands: Operands) -> CardConstants:
    """This card's, or else those of a card of its generation. Empty if there is none."""
    cards = json.loads(CARDS_FILE.read_bytes())["cards"]
    nearest = min(
        (card for card in cards if card["sm_version"] // 10 == device.sm_version // 10),
        key=lambda card: (card["name"] != device.name, abs(card["sm_version"] - device.sm_version)),
        default=None,
    )
    if nearest is None:
        return CardConstants({}, {})
    if operands.act_bytes >= 1:
        return CardConstants({name: nearest["factors"][name] for name in ANY_OPERANDS}, {})
    return CardConstants(nearest["factors"], nearest["offsets"])


def product_of(names: str, points: Floats) -> Floats:
    product: Floats = np.prod([points[ROW[name]] for name in names.split("*")], axis=0)
    return product
