"""A roofline with waves: how long each resource of a GPU needs for a tactic.

The rates are round figures. Each cost has a fitted factor, so they need only be of the right size.
"""

from typing import NamedTuple

import numpy as np

from autotune_model.cost_models.arrays import Floats
from autotune_model.cost_models.gemm.kernels import FP4_BYTES, Kernels, Operands
from autotune_model.cost_models.gemm.schedule import Schedule, Sizes
from autotune_model.tactics.device import Device

LAUNCH_US = 2.0
MEMORY_LATENCY_US = 0.5
L2_BYTES_PER_SM_US = 100e3  # 64 bytes a clock.
SHARED_BYTES_PER_SM_US = 400e3
DECODED_PER_SM_US = 50e3
STEP_US_PER_K = 0.001  # A CTA's main loop cannot go faster, however small its tile.
ISSUE_US_PER_WARP = 0.003  # Of the barriers and addresses in one step.
EXPOSED = 0.2  # The share of a wait that no other work hides.
OUTLIER = 0.1  # In log latency. Past this, a row's pull on a fit stops growing.


class Costs(NamedTuple):
    """In microseconds, for each kernel."""

    # These follow each other.
    launch: Floats
    split_k_launch: Floats
    split_k_traffic: Floats
    predecode: Floats
    ramp: Floats
    epilogue: Floats
    exposed_memory: Floats
    rereads: Floats
    tail: Floats
    # These overlap, across the GPU,
    memory: Floats
    L2: Floats
    # and within its busiest SM.
    pipeline_latency: Floats
    memory_latency: Floats
    L2_latency: Floats
    math: Floats
    small_tile_math: Floats
    warp_math: Floats
    issue: Floats
    operand_reads: Floats
    short_rows: Floats
    decode: Floats
    warp_decode: Floats
    ragged_tiles: Floats


COSTS = Costs._fields
ON_GPU = slice(COSTS.index("memory"), COSTS.index("pipeline_latency"))
IN_SM = slice(ON_GPU.stop, len(COSTS))


def label(cost: int) -> str:
    return COSTS[cost].replace("split_k", "split-K").replace("_", " ")


def costs_us(device: Device, operands: Operands, s: Sizes, g: Kernels, plan: Schedule) -> Floats:
    """[cost, kernel]"""
    memory_per_us = device.memory_bytes_per_s / 1e6
    l2_per_us = L2_BYTES_PER_SM_US * device.sm_count
    acts, outputs = s.batch * s.m * s.k, s.batch * s.m * s.n
    weights = s.batch * plan.active_experts * s.n * s.k
    memory_bytes = acts * g.act_bytes + weights * g.weight_bytes + outputs * s.output_bytes
    # The CTAs of a cluster share one fetch of a tile.
    fetched = np.minimum(plan.tile_m, s.m / plan.active_experts) * g.act_bytes / g.cluster_n
    fetched += g.tile_n * g.weight_bytes / np.minimum(g.cluster_m, plan.tiles_m)
    l2_bytes = plan.tiles_m * plan.tiles_n * fetched * (s.batch * s.k)
    # A step waits for its slowest line, so a few misses count for much.
    from_memory = np.sqrt(np.minimum(memory_bytes / l2_bytes, 1))

    steps, ctas_per_sm, rounds = plan.steps, plan.ctas_per_sm, plan.rounds
    depth = np.minimum(steps * g.tile_k, s.k / g.split_k + g.serial_k)
    sm_depth, tile = ctas_per_sm * depth, plan.tile_m * g.tile_n
    math_us = 2 * sm_depth * tile / g.flop_per_sm_us
    waiting_us = steps * g.trips_per_step * MEMORY_LATENCY_US
    is_split, in_cluster = np.maximum(g.split_k > 1, plan.is_streamed), g.cluster_k > 1
    partial_sums = np.where(in_cluster, ctas_per_sm, plan.is_streamed) * tile * device.sm_count
    partial_sums = np.where(partial_sums, partial_sums, g.split_k * outputs)
    predecoded = g.predecode_act * acts + g.predecode_weight * weights
    missing_bytes = (1 - plan.row_fill) * plan.tile_m * g.act_bytes

    costs = Costs(
        launch=np.full(len(depth), LAUNCH_US),
        split_k_launch=is_split * np.where(in_cluster, rounds * MEMORY_LATENCY_US, LAUNCH_US),
        split_k_traffic=is_split * partial_sums * (16 / l2_per_us),  # fp32, written and read.
        predecode=predecoded * ((2 + FP4_BYTES) / memory_per_us)
        + LAUNCH_US * (g.predecode_act + g.predecode_weight),
        ramp=rounds * MEMORY_LATENCY_US,
        epilogue=ctas_per_sm * tile * (2 * s.output_bytes / L2_BYTES_PER_SM_US),
        exposed_memory=memory_bytes * (EXPOSED / 2 / memory_per_us),
        rereads=_reread_bytes(device, operands, s, g, plan) * (EXPOSED / memory_per_us),
        # The few CTAs of a last round have nothing to hide their latency behind.
        tail=plan.idle_tail * waiting_us * EXPOSED,
        memory=memory_bytes / memory_per_us,
        L2=l2_bytes / l2_per_us,
        pipeline_latency=rounds * steps * g.serial_k * STEP_US_PER_K,
        memory_latency=rounds * waiting_us * np.sqrt(from_memory),
        L2_latency=rounds * waiting_us * np.sqrt(1 - from_memory) / 2,
        math=math_us * (1 - g.has_small_tile),
        small_tile_math=math_us * g.has_small_tile * 2,
        warp_math=math_us * rounds / (ctas_per_sm * g.warps),
        issue=ctas_per_sm * steps * g.warps * ISSUE_US_PER_WARP,
        operand_reads=sm_depth * g.read_bytes / SHARED_BYTES_PER_SM_US,
        short_rows=sm_depth * g.short_row_bytes / (2 * L2_BYTES_PER_SM_US),
        decode=sm_depth * g.decoded / DECODED_PER_SM_US,
        warp_decode=rounds * depth * g.decoded / g.warps * (4 / DECODED_PER_SM_US),
        # Rows past the end of M are often slow to load, and slower the more SMs load them.
        ragged_tiles=plan.waves * depth * missing_bytes * (2 / L2_BYTES_PER_SM_US),
    )
    return np.array(costs)


