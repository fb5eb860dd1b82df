"""On an architecture that we have never run, a tactic proves itself before it is first used."""

from collections.abc import Hashable

import torch

from autotune_model.runners.base import Launch
from autotune_model.runners.workloads import WORKLOADS
from autotune_model.tactics.candidate import Tactic
from autotune_model.tactics.device import Device
from autotune_model.tactics.errors import TacticFailedError
from autotune_model.tactics.problem import Problem, layer_of

# Where the tests have compared every tactic with the reference.
TESTED_SM_VERSIONS = frozenset({90})

_CURRENT_GPU = "cuda"
_passed: dict[Hashable, bool] = {}


class UncheckedTacticError(RuntimeError):
    """A capture asked for a tactic whose check, which synchronises, has yet to be made."""


def is_verified(problem: Problem, device: Device, tactic: Tactic) -> bool:
    """Whether the tactic may be bound during a CUDA graph capture."""
    tested = device.sm_version in TESTED_SM_VERSIONS
    return tested or _passed.get(_key(problem, device, tactic), False)


def verify(problem: Problem, device: Device, tactic: Tactic, launch: Launch) -> None:
    """Raises TacticFailedError if the tactic is wrong on the current GPU."""
    if is_verified(problem, device, tactic):
        return
    key = _key(problem, device, tactic)
    if key not in _passed:
        if torch.cuda.is_current_stream_capturing():
            raise UncheckedTacticError(
                f"{tactic} must be checked before its first use on {device.name}, which cannot be "
                f"done during a CUDA graph capture. Call the op once with N={problem.n}, "
                f"K={problem.k} before capturing, or run the model under autotune()."
            )
        _passed[key] = _gives_right_answer(problem, launch)
    if not _passed[key]:
        raise TacticFailedError(f"{tactic} gives a wrong answer for {problem} on {device.name}")


def _gives_right_answer(problem: Problem, launch: Launch) -> bool:
    workload = WORKLOADS[problem.op](layer_of(problem), torch.device(_CURRENT_GPU))
    return workload.checker(workload.arguments(problem))(launch)


def _key(problem: Problem, device: Device, tactic: Tactic) -> Hashable:
    """M is left out, so that one check serves the graphs of every batch size."""
    return device, tactic, layer_of(problem)
