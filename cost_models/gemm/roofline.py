"""A roofline with waves: how long each resource of a GPU needs for a tactic, from its geometry.

The constants are round figures for recent data-centre GPUs. Each cost has a factor that the
predictor fits to timings, so they need only be of the right size.
"""

from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from autotune_model.cost_models.arrays import Bools, Floats
from autotune_model.cost_models.gemm.card_constants import CardConstants, card_constants
from autotune_model.tactics.device import Device
from autotune_model.tactics.geometry import Geometry
from autotune_model.tactics.problem import Problem

# Costs that follow each other, then costs that overlap: of the whole GPU, and of its busiest SM.
SERIAL_COSTS = (
    *("launch", "split-K launch", "split-K traffic", "predecode", "ramp", "epilogue"),
    *("exposed memory", "exposed L2"),
)
GPU_COSTS = ("memory", "L2")
SM_COSTS = ("pipeline latency", "loop overhead", "math", "SM loads", "decode", "ragged tiles")
COSTS = (*SERIAL_COSTS, *GPU_COSTS, *SM_COSTS)
IN_SM = slice(-len(SM_COSTS), None)

RAMP_US = 0.5  # Filling a CTA's pipeline: one trip to memory.
DEPENDENT_LAUNCH_US = 1.5
LATENCY_US_PER_K = 0.1 / 64  # A CTA's main loop cannot go faster, however small its tile.
SERIAL_K = 256  # A deeper tile is shared out among warps.
MATH_EFFICIENCY = 0.75
TYPICAL_CARD = CardConstants(launch_us=3.0, memory_efficiency=0.9, fp4_math_efficiency=0.75)
# An SM moves at most 64 bytes a clock at 1.7 GHz, and L2 feeds all SMs about half of that.
SM_BYTES_PER_US = 100e3
L2_BYTES_PER_SM_US = 50e3
DECODED_PER_SM_US = 100e3  # 128 lanes, about two instructions an element.
CUDA_CORE_FLOP_PER_SM_US = 400e3
REGISTERS_PER_SM = 65536
REGISTERS_PER_THREAD = 56  # Besides the accumulators.
# A cluster stays within one GPC. These figures give the counts of clusters that fit on an H100.
GPC_SIZES = {16: 0.7, 18: 0.3}  # SMs, and the share of GPCs that have so many.
SMS_PER_GPC = 17.6  # With those that no large cluster can use.
OVERLAP = 4.0  # The exponent of the smooth maximum of costs that overlap.
EXPOSED = 0.05  # The share of the traffic that no other work hides. Kernels differ widely in it.
SM_OVERLAP = 2.0  # Work inside one SM shares issue slots and shared memory, so overlaps less.

_NVFP4_BYTES = 0.5625  # With one scale byte for 16 values.
_OPERAND_BYTES = {
    "nvfp4": (_NVFP4_BYTES, _NVFP4_BYTES),
    "w4a16_nvfp4": (2.0, _NVFP4_BYTES),
    "fp8": (1.0, 1.0),
}
_GEOMETRY_FIELDS = tuple(field.name for field in fields(Geometry))
_geometry_values = attrgetter(*_GEOMETRY_FIELDS)


class Sizes(NamedTuple):
    """Problems as columns: one value for all rows, or one for each."""

    m: Floats
    n: Floats
    k: Floats
    batch: Floats
    experts: Floats
    act_bytes: Floats
    weight_bytes: Floats
    output_bytes: Floats


def size_rows(problems: Sequence[Problem]) -> Floats:
    """One row of Sizes for each problem."""
    rows = [
        (
            *(max(size, 1) for size in (p.m, p.n, p.k)),
            *((1, p.groups) if p.op == "grouped_gemm" else (p.groups, 1)),
            *_OPERAND_BYTES.get(p.dtype, (2.0, 2.0)),
            4 if p.output_dtype == "float32" else 2,
        )
        for p in problems
    ]
    return np.array(rows, dtype=float).reshape(-1, len(Sizes._fields))


