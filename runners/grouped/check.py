"""Operands to try a grouped tactic on, routed as a model would, and the check of its outputs."""

from dataclasses import replace

import torch
from torch import Tensor

from autotune_model.runners.grouped.operands import (
    GroupedLaunch,
    GroupedOperands,
    GroupedOutputs,
    empty_outputs,
)
from autotune_model.runners.grouped.reference import exact_results, group_ends
from autotune_model.runners.nvfp4 import (
    BLOCK,
    E2M1_MAX,
    E4M3_NAN,
    W4A16,
    dequantize,
    random_operands,
    take_rows,
    unswizzle_scales,
)
from autotune_model.runners.operands import OUTPUT_DTYPES
from autotune_model.tactics.grouped_form import form_of
from autotune_model.tactics.problem import Problem

# About this many are compared, which bounds the memory that a check takes.
_CHECKED_ELEMENTS = 1 << 23
# Summing in fp32 errs by a share of the largest result, and not only of each.
_SUMMING_ERROR = 2.0**-12
# cuDNN's results pass through bfloat16 on their way to being quantised.
_ERROR_BEFORE_QUANTIZING = 2.0**-8


def skewed_offsets(m: int, experts: int, seed: int = 0) -> Tensor:
    """The ends of groups whose experts' popularities are exponentially distributed.

    The busiest of 128 experts then gets about five times the mean.
    """
    generator = torch.Generator().manual_seed(seed)
    popularity = torch.empty(experts, device="cpu").exponential_(generator=generator)
    chosen = popularity.multinomial(m, replacement=True, generator=generator)
    return chosen.bincount(minlength=experts).cumsum(0).int()


def random_weights(layer: Problem, device: torch.device | str) -> tuple[Tensor, Tensor]:
    dense = random_operands(Problem(0, layer.n, layer.k, groups=layer.groups), device)
    return dense.weight.view(layer.groups, layer.n, -1), dense.weight_scale


def random_grouped_operands(
    problem: Problem, device: torch.device | str, weights: tuple[Tensor, Tensor] | None = None
) -> GroupedOperands:
    """Sums are of order 1 to 4, so that some pass GeGLU's limits."""
    form = form_of(problem.form)
    weight, weight_scale = weights or random_weights(problem, device)
    tokens = random_operands(replace(problem, n=1, groups=1), device, seed=1)
    generator = torch.Generator(device).manual_seed(2)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device=device)

    alpha, extra = tokens.alpha * (1 + 3 * uniform(problem.groups)), None
    if form.variant == "quantized":
        extra = 1 + uniform(1)
    elif form.variant == "backward":
        alpha = alpha.sqrt()
        extra = uniform(problem.m, 2 * problem.n).mul_(18).sub_(9)
        extra = extra.to(OUTPUT_DTYPES[problem.output_dtype])
    offsets = skewed_offsets(problem.m, problem.groups)
    operands = GroupedOperands(
        tokens.act,
        weight,
        tokens.act_sf,
        weight_scale,
        alpha,
        offsets.to(device) if form.has_offsets else None,
        0.1 + uniform(problem.m) if form.has_prob else None,
        extra,
    )
    if problem.dtype != W4A16:
        return operands
    # All that a call may have, so that the check covers it.
    return operands._replace(
        alpha=alpha[:, None] * (0.75 + uniform(problem.groups, problem.n) / 2),
        bias=(uniform(problem.groups, problem.n) - 0.5).to(tokens.act.dtype),
        tokens=uniform(problem.m).argsort().int(),
    )


class GroupedCheck:
    """Compares elements with the reference's: most forms are not linear, so no projection will do.

    Of a large problem it takes each group's first and last rows, and others at even intervals.
    """

    def __init__(self, problem: Problem, operands: GroupedOperands) -> None:
        self._problem = problem
        self._operands = operands
        self._form = form_of(problem.form)
        self._rows, offsets = _checked_rows(problem, operands)
        sample = operands._replace(offsets=offsets)
        if operands.act_sf is not None:
            act, act_sf = take_rows(operands.act, operands.act_sf, self._rows)
            sample = sample._replace(act=act, act_sf=act_sf)
        else:
            tokens = operands.tokens
            sample = sample._replace(tokens=self._rows if tokens is None else tokens[self._rows])
        if operands.prob is not None:
            sample = sample._replace(prob=operands.prob[self._rows])
        if operands.extra is not None and self._form.variant == "backward":
            sample = sample._replace(extra=operands.extra[self._rows])
        self._expected = exact_results(sample, self._form)

    def passes(self, launch: GroupedLaunch) -> bool:
        outputs = empty_outputs(self._problem, self._operands.weight.device)
        for output in outputs:
            if output is not None:  # Or an earlier result could pass for this one's.
                output.fill_(torch.nan if output.is_floating_point() else E4M3_NAN)
        launch(*self._operands, *outputs)
        return self.matches(outputs)

    def matches(self, outputs: GroupedOutputs) -> bool:
        if not len(self._expected.out):
            return True
        if self._form.variant == "quantized":
            return self._matches_quantized(outputs)
        return all(
            got is not None and _is_close(got[self._rows], expected)
            for got, expected in zip(outputs, self._expected, strict=True)
            if expected is not None
        )

    def _matches_quantized(self, outputs: GroupedOutputs) -> bool:
        global_scale, exact = self._operands.extra, self._expected.out
        assert global_scale is not None
        assert outputs.second is not None
        packed, swizzled = take_rows(outputs.out, outputs.second, self._rows)
        wanted = (exact * global_scale.double()).unflatten(1, (-1, BLOCK))
        size = wanted.abs()
        slack = _ERROR_BEFORE_QUANTIZING * size + _SUMMING_ERROR * size.amax()
        scales = unswizzle_scales(swizzled, *exact.shape)[..., None]
        scales = scales.view(torch.float8_e4m3fn).double()
        # Each must be the nearest there is, to within half the step of its format.
        ideal = size.amax(2, keepdim=True) / E2M1_MAX
        half_step = (ideal / 16).clamp(min=2**-10)
        scale_slack = slack.amax(2, keepdim=True) / E2M1_MAX
        are_scales_near = (scales - ideal).abs() <= half_step + scale_slack
        half_step = scales / 4 * (1 + (size > 2 * scales) + 2 * (size > 4 * scales))
        got = dequantize(packed, swizzled).view_as(wanted)
        saturation = size - E2M1_MAX * scales
        are_values_near = (got - wanted).abs() <= half_step.maximum(saturation) + slack
        return bool(are_scales_near.all() & are_values_near.all())


def _checked_rows(problem: Problem, operands: GroupedOperands) -> tuple[Tensor, Tensor]:
    """Rows that are in some group, and the ends of the groups among them."""
    m, offsets = problem.m, operands.offsets
    ends = [m] if offsets is None else group_ends(offsets, m).tolist()
    # Odd, so that the rows fall on every place within a tile.
    interval = m * max(problem.n, problem.k) // _CHECKED_ELEMENTS | 1
    edges = {row for end in ends for row in (end - 1, end) if 0 <= row < ends[-1]}
    rows = torch.tensor(sorted(edges.union(range(0, ends[-1], interval))), dtype=torch.long)
    return rows.to(operands.weight.device), torch.searchsorted(rows, torch.tensor(ends))


def _is_close(got: Tensor, expected: Tensor) -> bool:
    size = expected.abs()
    tolerance = torch.finfo(got.dtype).eps * size + _SUMMING_ERROR * size.amax()
    return bool(((got - expected).abs() <= tolerance).all())
