"""Operands to time or check each op on, and the check of its result."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from autotune_model.runners.base import AnyLaunch
from autotune_model.runners.check import Check, project_weight
from autotune_model.runners.grouped.check import (
    GroupedCheck,
    random_grouped_operands,
    random_weights,
)
from autotune_model.runners.grouped.operands import GroupedOperands, empty_outputs
from autotune_model.runners.nvfp4 import Operands, random_operands
from autotune_model.runners.operands import empty_output
from autotune_model.tactics.grouped_form import GROUPED_GEMM
from autotune_model.tactics.problem import Problem


class Workload(Protocol):
    """Random operands of one layer. Never the caller's, which in a warm-up are often zeros."""

    @property
    def weights(self) -> Sequence[Tensor]:
        """The packed weight and its scales, which every M shares."""

    def arguments(self, problem: Problem) -> Sequence[Any]:
        """A launch's arguments, outputs included, with the weights second and fourth."""

    def checker(self, arguments: Sequence[Any]) -> Callable[[AnyLaunch], bool]:
        """Tells whether a launch gets these arguments' result right."""


class GemmWorkload:
    def __init__(self, layer: Problem, device: torch.device) -> None:
        self._device = device
        self._operands = random_operands(replace(layer, m=1), device)
        _, weight, _, weight_scale, alpha, _ = self._operands
        self._projection = project_weight(weight, weight_scale, alpha)

    @property
    def weights(self) -> Sequence[Tensor]:
        return self._operands.weight, self._operands.weight_scale

    def arguments(self, problem: Problem) -> Sequence[Any]:
        tokens = random_operands(replace(problem, n=1), self._device, seed=1)
        operands = self._operands._replace(act=tokens.act, act_sf=tokens.act_sf)
        return (*operands, empty_output(problem, self._device))

    def checker(self, arguments: Sequence[Any]) -> Callable[[AnyLaunch], bool]:
        *operands, out = arguments
        check = Check(Operands(*operands), self._projection)

        def is_right(launch: AnyLaunch) -> bool:
            out.fill_(torch.nan)  # Or another tactic's result would pass for this one's.
            launch(*arguments)
            return check.matches(out)

        return is_right


class GroupedWorkload:
    def __init__(self, layer: Problem, device: torch.device) -> None:
        self._layer = layer
        self._device = device
        self.weights = random_weights(layer, device)

    def arguments(self, problem: Problem) -> Sequence[Any]:
        operands = random_grouped_operands(problem, self._device, self.weights)
        return (*operands, *empty_outputs(problem, self._device))

    def checker(self, arguments: Sequence[Any]) -> Callable[[AnyLaunch], bool]:
        operands = GroupedOperands(*arguments[:-2])
        return GroupedCheck(replace(self._layer, m=operands.rows), operands).passes


# By ``Problem.op``.
WORKLOADS: dict[str, Callable[[Problem, torch.device], Workload]] = {
    "gemm": GemmWorkload,
    GROUPED_GEMM: GroupedWorkload,
}