def geometry_rows(geometries: Sequence[Geometry]) -> Floats:
    """One row of fields for each geometry, with NaN for what is unknown."""
    values = [_geometry_values(geometry) for geometry in geometries]
    return np.array(values, dtype=float).reshape(-1, len(_GEOMETRY_FIELDS))


class Kernels:
    """Geometries as columns, with a typical value in place of each unknown one."""

    def __init__(self, geometry: Floats, sizes: Sizes) -> None:
        given = dict(zip(_GEOMETRY_FIELDS, geometry.T, strict=True))

        def known_or(name: str, typical: Floats | float) -> Floats:
            return np.where(given[name] > 0, given[name], typical)

        self.has_tile = given["tile_n"] > 0
        self.cuda_cores = given["tensor_cores"] == 0
        tokens = sizes.m / sizes.experts
        self.tile_m = known_or("tile_m", np.clip(tokens, np.where(self.cuda_cores, 1, 16), 128))
        self.tile_n = known_or("tile_n", 128)
        self.tile_k = known_or("tile_k", 128)
        self.cluster_m = known_or("cluster_m", 1)
        self.cluster_n = known_or("cluster_n", 1)
        self.cluster_k = known_or("cluster_k", 1)
        self.split_k = known_or("split_k", 1)
        self.stages = known_or("stages", 8)
        self.fills_shared_memory = ~(given["stages"] > 0)
        self.warps = known_or("warps", 8)
        self.resident_ctas = known_or("resident_ctas", 0)
        self.swizzle = known_or("swizzle", 1)
        self.list_position = known_or("list_position", 0)
        self.raster_m = given["raster_m"] == 1
        self.raster_n = given["raster_m"] == 0
        self.swap_ab = given["swap_ab"] == 1
        self.two_cta = given["two_cta"] == 1
        self.prefetch = given["prefetch"] == 1
        self.persistent = given["persistent"] == 1
        self.predecode_act = given["predecode_act"] == 1
        self.predecode_weight = given["predecode_weight"] == 1
        # Of an element, as the main loop reads it.
        self.act_bytes = np.where(self.predecode_act, 2.0, sizes.act_bytes)
        self.weight_bytes = np.where(self.predecode_weight, 2.0, sizes.weight_bytes)
        self.loaded_bytes_per_k = self.tile_m * self.act_bytes + self.tile_n * self.weight_bytes


class Schedule:
    """How each kernel's tiles fall on the problem, and its CTAs on the SMs."""

    def __init__(self, device: Device, s: Sizes, g: Kernels) -> None:
        is_grouped = s.experts > 1
        self.active_experts, self.tiles_m = _row_tiles(s, g.tile_m)
        self.tiles_n = np.ceil(s.n / g.tile_n)
        # CUTLASS's swizzle groups the direction that it does not raster along.
        group_m = g.cluster_m * np.where(g.raster_n, g.swizzle, 1)
        group_n = g.cluster_n * np.where(g.raster_n, 1, g.swizzle)
        padded_m = np.where(is_grouped, self.tiles_m, _round_up(self.tiles_m, group_m))
        padded_n = _round_up(self.tiles_n, group_n)
        self.row_fill = np.minimum(s.m / (padded_m * g.tile_m), 1)
        self.column_fill = s.n / (padded_n * g.tile_n)
        self.steps = np.ceil(s.k / (g.tile_k * g.split_k))  # Of one CTA's main loop.

        resident = np.where(g.resident_ctas, g.resident_ctas, _guess_resident_ctas(device, g))
        self.resident = resident
        ctas = s.batch * padded_m * padded_n * g.split_k
        cluster = g.cluster_m * g.cluster_n * g.cluster_k
        at_once, one_deep = _capacity(device, cluster, resident), _capacity(device, cluster, 1)
        self.waves = ctas * resident / at_once
        full_rounds = np.ceil(ctas / at_once) - 1
        last_round = np.minimum(np.ceil((ctas - full_rounds * at_once) / one_deep), resident)
        # Routing blurs the count of waves, and a library that hides its tiles fills the GPU.
        blurred = np.where(g.has_tile, np.maximum(self.waves + 0.5, 1), self.waves + 0.1)
        is_exact = g.has_tile & ~is_grouped
        self.ctas_per_sm = np.where(is_exact, full_rounds * resident + last_round, blurred)
        self.rounds = np.where(resident > 1, np.ceil(self.ctas_per_sm / resident), self.ctas_per_sm)
        self.occupancy = self.ctas_per_sm / (self.rounds * resident)


