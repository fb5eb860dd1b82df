"""A tactic on a problem as a column of named numbers. Sizes and counts are in octaves."""

import math
from collections.abc import Hashable, Sequence
from zlib import crc32

import numpy as np

from autotune_model.cost_models.arrays import Floats
from autotune_model.cost_models.gemm import roofline
from autotune_model.cost_models.gemm.kernels import Kernels, Operands
from autotune_model.cost_models.gemm.parameters import other_parameters
from autotune_model.cost_models.gemm.schedule import Schedule, Sizes
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.device import Device

_PROBLEM = ("m", "n", "k", "groups")
_COUNTS = ("waves", "rounds", "row_tiles")
_TAILS = ("wave_waste", "idle_tail", "crowding", "per_round")
_FILLS = ("occupancy", "column_fill", "depth_fill", "busy_sms")
_SCHEDULE = (*_COUNTS, *_TAILS, *_FILLS, "row_fill", "routed_tiles")
_SHAPE = (
    *("tile_m", "tile_n", "tile_k", "stages", "warps", "band"),
    *("cluster_m", "cluster_n", "split_k", "resident"),
)
_FLAGS = (
    *("has_warp_mma", "along_n", "prefetch", "persistent", "swap_ab", "two_cta", "stream_k"),
    *("predecode_act", "predecode_weight"),
)
_OTHER = tuple(f"other_{number}" for number in range(6))  # Any other parameters, hashed.
FIXED = (*_SHAPE, *_FLAGS, *_OTHER, "position", "is_listed", "one")
# What the prior knows of a candidate, and what the posterior adds. Labels are only equal or not.
KNOWN = ("family", "identity", "candidate", "residual", "is_hidden")
_ADDED = ("correction", "table_sd", "problem", "point", "level_sd", "clock")
NAMES = (*roofline.COSTS, "in_sm", "routing_sd", *_PROBLEM, *_SCHEDULE, *FIXED, *KNOWN, *_ADDED)
ROW = {name: row for row, name in enumerate(NAMES)}

_MAIN_COSTS = ("L2", "memory_latency", "math")
_GROUPS = {
    "main_costs": _MAIN_COSTS,
    "minor_costs": [name for name in roofline.COSTS if name not in ("memory", *_MAIN_COSTS)],
    "regime": ("launch", "rereads", "memory", "memory_latency", "ragged_tiles"),
    "layer": _PROBLEM[1:],
    "counts": _COUNTS,
    "tails": _TAILS,
    "fills": _FILLS,
    "tile": ("tile_m", "tile_n"),
    "pipeline": ("tile_k", "stages", *_OTHER),
    "sharing": ("cluster_m", "cluster_n", "split_k", "resident"),
    "threads": ("warps", "band"),
    "flags": _FLAGS,
}
LAYOUT = {name: [ROW[each] for each in _GROUPS.get(name, [name])] for name in (*NAMES, *_GROUPS)}


def rows_of(names: Sequence[str]) -> slice:
    return slice(ROW[names[0]], ROW[names[-1]] + 1)


COSTS, PROBLEM, _SCHEDULE_ROWS, _FIXED_ROWS = map(
    rows_of, (roofline.COSTS, _PROBLEM, _SCHEDULE, FIXED)
)


def fixed_features(g: Kernels, candidates: Sequence[Candidate]) -> Floats:
    """[name in FIXED, kernel]"""
    shape = np.array([getattr(g, name) for name in _SHAPE])
    other = np.zeros((len(_OTHER), len(candidates)))
    for index, candidate in enumerate(candidates):
        for name, value in other_parameters(candidate) if candidate.parameters else ():
            row, amount = _hashed(name, value)
            other[row, index] += amount
    # Where the tile is known too, the roofline already explains part of a library's order.
    position = np.log2(np.maximum(g.list_position, 1)) / (1 + g.has_tile)
    return np.array(
        [
            *np.log2(np.where(shape, shape, 128)),
            *(getattr(g, name) for name in _FLAGS),
            *other,
            *(position, g.list_position > 0, np.ones(len(position))),
        ]
    )


def points_of(device: Device, operands: Operands, s: Sizes, g: Kernels, fixed: Floats) -> Floats:
    """[name in NAMES, kernel], zero from KNOWN on. The costs are in microseconds."""
    plan = Schedule(operands, s, g)
    points = np.zeros((len(NAMES), fixed.shape[1]))
    points[COSTS] = roofline.costs_us(device, operands, s, g, plan)
    tokens = s.m / s.experts + 4  # The smallest counts all fill one tile.
    points[PROBLEM] = np.log2([tokens, s.n, s.k, s.batch * s.experts]).reshape(len(_PROBLEM), -1)
    slots = plan.rounds * g.resident
    schedule = points[_SCHEDULE_ROWS]
    schedule[:-1] = (
        plan.waves,
        plan.rounds,
        plan.tiles_m,
        plan.ctas_per_sm / np.maximum(plan.waves, 1),
        plan.idle_tail,
        # How many large clusters fit differs between cards, so a nearly full GPU may overflow.
        g.may_overflow * np.minimum(plan.waves / slots, 1) ** 8,
        # The fewer the rounds, the more a CTA or two left over for another one matters.
        np.minimum(plan.waves / g.resident, 1) ** 2 / np.maximum(plan.rounds, 1),
        plan.ctas_per_sm / slots,
        plan.column_fill,
        s.k / (plan.steps * g.step_k),
        np.minimum(plan.waves, 1),
        plan.row_fill,
    )
    np.log2(schedule[:4], out=schedule[:4])
    if operands.is_grouped:  # Each routing gives each tile height its own luck.
        points[ROW["routed_tiles"]] = points[ROW["row_tiles"]]
        # Of the count of experts with tokens, as a share of it.
        points[ROW["routing_sd"]] = np.sqrt(1 / plan.active_experts - 1 / s.experts)
    points[_FIXED_ROWS] = fixed
    return points


def to_shares(points: Floats) -> Floats:
    """Puts each cost's share of the latency in its place, and gives the log latency."""
    expected = roofline.to_shares(points[COSTS])
    points[ROW["in_sm"]] = points[roofline.IN_SM].sum(axis=0)
    return expected


def _hashed(name: str, value: Hashable) -> tuple[int, float]:
    if isinstance(value, int | float) and math.isfinite(value):
        return crc32(name.encode()) % len(_OTHER), math.copysign(math.log2(1 + abs(value)), value)
    return crc32(f"{name}={value!r}".encode()) % len(_OTHER), 1.0
