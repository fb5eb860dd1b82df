"""Writes each Blackwell card's constants for the tactic model, from NVIDIA's published tables."""

import json
from importlib.metadata import version
from typing import Any

import numpy as np

from autotune_model.cost_models.arrays import Floats
from autotune_model.cost_models.card_constants import CONSTANTS_FILE, CardConstants
from autotune_model.cost_models.database.operators import PROFILES
from autotune_model.tactics.device import Device
from autotune_model.tactics.known_devices import known_device
from benchmarks.published_tables import BLACKWELL, VERSIONS, measured

FORMAT_VERSION = 1
NVFP4_BYTES = PROFILES["nvfp4"].element_bytes
# The tuner times short bursts, and longer runs than this are slowed by the power limit.
MAX_BURST_US = 1000


def fitted_file() -> dict[str, Any]:
    cards = []
    for system in BLACKWELL:
        device = known_device(system)
        assert device is not None
        constants = {name: round(value, 3) for name, value in fit(system, device)._asdict().items()}
        cards.append({"name": device.name, "sm_version": device.sm_version, **constants})
    credit = (
        f"Derived from the GEMM tables of aiconfigurator-core {version('aiconfigurator-core')}, "
        "copyright NVIDIA Corporation & Affiliates, Apache License 2.0."
    )
    return {"format": FORMAT_VERSION, "credit": credit, "cards": cards}


def fit(system: str, device: Device) -> CardConstants:
    """Each constant is the median over the rows that it alone decides."""
    # An NVFP4 row is two kernels, as it also quantises the activations. A bfloat16 row is one.
    launch_us = _floor_us(*_fastest_framework(system, "bfloat16"))
    sizes, latency_us = _fastest_framework(system, "nvfp4")
    m, n, k = sizes
    working_us = latency_us - _floor_us(sizes, latency_us)
    bytes_per_us = device.memory_bytes_per_s / 1e6

    # The collectors never flush L2, so only weights well past its size come from memory.
    weight_bytes = NVFP4_BYTES * n * k
    streams = (m <= 16) & (weight_bytes > 2 * device.l2_bytes) & (n >= 128 * device.sm_count)
    memory_efficiency = np.median(weight_bytes[streams] / working_us[streams]) / bytes_per_us

    quantize_us = (2 + NVFP4_BYTES) * m * k / (bytes_per_us * memory_efficiency)
    computes = (np.min(sizes, axis=0) >= 4096) & (m % 256 == 0) & (latency_us < MAX_BURST_US)
    flops = np.median((2e6 * m * n * k)[computes] / (working_us - quantize_us)[computes])
    assert device.fp4_flops is not None
    return CardConstants(launch_us, float(memory_efficiency), float(flops / device.fp4_flops))


def _fastest_framework(system: str, dtype: str) -> tuple[Floats, Floats]:
    """No framework was tuned, so the fastest at each shape is the nearest to a tuned kernel."""
    tables = [measured(system, backend, dtype=dtype) for backend in VERSIONS]
    sizes, latency_ms = (np.concatenate(parts) for parts in zip(*tables, strict=True))
    by_speed = np.argsort(latency_ms)
    shapes, fastest = np.unique(sizes[by_speed], axis=0, return_index=True)
    return shapes.T.astype(float), 1000 * latency_ms[by_speed][fastest]


def _floor_us(sizes: Floats, latency_us: Floats) -> float:
    m, n, k = sizes
    return float(np.median(latency_us[(m <= 16) & (n >= 128) & (n <= 512) & (k == 128)]))


if __name__ == "__main__":
    CONSTANTS_FILE.write_text(json.dumps(fitted_file(), indent=2) + "\n")
