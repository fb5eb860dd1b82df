"""The ``cuda_core`` backend: integer dot products, for the few tokens of a decode step.

A sub-tactic is ``((tile_m, tile_n), warps)``.
"""

from collections.abc import Iterator

from autotune_model.runners.backends.direct_launch import (
    DirectTactic,
    build_of,
    every_build,
    require_dense,
)
from autotune_model.runners.base import Launch, Runner, UnsupportedError
from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.tactics.candidate import Candidate, SubTactic
from autotune_model.tactics.device import Device
from autotune_model.tactics.problem import Problem

# Raise it with any change to the kernel's speed: stored timings and winners then lose their say.
VERSION = "1"
MAX_TOKENS = 8

_K_PER_WARP = 1024
_REGISTERS = {(1, 8): 112, (1, 4): 64, (2, 8): 104, (4, 8): 128}
_TACTICS: dict[SubTactic, DirectTactic] = {
    (tile, warps): DirectTactic("autotune_model.runners.kernels.cuda_core", *tile, registers, warps)
    for tile, registers in _REGISTERS.items()
    for warps in (4, 1, 2, 8)
}
_CANDIDATES = {
    tactic: Candidate(
        "cuda_core",
        sub_tactic,
        tactic.geometry(_K_PER_WARP, tensor_cores=False),
        family="autotune_model.cuda_core",
        version=VERSION,
        compile_key=f"cuda_core {tactic.tokens}x{tactic.features}",
    )
    for sub_tactic, tactic in _TACTICS.items()
}


class CudaCoreRunner(Runner):
    backend = "cuda_core"

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        _require_support(problem, device)
        if problem.m > MAX_TOKENS:
            raise UnsupportedError(f"it is for M up to {MAX_TOKENS}")
        tokens = 1 if problem.m <= 1 else 2 if problem.m == 2 else 4
        return [
            candidate
            for tactic, candidate in _CANDIDATES.items()
            # Every warp should have a share of K.
            if tactic.tokens == tokens and _K_PER_WARP * (tactic.warps // 2) < problem.k
        ]

    def bind(self, problem: Problem, device: Device, sub_tactic: SubTactic) -> Launch:
        _require_support(problem, device)
        return _tactic(sub_tactic).bind(problem, device.arch)

    def kernels(self, problem: Problem, device: Device, sub_tactic: SubTactic) -> list[KernelSpec]:
        return [_tactic(sub_tactic).spec(device.arch, build_of(problem))]

    def all_kernels(self, arch: str, layer: Problem) -> Iterator[tuple[SubTactic, KernelSpec]]:
        if layer.op == "gemm":
            for build in every_build(layer.output_dtype, layer.dtype):
                yield from ((name, tactic.spec(arch, build)) for name, tactic in _TACTICS.items())

    def version(self, device: Device) -> str:
        return VERSION


def _require_support(problem: Problem, device: Device) -> None:
    require_dense(problem, CudaCoreRunner.dtypes)
    if device.sm_version < 90:
        raise UnsupportedError(f"it needs SM90 or later, not SM{device.sm_version}")


def _tactic(sub_tactic: SubTactic) -> DirectTactic:
    if sub_tactic not in _TACTICS:
        raise UnsupportedError(f"cuda_core has no tactic {sub_tactic!r}")
    return _TACTICS[sub_tactic]
