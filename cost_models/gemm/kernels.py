"""What follows from a tactic's geometry on one GPU, whatever the problem's sizes."""

import re
from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter
from types import SimpleNamespace
from typing import NamedTuple, get_args

import numpy as np

from autotune_model.cost_models.arrays import Floats
from autotune_model.cost_models.gemm.parameters import named_geometry
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.device import Device
from autotune_model.tactics.geometry import Geometry
from autotune_model.tactics.problem import Problem

FP4_BYTES = 0.5625  # With one scale byte for 16 values.
REGISTERS_PER_SM = 65536
REGISTERS_PER_THREAD = 40  # Besides the accumulators.
MAX_WARPS_PER_SM = 64
RESERVED_SHARED_BYTES = 1024  # By the driver, for each CTA.
CACHE_LINE_BYTES = 128
CUDA_CORE_FLOP_PER_SM_US = 400e3
SERIAL_K = 256  # A deeper tile is shared out among warps.
WARPGROUP_ROWS = 64  # Hopper's fast MMA takes no fewer.
# A cluster stays within one GPC. These figures give the counts of clusters that fit on an H100.
GPC_SIZES = {16: 0.7, 18: 0.3}  # SMs, and the share of GPCs that have so many.
SMS_PER_GPC = 17.6  # With those that no large cluster can use.

_FIELDS = tuple(field.name for field in fields(Geometry))
_values = attrgetter(*_FIELDS)
_FLAGS = [field.name for field in fields(Geometry) if bool in get_args(field.type)]
# For what is unknown. Zero is worked out later.
_TYPICAL = {
    **dict.fromkeys(("tile_m", "tile_n", "tile_k"), 128),
    **dict.fromkeys(("cluster_m", "cluster_n", "cluster_k", "split_k", "swizzle"), 1),
    **dict.fromkeys(("stages", "resident_ctas", "group_m"), 0),
    "warps": 8,
}


class Operands(NamedTuple):
    """What the problems of one op and operand type have in common."""

    act_bytes: float
    weight_bytes: float
    is_grouped: bool


class Kernels(NamedTuple):
    """Tactics as columns, with a typical value in place of each unknown one. Flags are 0 or 1."""

    has_tile: Floats
    tile_m: Floats  # 0 where it follows the token count.
    tile_n: Floats
    tile_k: Floats
    cluster_m: Floats
    cluster_n: Floats
    cluster_k: Floats
    split_k: Floats
    stages: Floats
    warps: Floats
    stream_k: Floats
    swap_ab: Floats
    two_cta: Floats
    prefetch: Floats
    persistent: Floats
    cuda_cores: Floats
    predecode_act: Floats
    predecode_weight: Floats
    list_position: Floats  # Counted from 1, or 0.
    along_n: Floats  # Tiles are walked along N, in bands of rows. Otherwise along M.
    band: Floats  # How many tiles wide.
    multiple_m: Floats  # Counts of tiles are padded to these.
    multiple_n: Floats
    act_bytes: Floats  # Of an element, as the main loop reads it.
    weight_bytes: Floats
    has_fp4_math: Floats
    has_warp_mma: Floats  # Each warp loads its own operands into registers.
    resident: Floats  # CTAs on one SM at once.
    capacity: Floats  # CTAs on the GPU at once,
    usable_sms: Floats  # and if each had an SM to itself.
    may_overflow: Floats  # Whether that count is one that differs between cards.
    step_k: Floats  # How much of K one step of all the parts covers.
    serial_k: Floats  # How much of it one warp walks.
    trips_per_step: Floats  # To memory, that the stages in flight do not hide.
    flop_per_sm_us: Floats
    has_small_tile: Floats  # Too small for this GPU's fast MMA.
    # For each unit of K:
    decoded: Floats  # values that a CTA decodes,
    read_bytes: Floats  # what its warps read from shared memory,
    short_row_bytes: Floats  # and what it loads in less than whole cache lines.


def operands_of(problem: Problem) -> Operands:
    """From names such as "bfloat16", "float8_e4m3fn", "nvfp4" and "w8a16"."""
    if mixed := re.search(r"w(\d+)a(\d+)", problem.dtype):
        weight_bits, act_bits = map(int, mixed.groups())
    else:
        plain = re.search(r"\d+", problem.dtype)
        weight_bits = act_bits = int(plain[0]) if plain else 16
    act_bytes, weight_bytes = (
        max(min(bits, 64) / 8, FP4_BYTES) for bits in (act_bits, weight_bits)
    )
    return Operands(act_bytes, weight_bytes, problem.op == "grouped_gemm")


def kernels_of(device: Device, operands: Operands, candidates: Sequence[Candidate]) -> Floats:
    """[field of Kernels, candidate]"""
    given = _given(candidates)
    g = SimpleNamespace(**{name: given[name] == 1 for name in _FLAGS})
    for name, typical in _TYPICAL.items():
        setattr(g, name, np.where(given[name] > 0, given[name], typical))
    g.has_tile, g.cuda_cores = given["tile_n"] > 0, given["tensor_cores"] == 0
    g.list_position = np.nan_to_num(given["list_position"] + 1)
    g.act_bytes = np.where(g.predecode_act, 2.0, operands.act_bytes)
    g.weight_bytes = np.where(g.predecode_weight, 2.0, operands.weight_bytes)
    # CUTLASS's swizzle groups the direction that it does not raster along, and pads it.
    raster_n = given["raster_m"] == 0
    g.multiple_m = g.cluster_m * np.where(raster_n, g.swizzle, 1)
    g.multiple_n = g.cluster_n * np.where(raster_n, 1, g.swizzle)
    g.along_n = raster_n | (g.group_m > 0)
    g.band = np.where(g.group_m, g.group_m, np.where(raster_n, g.multiple_m, g.multiple_n))
    _add_main_loop(device, g)
    _add_residency(device, g)
    g.tile_m = g.tile_m * (given["tile_m"] > 0)
    return np.array([getattr(g, name) for name in Kernels._fields], dtype=float)


