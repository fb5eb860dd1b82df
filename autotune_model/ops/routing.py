"""The ops before and after the grouped GEMMs of an expert layer. Neither waits for the GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autotune_model.ops.registration import define_op
from autotune_model.runners import routing
from autotune_model.runners.kernels.grouped_layout import MAX_EXPERTS, MAX_ROWS
from autotune_model.runners.operands import W4A16_DTYPES, check_dtype
from autotune_model.runners.torch_private import current_gpu
from autotune_model.tactics.errors import InputError


def _check_sort(chosen: Tensor, experts: int) -> None:
    check_dtype("chosen", chosen, (torch.int64, torch.int32))
    if chosen.dim() != 2 or not chosen.shape[1] or chosen.numel() > MAX_ROWS:
        raise InputError(
            f"chosen must be [tokens, top_k], at most {MAX_ROWS:,} in all, "
            f"not {tuple(chosen.shape)}"
        )
    if not 1 <= experts <= MAX_EXPERTS:
        raise InputError(f"experts must be 1 to {MAX_EXPERTS}, not {experts}")


def _sort_outputs(chosen: Tensor, experts: int) -> tuple[Tensor, ...]:
    shapes = (experts,), (chosen.numel(),), chosen.shape
    return tuple(chosen.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _check_combine(values: Tensor, rows: Tensor, weights: Tensor) -> None:
    check_dtype("values", values, W4A16_DTYPES)
    check_dtype("rows", rows, (torch.int32,))
    if values.dim() != 2 or rows.dim() != 2 or weights.shape != rows.shape:
        shapes = ", ".join(str(tuple(each.shape)) for each in (values, rows, weights))
        raise InputError(f"values must be [M, N], and rows and weights [tokens, top_k]: {shapes}")
    if not values.get_device() == rows.get_device() == weights.get_device():
        raise InputError("values, rows and weights must be on one device")


def _combine_output(values: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return values.new_empty((rows.shape[0], values.shape[1]))


def _define(schema: str, check: Callable[..., None], *implementations: Callable[..., Any]) -> Any:
    def checked(run: Callable[..., Any]) -> Callable[..., Any]:
        def call(first: Tensor, *others: Any) -> Any:
            check(first, *others)
            if run is not implementations[0] or first.get_device() == current_gpu():
                return run(first, *others)
            with torch.cuda.device_of(first):
                return run(first, *others)

        return call

    return define_op(schema, *map(checked, implementations))


# Returns each group's end, each row's token, and each slot's row: -1 if it names no expert.
sort_by_expert = _define(
    "sort_by_expert(Tensor chosen, int experts) -> (Tensor, Tensor, Tensor)",
    _check_sort,
    routing.sort_on_gpu,
    routing.sort_by_expert,
    _sort_outputs,
)
# Token t gets the sum over j of weights[t, j] * values[rows[t, j]], taken in fp32.
combine_rows = _define(
    "combine_rows(Tensor values, Tensor rows, Tensor weights) -> Tensor",
    _check_combine,
    routing.combine_on_gpu,
    routing.combine_rows,
    _combine_output,
)