def costs_us(device: Device, s: Sizes, g: Kernels, schedule: Schedule) -> Floats:
    """One row of COSTS for each kernel."""
    card = card_constants(device) or TYPICAL_CARD
    memory_per_us = device.memory_bytes_per_s * card.memory_efficiency / 1e6
    l2_per_us = L2_BYTES_PER_SM_US * device.sm_count
    has_fp4_math = (g.act_bytes < 1) & (device.fp4_flops is not None) & ~g.cuda_cores

    acts, outputs = s.batch * s.m * s.k, s.batch * s.m * s.n
    weights = s.batch * schedule.active_experts * s.n * s.k
    predecoded = g.predecode_act * acts + g.predecode_weight * weights
    moved = acts * g.act_bytes + weights * g.weight_bytes + outputs * s.output_bytes
    # The CTAs of a cluster share one fetch of a tile.
    fetched = np.minimum(g.tile_m, s.m / schedule.active_experts) * g.act_bytes / g.cluster_n
    fetched += g.tile_n * g.weight_bytes / np.minimum(g.cluster_m, schedule.tiles_m)
    decoded = ~has_fp4_math * ((g.act_bytes < 1) * g.tile_m + (g.weight_bytes < 1) * g.tile_n)
    depth = np.minimum(schedule.steps * g.tile_k, s.k / g.split_k + np.minimum(g.tile_k, SERIAL_K))
    sm_depth = schedule.ctas_per_sm * depth
    latency_us_per_k = LATENCY_US_PER_K * np.where(has_fp4_math, card.fp4_latency_factor, 1)
    feed = np.where(has_fp4_math, card.fp4_feed_factor, 1)

    in_cluster = g.cluster_k > 1
    sm_outputs = schedule.ctas_per_sm * g.tile_m * g.tile_n
    summed_us_per_byte = np.where(
        in_cluster, sm_outputs / SM_BYTES_PER_US, g.split_k * outputs / l2_per_us
    )

    memory_us = moved / memory_per_us
    l2_us = s.batch * schedule.tiles_m * schedule.tiles_n * s.k * fetched * feed / l2_per_us
    stage_us = np.minimum(g.tile_k, s.k) * g.loaded_bytes_per_k / SM_BYTES_PER_US
    missing_rows = (1 - schedule.row_fill) * g.tile_m

    costs = (
        np.full(len(depth), card.launch_us - RAMP_US),
        (g.split_k > 1) * np.where(in_cluster, schedule.rounds * RAMP_US, DEPENDENT_LAUNCH_US),
        (g.split_k > 1) * 8 * summed_us_per_byte,  # fp32 parts, written and read.
        predecoded * (2 + _NVFP4_BYTES) / memory_per_us
        + DEPENDENT_LAUNCH_US * (1.0 * g.predecode_act + g.predecode_weight),
        # An SM's first CTAs have nothing to work on until their first stages arrive.
        schedule.rounds * RAMP_US + schedule.ctas_per_sm / schedule.rounds * stage_us / 2,
        sm_outputs * s.output_bytes / L2_BYTES_PER_SM_US,
        memory_us * EXPOSED,
        l2_us * EXPOSED,
        memory_us * (1 - EXPOSED),
        l2_us * (1 - EXPOSED),
        schedule.rounds * schedule.steps * np.minimum(g.tile_k, SERIAL_K) * latency_us_per_k,
        schedule.rounds * schedule.steps * RAMP_US / g.stages,  # Stages hide the trip to memory.
        sm_depth * 2 * g.tile_m * g.tile_n / _flop_per_sm_us(device, card, g, has_fp4_math),
        # A pair of CTAs holds one operand's tile between them.
        sm_depth * g.loaded_bytes_per_k * (1 - 0.25 * g.two_cta) * feed / SM_BYTES_PER_US,
        sm_depth * decoded / DECODED_PER_SM_US,
        # Rows past the end of M are often slow to load, and slower the more SMs load them.
        schedule.waves * depth * missing_rows * g.act_bytes * feed / SM_BYTES_PER_US,
    )
    return np.array(costs).T