def _add_main_loop(device: Device, g: SimpleNamespace) -> None:
    g.step_k, g.serial_k = g.tile_k * g.split_k, np.minimum(g.tile_k, SERIAL_K)
    g.has_fp4_math = (g.act_bytes < 1) & (device.fp4_flops is not None) & ~g.cuda_cores
    mma_bytes = np.where(g.act_bytes < 1, 2, g.act_bytes)  # Narrower operands are decoded.
    flops = np.where(g.has_fp4_math, device.fp4_flops or 0, 2 * device.fp16_flops / mma_bytes)
    g.flop_per_sm_us = np.where(
        g.cuda_cores, CUDA_CORE_FLOP_PER_SM_US, flops / device.sm_count / 1e6
    )
    decoded = (g.act_bytes < mma_bytes) * g.tile_m + (g.weight_bytes < mma_bytes) * g.tile_n
    g.decoded = decoded * ~g.has_fp4_math
    act_tile, weight_tile = g.tile_m * g.act_bytes, g.tile_n * g.weight_bytes
    g.short_row_bytes = act_tile * (g.tile_k * g.act_bytes < CACHE_LINE_BYTES)
    g.short_row_bytes += weight_tile * (g.tile_k * g.weight_bytes < CACHE_LINE_BYTES)

    rows, first = np.where(g.swap_ab, (g.tile_n, weight_tile), (g.tile_m, act_tile))
    has_warpgroup_mma = 90 <= device.sm_version < 120
    g.has_small_tile = ~g.cuda_cores & (rows < WARPGROUP_ROWS) & has_warpgroup_mma
    g.has_warp_mma = g.has_small_tile | ~g.cuda_cores & (not has_warpgroup_mma)
    # Warps divide the MMA's rows into slabs, and each slab reads the other operand whole.
    slabs = np.where(g.has_warp_mma, np.minimum(rows / 16, 4), rows / WARPGROUP_ROWS)
    readers = np.maximum(g.warps / (slabs * np.where(g.has_warp_mma, 1, 4)), 1)
    second = (act_tile + weight_tile - first) / (1 + g.two_cta)  # A pair holds it between them.
    g.read_bytes = ~g.cuda_cores * (first * readers + second * slabs)


def _add_residency(device: Device, g: SimpleNamespace) -> None:
    # Without FP4 tensor cores, packed activations are decoded into shared memory too.
    held_act_bytes = g.act_bytes + 2 * ((g.act_bytes < 1) & ~g.has_fp4_math)
    stage_bytes = g.tile_k * (g.tile_m * held_act_bytes + g.tile_n * g.weight_bytes)
    fills_shared_memory = g.stages == 0
    most_stages = np.clip(device.shared_bytes_per_sm // stage_bytes, 2, 16)
    g.stages = np.where(fills_shared_memory, most_stages, g.stages)
    g.trips_per_step = 1 / np.maximum(g.stages - 1, 0.5)

    threads = 32 * g.warps
    held = (g.tile_m * g.tile_n + g.decoded * g.tile_k / 2) / threads
    by_registers = REGISTERS_PER_SM // (threads * np.minimum(held + REGISTERS_PER_THREAD, 256))
    by_shared = device.shared_bytes_per_sm // (g.stages * stage_bytes + RESERVED_SHARED_BYTES)
    fitting = np.minimum(by_registers, MAX_WARPS_PER_SM // g.warps)
    fitting = np.where((g.stages > 1) & ~g.cuda_cores, np.minimum(fitting, by_shared), fitting)
    is_alone = g.persistent | fills_shared_memory & ~g.cuda_cores
    guess = np.where(is_alone, 1, np.maximum(fitting, 1))
    g.resident = np.where(g.resident_ctas, g.resident_ctas, guess)
    cluster = g.cluster_m * g.cluster_n * g.cluster_k
    g.capacity, g.usable_sms = (_capacity(device, cluster, each) for each in (g.resident, 1))
    g.may_overflow = (g.cluster_k > 2) & (g.resident > 1)


def _given(candidates: Sequence[Candidate]) -> dict[str, Floats]:
    """With NaN for what is unknown. Stated geometry comes before what parameters suggest."""
    values = np.array([(*_values(each.geometry), None) for each in candidates], dtype=float)
    given = dict(zip((*_FIELDS, "group_m"), values.reshape(-1, len(_FIELDS) + 1).T, strict=True))
    for index, candidate in enumerate(candidates):
        for name, value in named_geometry(candidate).items() if candidate.parameters else ():
            if np.isnan(given[name][index]):
                given[name][index] = value
    return given


def _capacity(device: Device, cluster: Floats, resident: Floats | int) -> Floats:
    """Large clusters leave part of each GPC idle."""
    per_gpc = sum(share * (size * resident // cluster) for size, share in GPC_SIZES.items())
    clusters = np.maximum(np.floor(per_gpc * device.sm_count / SMS_PER_GPC + 1e-9), 1)
    return np.where(cluster > 2, clusters * cluster, device.sm_count * resident)
