"""Writes each Blackwell card's constants for the tactic model, from NVIDIA's published tables."""

import json
from importlib.metadata import version
from itertools import product
from typing import Any
from unittest.mock import patch

import numpy as np

from autotune_model.cost_models.arrays import Floats
from autotune_model.cost_models.database.operators import PROFILES
from autotune_model.cost_models.gemm import roofline
from autotune_model.cost_models.gemm.card_constants import CONSTANTS_FILE, CardConstants
from autotune_model.tactics.decoders import blackwell
from autotune_model.tactics.device import Device
from autotune_model.tactics.geometry import Geometry, swapped
from autotune_model.tactics.known_devices import known_device
from autotune_model.tactics.problem import Problem
from benchmarks.harness.published_tables import BLACKWELL, VERSIONS, measured

FORMAT_VERSION = 1
NVFP4_BYTES = PROFILES["nvfp4"].element_bytes
# The tuner times short bursts, and longer runs than this are slowed by the power limit.
MAX_BURST_US = 1000
FITTED_COSTS = (("math",), ("pipeline latency",), ("L2", "SM loads", "ragged tiles"))
TYPICAL_ERROR = 0.05
# How firmly each is held to its start. Math is held harder: where all kernels have about the same
# tile, the rows cannot tell it from pipeline latency, and it would pass the datasheet's rate.
PRIOR_WEIGHTS = np.array([1.0, 0.01, 0.01])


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
    gemm_us = launch_us + working_us - quantize_us
    # With many tokens or few tiles, memory is not the limit, so a warm L2 does not matter.
    is_used = ((m >= 1024) | (n <= 1024)) & (np.log2(m) % 1 == 0) & (latency_us < MAX_BURST_US)
    is_used &= (k >= 1024) & (quantize_us < gemm_us / 4)
    start = CardConstants(launch_us, float(memory_efficiency), roofline.MATH_EFFICIENCY)
    return _fit_in_roofline(device, start, sizes[:, is_used], gemm_us[is_used])


def typical_geometries(device: Device) -> list[Geometry]:
    """What the hosts' block-scaled kernels have in common."""
    if device.sm_version >= 120:
        plain = [blackwell.cutlass_sm12x((128, n, k)) for n in (64, 128) for k in (128, 256)]
    else:
        clusters = {128: ((1, 1), (1, 2)), 256: ((2, 1), (2, 2), (4, 2))}
        tiles = product(clusters, (64, 128, 256))
        plain = [blackwell.cutedsl(tile, each) for tile in tiles for each in clusters[tile[0]]]
    return [swapped(geometry, swap) for geometry in plain for swap in (False, True)]


def _fit_in_roofline(
    device: Device, start: CardConstants, sizes: Floats, gemm_us: Floats
) -> CardConstants:
    """Robust Gauss-Newton steps that bring the best typical tactic's latency to each row's."""
    geometries = typical_geometries(device)
    problems = [Problem(m, n, k) for m, n, k in sizes.T.astype(int).tolist()]
    rows = roofline.Sizes(*np.repeat(roofline.size_rows(problems), len(geometries), axis=0).T)
    kernels = roofline.Kernels(roofline.geometry_rows(geometries * len(problems)), rows)
    with patch.object(roofline, "card_constants", return_value=start):
        costs_us = roofline.costs_us(
            device, rows, kernels, roofline.Schedule(device, rows, kernels)
        )
    groups = np.array([np.isin(roofline.COSTS, names) for names in FITTED_COSTS], dtype=float)
    log_factors = np.zeros(len(groups))
    for _ in range(40):
        log_us, shares = roofline.log_latency(costs_us, log_factors @ groups)
        best = log_us.reshape(len(problems), -1).argmin(axis=1)
        best += np.arange(len(problems)) * len(geometries)
        errors, slopes = np.log(gemm_us) - log_us[best], shares[best] @ groups.T
        weighted = slopes.T / np.maximum(np.abs(errors), TYPICAL_ERROR)
        pull = PRIOR_WEIGHTS * len(problems)
        curvature = weighted @ slopes + np.diag(pull)
        log_factors += np.linalg.solve(curvature, weighted @ errors - pull * log_factors)
    math_factor, latency_factor, feed_factor = np.exp(log_factors).tolist()
    return CardConstants(
        *start[:2], start.fp4_math_efficiency / math_factor, latency_factor, feed_factor
    )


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
