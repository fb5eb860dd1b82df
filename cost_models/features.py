"""Tactics on problems as points, and how alike the roofline's errors are at two points."""

from dataclasses import dataclass, fields
from typing import TypeVar

import numpy as np

from autotune_model.cost_models import roofline
from autotune_model.cost_models.arrays import Bools, Floats, Ints
from autotune_model.tactics.device import Device

H = dict(
    tile=1.0,
    tile_k=2.0,
    cluster=2.0,
    split=3.0,
    flag=3.0,
    mode=0.7,
    position=2.0,
    m=4.0,
    n=4.0,
    k=4.0,
    waves=2.0,
    fill=1.0,
    tiles=3.0,
    steps=4.0,
    l_tile=2.0,
    l_tile_k=3.0,
    l_cluster=2.0,
    l_split=3.0,
    l_flag=4.0,
    l_position=2.0,
    a_shared=0.3,
    a_kind=0.4,
    a_geom=0.25,
    a_const=0.04,
    a_local=0.08,
    a_problem=0.05,
    a_kproblem=0.03,
    a_nugget=0.012,
    a_opaque=0.04,
    a_bad=0.08,
    dram=0.3,
    pos=0.04,
)


@dataclass(frozen=True, slots=True)
class Points:
    costs_us: Floats
    kind: Ints
    geometry: Floats
    state: Floats
    problem: Floats
    is_opaque: Bools
    position: Floats

    def __len__(self) -> int:
        return len(self.kind)

    def __getitem__(self, rows) -> "Points":
        return Points(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __add__(self, other: "Points") -> "Points":
        return Points(
            *(np.concatenate((getattr(self, f.name), getattr(other, f.name))) for f in fields(self))
        )


def problem_coordinates(size_rows):
    s = roofline.Sizes(*size_rows.T)
    return np.log2(
        np.stack(
            [
                8 + s.m / s.experts,
                s.n,
                s.k,
                s.batch * s.experts,
                s.act_bytes**4,
                s.weight_bytes**4,
                s.output_bytes,
            ],
            1,
        )
    )


def points_of(device: Device, size_rows: Floats, geometry_rows: Floats, kind: Ints) -> Points:
    sizes = roofline.Sizes(*size_rows.T)
    g = roofline.Kernels(geometry_rows, sizes)
    work = roofline.work_of(device, sizes, g)
    position = np.log2(1 + g.list_position)
    geometry = np.array(
        [
            np.log2(g.tile_m),
            np.log2(g.tile_n),
            np.log2(g.tile_k),
            np.log2(g.cluster_m),
            np.log2(g.cluster_n),
            np.log2(g.split_k) + (g.split_k > 1),
            np.log2(g.swizzle) / 3,
            g.raster_m,
            g.prefetch,
            g.persistent,
            np.log2(g.warps),
            np.log2(g.stages) / 2,
            g.swap_ab,
            g.two_cta,
            g.cuda_cores,
            g.predecode_act,
            g.predecode_weight,
            position * ~g.has_tile,
        ]
    ).T
    state = np.array(
        [
            np.log2(work.waves),
            work.waves / np.ceil(work.waves) * (work.waves > 0),
            np.log2(work.tiles_m),
            np.log2(work.steps),
        ]
    ).T
    problem = np.broadcast_to(problem_coordinates(size_rows), (len(kind), 7))
    return Points(work.costs_us, kind, geometry, state, problem, ~g.has_tile, position)


def similarity(a, b):
    """1 / (1 + squared distance): a mixture of smooth kernels of every length."""
    ones_a, ones_b = np.ones((len(a), 1)), np.ones((len(b), 1))
    left = np.hstack([-2 * a, (a * a).sum(1, keepdims=True) + 1, ones_a])
    right = np.hstack([b, ones_b, (b * b).sum(1, keepdims=True)])
    result = left @ right.T
    return np.reciprocal(result, out=result)


def scales():
    h = H
    geo = 1 / np.array(
        [h["tile"]] * 2
        + [h["tile_k"]]
        + [h["cluster"]] * 2
        + [h["split"]]
        + [h["flag"]] * 6
        + [h["mode"]] * 5
        + [h["position"]]
    )
    loc = 1 / np.array(
        [h["l_tile"]] * 2
        + [h["l_tile_k"]]
        + [h["l_cluster"]] * 2
        + [h["l_split"]]
        + [h["l_flag"]] * 6
        + [h["mode"]] * 5
        + [h["l_position"]]
    )
    state = 1 / np.array([h["waves"], h["fill"], h["tiles"], h["steps"]])
    prob = 1 / np.array([h["m"], h["n"], h["k"], 3, 1, 1, 3])
    cost = np.ones(len(roofline.COSTS))
    cost[[0, 6]] = h["dram"]
    return geo, loc, state, prob, cost
