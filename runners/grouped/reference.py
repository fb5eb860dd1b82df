"""Every form of the grouped GEMM in float64. It reads the offsets on the host."""

import torch
from torch import Tensor

from autotune_model.runners.grouped.glu import GLUS
from autotune_model.runners.grouped.operands import GroupedOperands, GroupedOutputs
from autotune_model.runners.nvfp4 import dequantize, quantize
from autotune_model.tactics.grouped_form import GroupedForm


def group_ends(offsets: Tensor, m: int) -> Tensor:
    """What any offsets stand for: each is kept within the rows, and to at least the one before."""
    return offsets.clamp(0, m).cummax(0).values


def exact_results(operands: GroupedOperands, form: GroupedForm) -> GroupedOutputs:
    """Before rounding or quantising, and only for the rows up to the last group's end."""
    sums = _scaled_sums(operands, alpha_power=2 if form.variant == "backward" else 1)
    prob = 1.0 if operands.prob is None else operands.prob[: len(sums), None].double()
    if form.activation is None:
        return GroupedOutputs(sums * prob)
    glu = GLUS[form.activation]
    if form.variant != "backward":
        kept = sums if form.variant == "preactivation" else None
        return GroupedOutputs(glu.forward(sums) * prob, kept)
    assert operands.extra is not None
    preactivation = operands.extra[: len(sums)].double()
    dprob = (sums * glu.forward(preactivation)).sum(1) if form.has_prob else None
    return GroupedOutputs(glu.backward(preactivation, sums * prob), dprob)


def write_reference(operands: GroupedOperands, form: GroupedForm, outputs: GroupedOutputs) -> None:
    """Rows in no group become zero."""
    results = exact_results(operands, form)
    if form.variant == "quantized":
        assert operands.extra is not None
        padded = torch.nn.functional.pad(
            results.out, (0, 0, 0, len(outputs.out) - len(results.out))
        )
        results = GroupedOutputs(*quantize(padded, operands.extra))
    for output, result in zip(outputs, results, strict=True):
        if output is not None and result is not None:
            output[: len(result)] = result
            output[len(result) :] = 0


def _scaled_sums(operands: GroupedOperands, alpha_power: int) -> Tensor:
    act, weight, act_sf, weight_scale, alpha, offsets, *_, bias, tokens = operands
    ends = [operands.rows] if offsets is None else group_ends(offsets, operands.rows).tolist()
    if act_sf is not None:
        act = dequantize(act, act_sf, torch.half)
    if tokens is not None:
        act = act[tokens.clamp(0, len(act) - 1)]
    scales, factors = weight_scale.view(len(weight), -1), alpha.double() ** alpha_power
    sums = factors.new_empty((ends[-1], weight.shape[1]))
    for expert, (start, end) in enumerate(zip([0, *ends[:-1]], ends, strict=True)):
        if start < end:
            decoded = dequantize(weight[expert], scales[expert], torch.half).double()
            torch.mul(act[start:end].double() @ decoded.T, factors[expert], out=sums[start:end])
            if bias is not None:
                sums[start:end] += bias[expert]
    return sums
