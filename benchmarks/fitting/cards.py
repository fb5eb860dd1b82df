"""Each Blackwell card's constants, from NVIDIA's published tables and a tuner's recorded picks."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from autotune_model.cost_models.arrays import Floats
from autotune_model.cost_models.gemm import features, roofline
from autotune_model.cost_models.gemm.card_constants import ANY_OPERANDS, CardConstants, product_of
from autotune_model.cost_models.gemm.kernels import FP4_BYTES, Kernels, kernels_of, operands_of
from autotune_model.cost_models.gemm.schedule import Sizes, size_columns
from autotune_model.cost_models.learning.constants import shipped_constants
from autotune_model.files.csv_rows import read_rows
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.decoders import blackwell
from autotune_model.tactics.decoders.flashinfer import CUTLASS_LISTS
from autotune_model.tactics.device import Device
from autotune_model.tactics.geometry import Geometry, swapped
from autotune_model.tactics.known_devices import known_device
from autotune_model.tactics.problem import Problem
from benchmarks.harness.published_tables import BLACKWELL, VERSIONS, measured

FORMAT_VERSION = 2
PICKS_SYSTEM, PICKED_FROM = "rtx_pro_6000_server", CUTLASS_LISTS[120, 32]
OFFSETS = ("swap_ab", "stream_k", "swap_ab*stream_k", "swap_ab*waves")
# A tactic that is slower by this share, plus this time, is picked e times less often.
PICK_NOISE, PICK_NOISE_US = 0.01, 0.15
# The tuner times short bursts, and longer runs than this are slowed by the power limit.
MAX_BURST_US = 1000
TYPICAL_ERROR = 0.05
# What a published table counts for. Its kernels were not tuned, so recorded picks outweigh it.
INDEPENDENT_ROWS, ROWS_BESIDE_PICKS = 30, 3
# How far log factors may move: each alone, and these together. Math is held harder: where kernels
# have about the same tile, it cannot be told from latency, and would pass the datasheet's rate.
FACTOR_SD, MATH_SD, GROUP_SD, OFFSET_SD = 0.4, 0.1, 1.0, 0.015
GROUPS = (
    ("pipeline_latency", "memory_latency", "L2_latency", "issue", "tail"),
    ("L2", "operand_reads", "short_rows", "ragged_tiles"),
)

Picks = Mapping[Problem, Floats]  # Each tactic's share of the wins.


class _Race(NamedTuple):
    """Some tactics on some problems: [cost or offset, problem, tactic]."""

    costs_us: Floats
    products: Floats

    def predict(self, values: Floats) -> tuple[Floats, Floats]:
        """Log latencies, and their slopes, given the log factors and then the offsets."""
        log_factors, offsets = np.split(values, [len(self.costs_us)])
        shares = self.costs_us * np.exp(log_factors)[:, None, None]
        log_us = roofline.to_shares(shares) + np.tensordot(offsets, self.products, 1)
        return log_us, np.vstack([shares, self.products])


def read_picks(path: Path) -> Picks:
    """Of a CSV that counts each tactic's wins. FlashInfer's fallback, -1, is left out."""
    wins: dict[Problem, Floats] = {}
    for row in read_rows(path, ("m", "n", "k", "tactic", "wins")):
        if (tactic := int(row.text("tactic"))) >= 0:
            problem = Problem(*map(row.integer, "mnk"))
            wins.setdefault(problem, np.zeros(len(PICKED_FROM)))[tactic] += row.integer("wins")
    return {problem: each / each.sum() for problem, each in wins.items()}


def fitted_file(picks: Picks) -> dict[str, Any]:
    cards = []
    for system in BLACKWELL:
        device, constants = _device(system), fit(system, picks if system == PICKS_SYSTEM else {})
        cards.append({"name": device.name, "sm_version": device.sm_version, **constants._asdict()})
    credit = (
        f"Derived from the GEMM tables of aiconfigurator-core {version('aiconfigurator-core')}, "
        "copyright NVIDIA Corporation & Affiliates, and for the RTX PRO 6000 also from the tuning "
        "records of Frida-a/Qwen3.8-27B-NVFP4-SingleGPU-Serving, copyright 2026 Frida Hou. "
        "Both are under the Apache License 2.0."
    )
    return {"format": FORMAT_VERSION, "credit": credit, "cards": cards}


def fit(system: str, picks: Picks) -> CardConstants:
    """Gauss-Newton steps. The best typical tactic meets each row, and picks follow latency."""
    device, (measured_factors, problems, gemm_us) = _device(system), _published(system)
    factors = {**shipped_constants().factors, **measured_factors}
    start = np.append(np.log([factors[name] for name in roofline.COSTS]), np.zeros(len(OFFSETS)))
    tabled, precision = _race(device, problems, typical_geometries(device)), _precision(bool(picks))
    picked = _race(device, list(picks), PICKED_FROM) if picks else None
    values, every = start.copy(), np.arange(len(problems))
    for _ in range(40):
        log_us, slopes = tabled.predict(values)
        best = log_us.argmin(axis=1)
        errors, slopes = np.log(gemm_us) - log_us[every, best], slopes[:, every, best]
        weighted = slopes / np.maximum(np.abs(errors), TYPICAL_ERROR)
        weighted *= (ROWS_BESIDE_PICKS if picks else INDEPENDENT_ROWS) / len(errors) / TYPICAL_ERROR
        pull = weighted @ errors - precision @ (values - start)
        curvature = weighted @ slopes.T + precision
        if picked:
            log_us, slopes = picked.predict(values)
            least = log_us.min(axis=1, keepdims=True)
            noise = PICK_NOISE + PICK_NOISE_US / np.exp(least)
            chance = np.exp((least - log_us) / noise)
            chance /= chance.sum(axis=1, keepdims=True)
            slopes = (slopes - (slopes * chance).sum(axis=2, keepdims=True)) / noise
            pull -= np.tensordot(slopes, np.array(list(picks.values())), 2)
            curvature += np.tensordot(slopes * chance, slopes, ((1, 2), (1, 2)))
        values += np.linalg.solve(curvature, pull).clip(-1, 1) / 2
    log_factors, offsets = np.split(values, [len(roofline.COSTS)])
    return CardConstants(
        dict(zip(roofline.COSTS, np.exp(log_factors).round(2).tolist(), strict=True)),
        dict(zip(OFFSETS, offsets.round(4).tolist(), strict=True)) if picks else {},
    )


def typical_geometries(device: Device) -> list[Geometry]:
    """What the hosts' block-scaled kernels have in common."""
    if device.sm_version >= 120:
        plain = [blackwell.cutlass_sm12x((128, n, k)) for n in (64, 128) for k in (128, 256)]
    else:
        clusters = {128: ((1, 1), (1, 2)), 256: ((2, 1), (2, 2), (4, 2))}
        tiles = product(clusters, (64, 128, 256))
        plain = [blackwell.cutedsl(tile, each) for tile in tiles for each in clusters[tile[0]]]
    return [swapped(geometry, swap) for geometry in plain for swap in (False, True)]


