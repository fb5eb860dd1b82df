"""A tactic on a problem as a point in space. The roofline errs alike at nearby points."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from autotune_model.cost_models.arrays import Floats
from autotune_model.cost_models.gemm import roofline
from autotune_model.tactics.device import Device

# Each coordinate is divided by its length: the change over which an error is half forgotten.
# Sizes and counts are in octaves. The lengths are the same for every family of kernels.
PROBLEM_LENGTHS = {"m": 14, "n": 20, "k": 10, "k alignment": 40, "groups": 8, "output bytes": 8}
SCHEDULE_LENGTHS = {
    "waves": 16,
    "CTAs per SM": 5,
    "rounds": 7,
    "row tiles": 7,
    "steps": 25,
    "wave fill": 1.1,
    "occupancy": 1,
    "row fill": 3,
    "column fill": 0.7,
    "depth fill": 1.3,
    "busy SMs": 3,
    "is ragged": 3.5,
    "crowding": 2,
}
GEOMETRY_LENGTHS = {
    "tile_m": 5,
    "tile_n": 6,
    "tile_k": 2.5,
    "cluster_m": 2.5,
    "cluster_n": 3,
    "split_k": 5,
    "stages": 5,
    "warps": 8,
    "swizzle": 10,
    "is split": 2.5,
    "raster_m": 2,
    "prefetch": 5,
    "persistent": 2.5,
    "swap_ab": 1.5,
    "two_cta": 1.5,
    "cuda_cores": 1.5,
    "predecode_act": 3,
    "predecode_weight": 1.5,
}
# A cost's share of the latency is a coordinate too.
_SHARE_LENGTHS = {"ramp": 0.15, "SM loads": 0.35, "decode": 0.7, "pipeline latency": 3, "math": 2}
SHARE_LENGTHS = np.array([_SHARE_LENGTHS.get(name, 1) for name in roofline.COSTS])
_LENGTHS = np.array([*(PROBLEM_LENGTHS | SCHEDULE_LENGTHS | GEOMETRY_LENGTHS).values()])
PROBLEM = slice(len(PROBLEM_LENGTHS))
GEOMETRY = slice(-len(GEOMETRY_LENGTHS), None)


class Points(NamedTuple):
    costs_us: Floats  # [row, roofline.COSTS]
    place: Floats  # [row, coordinate]: the problem, the schedule, then the geometry.
    position: Floats  # log2(1 + the rank in a library's own order), or 0.
    wave_waste: Floats  # The log of what rounding up to whole waves adds, beyond the first.


def points_of(device: Device, size_rows: Floats, geometry_rows: Floats) -> Points:
    """``size_rows`` has one row, or one for each geometry."""
    sizes = roofline.Sizes(*size_rows.T)
    g = roofline.Kernels(geometry_rows, sizes)
    s = roofline.Schedule(device, sizes, g)
    coordinates = [
        *np.log2([s.waves, s.ctas_per_sm, s.rounds, s.tiles_m, s.steps]),
        *(s.waves / s.ctas_per_sm, s.occupancy, s.row_fill, s.column_fill),
        sizes.k / (s.steps * g.tile_k * g.split_k),
        *(np.minimum(s.waves, 1), s.row_fill < 1),
        # How many large clusters fit differs from card to card, so a nearly full GPU may overflow.
        (g.cluster_k > 2) * (s.resident > 1) * (s.waves / (s.rounds * s.resident)) ** 8,
        *np.log2([g.tile_m, g.tile_n, g.tile_k, g.cluster_m, g.cluster_n]),
        *np.log2([g.split_k, g.stages, g.warps, g.swizzle]),
        *(g.split_k > 1, g.raster_m, g.prefetch, g.persistent, g.swap_ab, g.two_cta),
        *(g.cuda_cores, g.predecode_act, g.predecode_weight),
    ]
    place = np.empty((len(geometry_rows), len(_LENGTHS)))
    place[:, PROBLEM] = _problem_coordinates(sizes)
    place[:, PROBLEM.stop :] = np.array(coordinates).T
    costs_us = roofline.costs_us(device, sizes, g, s)
    wave_waste = np.log(s.ctas_per_sm / s.waves) * (s.waves > 1)
    return Points(costs_us, place / _LENGTHS, np.log2(1 + g.list_position), wave_waste)


def _problem_coordinates(sizes: roofline.Sizes) -> Floats:
    k = sizes.k.astype(np.int64)
    alignment = k & -k  # Rows whose stride is a large power of two collide in the caches.
    tokens = sizes.m / sizes.experts + 4  # The smallest counts all fill one tile.
    groups = sizes.batch * sizes.experts
    return np.log2([tokens, sizes.n, sizes.k, alignment, groups, sizes.output_bytes]).T


class Space:
    """Points, laid out so that one matrix product gives 1 + each pair's squared distance."""

    def __init__(self, place: Floats) -> None:
        self.left = np.ones((len(place), place.shape[1] + 2))
        self.left[:, 2:] = place
        self.left[:, 0] = np.einsum("ij,ij->i", place, place) + 0.5

    @cached_property
    def right(self) -> Floats:
        right = -2 * self.left
        right[:, 0], right[:, 1] = 1, self.left[:, 0]
        return right

    def similarity(self, a: slice, b: slice) -> Floats:
        """1 / (1 + squared distance) for each pair: smooth kernels of all lengths, mixed."""
        result = self.left[a] @ self.right[b].T
        return np.reciprocal(result, out=result)
