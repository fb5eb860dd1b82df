"""How each kernel's tiles fall on a problem, and its CTAs on the SMs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from autotune_model.cost_models.arrays import Floats
from autotune_model.cost_models.gemm.kernels import Kernels, Operands
from autotune_model.tactics.problem import Problem

LEAST_STREAM_K_STEPS = 8  # CUTLASS gives no SM a shorter share of the main loop.


class Sizes(NamedTuple):
    """One number for all kernels, or a column with one for each."""

    m: Any
    n: Any
    k: Any
    batch: Any
    experts: Any
    output_bytes: Any


def gemm_sizes(problem: Problem) -> Sizes:
    m, n, k, groups = (
        float(max(size, 1)) for size in (problem.m, problem.n, problem.k, problem.groups)
    )
    batch, experts = (1.0, groups) if problem.op == "grouped_gemm" else (groups, 1.0)
    return Sizes(m, n, k, batch, experts, 4.0 if problem.output_dtype == "float32" else 2.0)


def size_columns(problems: Sequence[Problem]) -> Floats:
    """[field of Sizes, problem]"""
    return np.array(list(map(gemm_sizes, problems))).reshape(-1, len(Sizes._fields)).T


class Schedule:
    def __init__(self, operands: Operands, s: Sizes, g: Kernels) -> None:
        tokens = s.m / s.experts
        self.tile_m = g.tile_m
        if np.count_nonzero(g.tile_m) < len(g.tile_m):
            self.tile_m = np.where(g.tile_m, g.tile_m, np.clip(tokens, 16 - 15 * g.cuda_cores, 128))
        if operands.is_grouped:
            # Routing is skewed: an expert's token count is taken as geometrically distributed.
            one_more = tokens / (1 + tokens)
            self.active_experts = np.maximum(s.experts * one_more, 1)
            self.tiles_m = padded_m = self.active_experts / (1 - one_more**self.tile_m)
        else:
            self.active_experts = 1.0
            self.tiles_m = np.ceil(s.m / self.tile_m)
            padded_m = np.ceil(self.tiles_m / g.multiple_m) * g.multiple_m
        self.tiles_n = np.ceil(s.n / g.tile_n)
        padded_n = np.ceil(self.tiles_n / g.multiple_n) * g.multiple_n
        self.row_fill = np.minimum(s.m / (padded_m * self.tile_m), 1)
        self.column_fill = s.n / (padded_n * g.tile_n)
        self.steps = np.ceil(s.k / g.step_k)  # Of one CTA's main loop.

        ctas = s.batch * padded_m * padded_n * g.split_k
        rounds = ctas / g.capacity  # A round is as many CTAs as the GPU holds at once.
        self.waves = rounds * g.resident  # A wave is one CTA for each SM.
        if operands.is_grouped:  # Routing blurs the count of tiles.
            self.ctas_per_sm = np.maximum(self.waves + 0.5, 1)
            self.rounds = np.maximum(self.ctas_per_sm / g.resident, 1)
            self.idle_tail = np.minimum(rounds, 1) / 2
        else:
            self.rounds = np.ceil(rounds)
            full = self.rounds - 1
            last = np.minimum(np.ceil((ctas - full * g.capacity) / g.usable_sms), g.resident)
            self.ctas_per_sm = full * g.resident + last
            self.idle_tail = (self.rounds - rounds) * np.minimum(full, 1)
        self.is_streamed = g.stream_k
        if np.count_nonzero(g.stream_k):
            # CUTLASS streams only where the last wave would be under half full.
            is_sparse = np.ceil(rounds) - rounds > 0.5
            self.is_streamed = g.stream_k * is_sparse * (self.steps > LEAST_STREAM_K_STEPS)
            self._even_out(
                self.is_streamed, np.maximum(self.waves, LEAST_STREAM_K_STEPS / self.steps)
            )
        if np.count_nonzero(g.has_tile) < len(
            ctas
        ):  # A library that hides its tiles fills the GPU.
            self._even_out(1 - g.has_tile, self.waves + 0.1)

    def _even_out(self, is_even: Floats, ctas_per_sm: Floats) -> None:
        self.rounds = np.where(is_even, self.rounds * ctas_per_sm / self.ctas_per_sm, self.rounds)
        self.ctas_per_sm = np.where(is_even, ctas_per_sm, self.ctas_per_sm)
        self.idle_tail = self.idle_tail * (1 - is_even)