def _device(system: str) -> Device:
    device = known_device(system)
    assert device is not None
    return device


def _precision(has_offsets: bool) -> Floats:
    sd = dict.fromkeys(roofline.COSTS, FACTOR_SD) | dict.fromkeys(ANY_OPERANDS, 1e-3)
    sd |= {"math": MATH_SD} | dict.fromkeys(OFFSETS, OFFSET_SD if has_offsets else 1e-6)
    groups = GROUP_SD * np.array([np.isin(list(sd), each) for each in GROUPS])
    return np.linalg.inv(np.diag(np.square(list(sd.values()))) + groups.T @ groups)


def _race(device: Device, problems: Sequence[Problem], geometries: Sequence[Geometry]) -> _Race:
    operands = operands_of(problems[0])
    candidates = [Candidate("", *each) for each in enumerate(geometries)] * len(problems)
    kernels = Kernels(*kernels_of(device, operands, candidates))
    sizes = Sizes(*size_columns(problems).repeat(len(geometries), axis=1))
    fixed = features.fixed_features(kernels, candidates)
    points = features.points_of(device, operands, sizes, kernels, fixed)
    points = points.reshape(-1, len(problems), len(geometries))
    return _Race(points[features.COSTS], np.array([product_of(each, points) for each in OFFSETS]))


@cache
def _published(system: str) -> tuple[dict[str, float], list[Problem], Floats]:
    """The factors that the tables show directly, and the rows that the others are fitted to."""
    device = _device(system)
    # An NVFP4 row is two kernels, as it also quantises the activations. A bfloat16 row is one.
    launch_us = _floor_us(*_fastest_framework(system, "bfloat16"))
    sizes, latency_us = _fastest_framework(system, "nvfp4")
    m, n, k = sizes
    working_us = latency_us - _floor_us(sizes, latency_us)
    bytes_per_us = device.memory_bytes_per_s / 1e6

    # The collectors never flush L2, so only weights well past its size come from memory.
    weight_bytes = FP4_BYTES * n * k
    streams = (m <= 16) & (weight_bytes > 2 * device.l2_bytes) & (n >= 128 * device.sm_count)
    memory_efficiency = np.median(weight_bytes[streams] / working_us[streams]) / bytes_per_us

    quantize_us = (2 + FP4_BYTES) * m * k / (bytes_per_us * memory_efficiency)
    gemm_us = launch_us + working_us - quantize_us
    # With many tokens or few tiles, memory is not the limit, so a warm L2 does not matter.
    is_used = ((m >= 1024) | (n <= 1024)) & (np.log2(m) % 1 == 0) & (latency_us < MAX_BURST_US)
    is_used &= (k >= 1024) & (quantize_us < gemm_us / 4)
    # The roofline also charges a ramp, and exposes part of memory's time.
    factors = {
        "launch": (launch_us - roofline.MEMORY_LATENCY_US) / roofline.LAUNCH_US,
        "memory": 1 / float(memory_efficiency) - roofline.EXPOSED / 2,
    }
    problems = [Problem(*each) for each in sizes.T[is_used].astype(int).tolist()]
    return factors, problems, gemm_us[is_used]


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