def to_shares(costs_us: Floats) -> Floats:
    """Each kernel's log latency. Each cost becomes its share of it, which is also its derivative.

    Costs that overlap meet in a smooth maximum: a 4-norm across the GPU, and a 2-norm within an
    SM, where work shares issue slots and shared memory.
    """
    overlapping, on_gpu, in_sm = costs_us[ON_GPU.start :], costs_us[ON_GPU], costs_us[IN_SM]
    overlapping *= overlapping
    on_gpu *= on_gpu
    in_sm *= in_sm.sum(axis=0)
    overlapping *= overlapping.sum(axis=0) ** -0.75
    latency_us = costs_us.sum(axis=0)
    costs_us /= latency_us
    log_latency: Floats = np.log(latency_us)
    return log_latency


def fit_factors(costs_us: Floats, measured: Floats, start: Floats, firmness: float) -> Floats:
    """Log factors near ``start`` that fit log latencies, by robust Gauss-Newton steps."""
    log_factors = start.copy()
    for _ in range(8):
        shares = costs_us * np.exp(log_factors)[:, None]
        error = measured - to_shares(shares)
        weighted = shares / np.hypot(1, error / OUTLIER)
        curvature = weighted @ shares.T + firmness * np.eye(len(start))
        pull = weighted @ error - firmness * (log_factors - start)
        log_factors += np.linalg.solve(curvature, pull).clip(-1, 1)
    return log_factors


def _reread_bytes(
    device: Device, operands: Operands, s: Sizes, g: Kernels, plan: Schedule
) -> Floats:
    """Each band of tiles reads the other operand whole, from memory if L2 cannot hold that."""
    if operands.is_grouped:
        return np.zeros(len(g.band))
    crossed = np.where(g.along_n, plan.tiles_m, plan.tiles_n)
    bands = np.minimum(crossed / g.band, plan.waves / g.resident)
    whole = np.where(g.along_n, s.k * s.n * g.weight_bytes, s.k * s.m * g.act_bytes)
    missed = whole / (1 + np.square(device.l2_bytes / 2 / whole))
    reread: Floats = np.maximum(bands - 1, 0) * missed
    return reread