def log_latency(costs_us: Floats, log_factors: Floats) -> tuple[Floats, Floats]:
    """Each row's log latency, and each cost's share of it, which is also its derivative."""
    shares = costs_us * np.exp(log_factors)
    serial, of_gpu = shares[:, : len(SERIAL_COSTS)], shares[:, len(SERIAL_COSTS) : IN_SM.start]
    of_sm = shares[:, IN_SM]
    of_sm **= SM_OVERLAP
    of_gpu **= OVERLAP
    sm_total = of_sm.sum(axis=1, keepdims=True)
    sm_power = sm_total ** (OVERLAP / SM_OVERLAP)
    power = of_gpu.sum(axis=1, keepdims=True) + sm_power
    overlapped = power ** (1 / OVERLAP)
    latency_us = serial.sum(axis=1, keepdims=True) + overlapped
    of_gpu *= overlapped / power
    of_sm *= overlapped * sm_power / (power * sm_total)
    return np.log(latency_us[:, 0]), shares / latency_us


def _round_up(count: Floats, multiple: Floats) -> Floats:
    return np.ceil(count / multiple) * multiple


def _row_tiles(sizes: Sizes, tile_m: Floats) -> tuple[Floats, Floats]:
    """The experts that get any token, and the tiles along M of all of them.

    Routing is skewed: an expert's token count is taken as geometrically distributed.
    """
    load = sizes.m / sizes.experts
    one_more = load / (1 + load)  # The chance of another token, however many it has.
    is_grouped = sizes.experts > 1
    active = np.where(is_grouped, np.maximum(sizes.experts * one_more, 1), 1)
    return active, np.where(is_grouped, active / (1 - one_more**tile_m), np.ceil(sizes.m / tile_m))


def _guess_resident_ctas(device: Device, g: Kernels) -> Floats:
    # Without FP4 tensor cores, packed activations are decoded into shared memory too.
    decoded_bytes = 2 * g.tile_m * (g.act_bytes < 1) * (device.fp4_flops is None)
    stage_bytes = g.tile_k * (g.loaded_bytes_per_k + decoded_bytes)
    by_shared_memory = device.shared_bytes_per_sm // (g.stages * stage_bytes)
    by_registers = REGISTERS_PER_SM // (g.tile_m * g.tile_n + g.warps * 32 * REGISTERS_PER_THREAD)
    is_staged = (g.stages > 1) & ~g.cuda_cores
    resident = np.where(is_staged, np.minimum(by_shared_memory, by_registers), by_registers)
    return np.where(g.fills_shared_memory & ~g.cuda_cores, 1, np.maximum(resident, 1))


def _capacity(device: Device, cluster: Floats, resident: Floats | int) -> Floats:
    """How many CTAs the GPU holds at once. Large clusters leave part of each GPC idle."""
    per_gpc = sum(share * (size * resident // cluster) for size, share in GPC_SIZES.items())
    clusters = np.maximum(np.floor(per_gpc * device.sm_count / SMS_PER_GPC + 1e-9), 1)
    return np.where(cluster > 2, clusters * cluster, device.sm_count * resident)


def _flop_per_sm_us(device: Device, card: CardConstants, g: Kernels, is_fp4: Bools) -> Floats:
    fp4_flops = (device.fp4_flops or 0) * card.fp4_math_efficiency
    tensor_flops = np.where(is_fp4, fp4_flops, device.fp16_flops * MATH_EFFICIENCY)
    return np.where(g.cuda_cores, CUDA_CORE_FLOP_PER_SM_US, tensor_flops / device.sm_count / 1e6)
