"""A roofline with waves: how long each resource of a GPU needs for a tactic, from its geometry.

The constants here are round figures from hardware documentation. Each cost has a factor that
the predictor fits, so they need only be of the right size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from autotune_model.cost_models.arrays import Floats
from autotune_model.tactics.device import Device
from autotune_model.tactics.geometry import Geometry
from autotune_model.tactics.problem import Problem

GEOMETRY_FIELDS = tuple(field.name for field in fields(Geometry))
_geometry_values = attrgetter(*GEOMETRY_FIELDS)

# Costs that follow each other, then costs that overlap, of which the largest decides.
SERIAL_COSTS = ("launch", "split-K launch", "split-K traffic", "predecode", "ramp", "epilogue")
SHARED_COSTS = ("memory", "L2", "pipeline latency")
SM_COSTS = ("math", "SM loads", "decode")
COSTS = (*SERIAL_COSTS, *SHARED_COSTS, *SM_COSTS)

LAUNCH_US = 2.5
DEPENDENT_LAUNCH_US = 1.5
RAMP_US = 0.5  # Filling a CTA's pipeline: one trip to memory.
STEP_US = 0.1  # One trip through the main loop, however little it does.
MEMORY_EFFICIENCY = 0.9
MATH_EFFICIENCY = 0.75
# An SM moves at most 64 bytes a clock at 1.7 GHz, and L2 feeds all SMs about half of that.
SM_BYTES_PER_US = 100e3
L2_BYTES_PER_SM_US = 50e3
DECODED_PER_SM_US = 100e3  # 128 lanes, about two instructions an element.
CUDA_CORE_FLOP_PER_SM_US = 400e3
REGISTERS_PER_SM = 65536
LARGE_CLUSTER_SM_SHARE = 0.91  # A cluster stays within a GPC, which strands some SMs.
OVERLAP = 4.0  # The exponent of the smooth maximum of costs that overlap.
SM_OVERLAP = 2.0  # Work inside one SM shares issue slots and shared memory, so overlaps less.

_FOUR_BITS = 0.5625  # With one scale byte for 16 values.
_BYTES = {"nvfp4": (_FOUR_BITS, _FOUR_BITS), "w4a16_nvfp4": (2.0, _FOUR_BITS), "fp8": (1.0, 1.0)}


class Sizes(NamedTuple):
    """Problems as numbers: one value for all rows, or one for each."""

    m: Floats
    n: Floats
    k: Floats
    batch: Floats
    experts: Floats
    act_bytes: Floats
    weight_bytes: Floats
    output_bytes: Floats


@dataclass(frozen=True, slots=True)
class Work:
    """What each row (a tactic on a problem) asks of the GPU."""

    costs_us: Floats  # [row, COSTS]
    waves: Floats  # CTAs over SMs, not rounded.
    tiles_m: Floats
    tiles_n: Floats
    steps: Floats  # Trips through one CTA's main loop.


def size_rows(problems: Sequence[Problem]) -> Floats:
    """One row of Sizes for each problem."""
    return np.array(
        [
            (p.m, p.n, p.k)
            + ((1, p.groups) if p.op == "grouped_gemm" else (p.groups, 1))
            + _BYTES.get(p.dtype, (2.0, 2.0))
            + (4 if p.output_dtype == "float32" else 2,)
            for p in problems
        ],
        dtype=float,
    ).reshape(-1, len(Sizes._fields))


def geometry_rows(geometries: Sequence[Geometry]) -> Floats:
    """One row of GEOMETRY_FIELDS for each geometry, with NaN for what is unknown."""
    values = [_geometry_values(geometry) for geometry in geometries]
    return np.array(values, dtype=float).reshape(-1, len(GEOMETRY_FIELDS))


class Kernels:
    """Geometries as columns, with a typical value in place of each unknown one."""

    def __init__(self, geometry: Floats, sizes: Sizes) -> None:
        given = dict(zip(GEOMETRY_FIELDS, geometry.T, strict=True))

        def known_or(name: str, typical: Floats | float) -> Floats:
            return np.where(given[name] > 0, given[name], typical)

        self.has_tile = given["tile_n"] > 0
        self.tile_m = known_or("tile_m", np.clip(sizes.m / sizes.experts, 16, 128))
        self.tile_n = known_or("tile_n", 128)
        self.tile_k = known_or("tile_k", 128)
        self.cluster_m = known_or("cluster_m", 1)
        self.cluster_n = known_or("cluster_n", 1)
        self.split_k = known_or("split_k", 1)
        self.stages = known_or("stages", 64)  # As many as fit.
        self.warps = known_or("warps", 8)
        self.swizzle = known_or("swizzle", 1)
        self.raster_m = given["raster_m"] == 1
        self.swap_ab = given["swap_ab"] == 1
        self.two_cta = given["two_cta"] == 1
        self.prefetch = given["prefetch"] == 1
        self.persistent = given["persistent"] == 1
        self.cuda_cores = given["tensor_cores"] == 0
        self.predecode_act = given["predecode_act"] == 1
        self.predecode_weight = given["predecode_weight"] == 1
        self.has_position = given["list_position"] >= 0
        self.list_position = known_or("list_position", 0)


def work_of(device: Device, sizes: Sizes, kernels: Kernels) -> Work:
    s, g = sizes, kernels
    act_bytes = np.where(g.predecode_act, 2.0, s.act_bytes)
    weight_bytes = np.where(g.predecode_weight, 2.0, s.weight_bytes)
    has_fp4_math = (act_bytes < 1) & (device.fp4_flops is not None) & ~g.cuda_cores

    active, tiles_m = _row_tiles(s, g.tile_m)
    tiles_n = np.ceil(s.n / g.tile_n)
    padded_m = np.where(s.experts > 1, tiles_m, np.ceil(tiles_m / g.cluster_m) * g.cluster_m)
    ctas = s.batch * padded_m * np.ceil(tiles_n / g.cluster_n) * g.cluster_n * g.split_k
    waves, per_sm = _waves(device, g, ctas, is_exact=g.has_tile & (s.experts == 1))
    steps = np.ceil(s.k / (g.tile_k * g.split_k))
    depth = steps * g.tile_k

    act_tile, weight_tile = g.tile_m * act_bytes, g.tile_n * weight_bytes
    rounds = np.ceil(per_sm / _resident_ctas(device, g, (act_tile + weight_tile) * g.tile_k))
    rounds = np.minimum(rounds, per_sm)
    outputs = s.batch * s.m * s.n
    acts, weights = s.batch * s.m * s.k, s.batch * active * s.n * s.k
    memory_per_us = device.memory_bytes_per_s * MEMORY_EFFICIENCY / 1e6
    l2_per_us = L2_BYTES_PER_SM_US * device.sm_count
    real_act_tile = np.minimum(g.tile_m, s.m / active) * act_bytes
    fetched = real_act_tile / g.cluster_n + weight_tile / np.minimum(g.cluster_m, tiles_m)
    predecoded = g.predecode_act * acts + g.predecode_weight * weights
    decoded = ~has_fp4_math * ((act_bytes < 1) * g.tile_m + (weight_bytes < 1) * g.tile_n)
    is_split = g.split_k > 1

    costs = (
        LAUNCH_US,
        DEPENDENT_LAUNCH_US * is_split,
        is_split * g.split_k * outputs * 8 / l2_per_us,  # fp32 parts, written and read.
        predecoded * (2 + _FOUR_BITS) / memory_per_us
        + DEPENDENT_LAUNCH_US * (1.0 * g.predecode_act + g.predecode_weight),
        rounds * RAMP_US,
        per_sm * g.tile_m * g.tile_n * s.output_bytes / L2_BYTES_PER_SM_US,
        (acts * act_bytes + weights * weight_bytes + outputs * s.output_bytes) / memory_per_us,
        s.batch * tiles_m * tiles_n * s.k * fetched / l2_per_us,
        rounds * steps * STEP_US,
        per_sm * depth * _math_us_per_k(device, g, has_fp4_math),
        per_sm * depth * (act_tile + weight_tile) / SM_BYTES_PER_US / (1 + 0.5 * g.two_cta),
        per_sm * depth * decoded / DECODED_PER_SM_US,
    )
    costs_us = np.empty((len(waves), len(COSTS)))
    for column, cost in enumerate(costs):
        costs_us[:, column] = cost
    return Work(costs_us, waves, tiles_m, tiles_n, steps)


def _row_tiles(sizes: Sizes, tile_m: Floats) -> tuple[Floats, Floats]:
    """The experts that get any token, and the tiles along M of all of them.

    Routing is skewed: an expert's token count is taken as geometrically distributed.
    """
    load = sizes.m / sizes.experts
    more = load / (1 + load)  # The chance of one more token, however many there are.
    is_grouped = sizes.experts > 1
    active = np.where(is_grouped, np.maximum(sizes.experts * more, 1), 1)
    return active, np.where(is_grouped, active / (1 - more**tile_m), np.ceil(sizes.m / tile_m))


def _waves(device: Device, g: Kernels, ctas: Floats, is_exact: Floats) -> tuple[Floats, Floats]:
    """CTAs over usable SMs, and the CTAs of the busiest SM."""
    cluster = g.cluster_m * g.cluster_n
    sms = device.sm_count * np.where(cluster > 2, LARGE_CLUSTER_SM_SHARE, 1)
    waves = ctas / (np.maximum(sms // cluster, 1) * cluster)
    # A library that hides its tiles has chosen them to fill the GPU.
    typical = np.where(g.has_tile, np.maximum(waves + 0.5, 1), waves + 0.1)
    return waves, np.where(is_exact, np.ceil(waves), typical)


def _resident_ctas(device: Device, g: Kernels, stage_bytes: Floats) -> Floats:
    by_shared_memory = device.shared_bytes_per_sm // (g.stages * stage_bytes)
    by_registers = REGISTERS_PER_SM // (g.tile_m * g.tile_n + g.warps * 32 * 80)
    resident = np.where(g.cuda_cores, by_registers, np.minimum(by_shared_memory, by_registers))
    return np.where(g.persistent, 1, np.maximum(resident, 1))


def _math_us_per_k(device: Device, g: Kernels, has_fp4_math: Floats) -> Floats:
    peak = np.where(has_fp4_math, device.fp4_flops or 0, device.fp16_flops)
    tensor_rate = peak * MATH_EFFICIENCY / device.sm_count / 1e6
    rate = np.where(g.cuda_cores, CUDA_CORE_FLOP_PER_SM_US, tensor_rate)
    return 2 * g.tile_m * g.tile_n / rate


def log_latency(costs_us: Floats, log_factors: Floats) -> tuple[Floats, Floats]:
    """Each row's log latency, and each cost's share of it, which is also its derivative."""
    shares = costs_us * np.exp(log_factors)
    serial, shared, in_sm = np.split(shares, [len(SERIAL_COSTS), -len(SM_COSTS)], axis=1)
    in_sm **= SM_OVERLAP
    sm_total = in_sm.sum(axis=1, keepdims=True)
    sm_power = sm_total ** (OVERLAP / SM_OVERLAP)
    shared **= OVERLAP
    power = shared.sum(axis=1, keepdims=True) + sm_power
    overlapped = power ** (1 / OVERLAP)
    latency_us = serial.sum(axis=1, keepdims=True) + overlapped
    shared *= overlapped / power
    in_sm *= overlapped * sm_power / (power * sm_total)
    return np.log(latency_us[:, 0]), shares / latency_us
