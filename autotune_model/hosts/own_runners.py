"""Our runners, and those that users add, describe their own tactics in either host."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

from autotune_model.hosts import devices
from autotune_model.hosts.answer import Entry
from autotune_model.hosts.describe import dtype_name
from autotune_model.hosts.sweep import Gemm
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.problem import Problem


def own_gemm(entries: Sequence[Entry], inputs: Sequence[Any], has_bias: bool) -> Gemm | None:
    """None unless every runner is ours."""
    base = sys.modules.get("autotune_model.runners.base")  # Without it, none can be.
    runners = {id(runner): runner for runner, _ in entries}.values()
    if base is None or not all(isinstance(runner, base.Runner) for runner in runners):
        return None
    from autotune_model.runners.compile.kernel_cache import kernel_cache

    (m, half_k), output_dtype = inputs[0].shape, dtype_name(entries[0].runner.output_dtype)
    form = ("bias",) if has_bias else ()
    problem = Problem(m, len(inputs[1]), 2 * half_k, output_dtype=output_dtype, form=form)
    device = devices.described_device(inputs)
    described: dict[tuple[int, Hashable], Candidate] = {}
    for runner in runners:
        for each in runner.candidates(problem, device):
            # A unified runner's tactics name their backend.
            tactic = each.sub_tactic if each.backend == runner.backend else each.tactic
            described[id(runner), tactic] = each

    def is_prebuilt(position: int) -> bool:
        runner, tactic = entries[position]
        return all(map(kernel_cache().is_compiled, runner.kernels(problem, device, tactic)))

    default = Candidate("default", -1)
    listed = [default if tactic == -1 else described[id(it), tactic] for it, tactic in entries]
    return Gemm(problem, listed, is_prebuilt)
