"""The host side of the two small-M kernels, which share one frame (``kernels/direct.py``)."""

from typing import NamedTuple

from autotune_model.runners.backends.kernel_launch import bind_kernel
from autotune_model.runners.base import Launch, UnsupportedError
from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.runners.nvfp4 import TILE_ROWS, W4A16
from autotune_model.tactics.geometry import Geometry
from autotune_model.tactics.problem import Problem

# Of a launch's second and third dimensions.
MAX_GRID_SIZE = 65535
_REGISTERS_PER_SCHEDULER_LANE = 512  # An SM has four schedulers, and a warp stays with one.
_MAX_RESIDENT_CTAS = 32


def is_ragged(k: int) -> bool:
    """Whether rows are aligned to only 8 bytes, which takes another build of a kernel."""
    return k % 32 != 0


class Build(NamedTuple):
    """All that a dense problem decides about a compiled kernel."""

    ragged: bool
    output_dtype: str
    column_major: bool
    is_act_packed: bool


def build_of(problem: Problem) -> Build:
    column_major = "column_major" in problem.form
    return Build(is_ragged(problem.k), problem.output_dtype, column_major, problem.dtype != W4A16)


def every_build(output_dtype: str, dtype: str) -> list[Build]:
    layouts = (False,) if dtype == W4A16 else (False, True)
    return [
        Build(ragged, output_dtype, column_major, dtype != W4A16)
        for column_major in layouts
        for ragged in (False, True)
    ]


def compile_key(name: object, dtype: str) -> str:
    return f"{name} {dtype}" if dtype == W4A16 else str(name)


def alpha_stride(problem: Problem) -> int:
    return int("feature_alpha" in problem.form)


def require_dense(problem: Problem, dtypes: tuple[str, ...]) -> None:
    if problem.op != "gemm" or problem.dtype not in dtypes:
        raise UnsupportedError(f"it has no {problem.dtype} {problem.op}")
    if max(problem.m, problem.n, problem.k) > 1 << 30 or problem.groups > MAX_GRID_SIZE:
        raise UnsupportedError(f"it takes sizes up to 2**30, and batches up to {MAX_GRID_SIZE}")


class DirectTactic(NamedTuple):
    module: str
    tokens: int  # Of a CTA.
    features: int
    registers: int  # Of a thread, as compiled for SM90. It only informs the predictor.
    warps: int
    steps: int = 1  # Along K, that a warp loads at once.

    def spec(self, arch: str, build: Build) -> KernelSpec:
        options = (build.ragged, build.output_dtype, build.is_act_packed, self.steps)
        return KernelSpec(self.module, arch, (self.tokens, self.features, *options))

    def geometry(self, k_per_warp: int, tensor_cores: bool) -> Geometry:
        resident_warps = 4 * (_REGISTERS_PER_SCHEDULER_LANE // self.registers)
        return Geometry(
            tile_m=self.tokens,
            tile_n=self.features,
            tile_k=k_per_warp * self.steps * self.warps,
            cluster_m=1,
            cluster_n=1,
            split_k=1,
            stages=1,
            warps=self.warps,
            resident_ctas=min(resident_warps // self.warps, _MAX_RESIDENT_CTAS),
            swizzle=TILE_ROWS // self.features,  # CTAs interleave the rows of a band of scales.
            swap_ab=True if tensor_cores else None,  # With no MMA, no operand is the first.
            persistent=False,
            tensor_cores=tensor_cores,
            predecode_act=False,
            predecode_weight=False,
        )

    def bind(self, problem: Problem, arch: str) -> Launch:
        m, n, k = problem.m, problem.n, problem.k
        if m > self.tokens * MAX_GRID_SIZE:
            raise UnsupportedError(f"M = {m} is too large for a tile of {self.tokens} tokens")
        strides = (1, m) if "column_major" in problem.form else (n, 1)
        sizes = (problem.groups, m, n, k, *strides, alpha_stride(problem), self.warps)
        return bind_kernel(self.spec(arch, build_of(problem)), sizes)
