"""A grouped GEMM on 16-bit activations for any GPU, as batches of torch's own matmul.

Each group is cut into tiles of rows, and each tile gets a decoded copy of its expert's weight.
How many tiles there can be follows from the sizes alone, so nothing waits for the offsets.
A sub-tactic is ``("bmm", tile_rows)``.
"""

from typing import Any

import torch
from torch import Tensor

from autotune_model.runners.backends.decode import Decode, bind_decode
from autotune_model.runners.base import MAX_SCRATCH_BYTES, UnsupportedError
from autotune_model.runners.grouped.glu import GLUS
from autotune_model.runners.grouped.operands import GroupedLaunch, GroupedOperands
from autotune_model.runners.grouped.tiles import cut_into_tiles
from autotune_model.runners.nvfp4 import TILE_ROWS
from autotune_model.tactics.candidate import SubTactic
from autotune_model.tactics.device import Device
from autotune_model.tactics.grouped_form import form_of
from autotune_model.tactics.problem import Problem

_TILES = (8, 32, 128, 512)


def default_tile_rows(problem: Problem) -> int:
    """With skewed routing, the best tile is about twice the mean group."""
    return next((rows for rows in _TILES if rows * problem.groups >= 2 * problem.m), _TILES[-1])


def bind_batched(problem: Problem, device: Device, sub_tactic: SubTactic) -> GroupedLaunch:
    tile_rows = next((rows for rows in _TILES if sub_tactic == ("bmm", rows)), None)
    if tile_rows is None:
        raise UnsupportedError(f"cublaslt has no grouped tactic {sub_tactic!r}")
    m, n, k, activation = problem.m, problem.n, problem.k, form_of(problem.form).activation
    # The weight packed and decoded, the rows, and a few fp32 copies of the sums.
    step = max(1, MAX_SCRATCH_BYTES // (3 * n * k + tile_rows * (2 * k + 16 * n)))
    decode = bind_decode(device, problem.output_dtype, k)

    def launch(*tensors: Any) -> None:
        operands, out = GroupedOperands(*tensors[:-2]), tensors[-2]
        experts, rows, _ = cut_into_tiles(operands, tile_rows)
        results = out.new_empty((m + 1, out.shape[1]))  # The last row takes the tiles' padding.
        for some_experts, targets in zip(experts.split(step), rows.split(step), strict=True):
            some_rows = targets.clamp(max=m - 1)
            sums = _scaled_sums(operands, decode, some_experts, some_rows)
            if activation:
                sums = GLUS[activation].forward(sums)
            if operands.prob is not None:
                sums *= operands.prob[some_rows, None]
            results.index_copy_(0, targets.flatten(), sums.flatten(0, 1).to(out.dtype))
        out.copy_(results[:m])

    return launch


def _scaled_sums(
    operands: GroupedOperands, decode: Decode, experts: Tensor, rows: Tensor
) -> Tensor:
    act, (count, n, _) = operands.act, operands.weight.shape
    packed = operands.weight.view(torch.uint8)[experts]
    scales = operands.weight_scale.view(torch.uint8).view(count, -1)[experts]
    decoded = act.new_empty((len(experts), n, act.shape[1]))
    if n % TILE_ROWS:  # Each expert's scales are padded, so they are not those of one matrix.
        for tile in range(len(experts)):
            decode(packed[tile], scales[tile], 0, n, decoded[tile])
    else:
        decode(packed.flatten(0, 1), scales, 0, len(experts) * n, decoded)
    if operands.tokens is not None:
        rows = operands.tokens.clamp(0, len(act) - 1)[rows]
    sums = torch.bmm(act[rows], decoded.mT, out_dtype=torch.float32)
    sums *= operands.alpha.view(count, 1, -1)[experts]
    return sums if operands.bias is None else sums.add_(operands.bias[experts, None])
