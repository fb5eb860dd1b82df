"""The host side of the two small-M kernels, which share one frame (``kernels/direct.py``)."""

from typing import NamedTuple

from torch import Tensor

from autotune_model.runners.base import Launch, UnsupportedError
from autotune_model.runners.compile.kernel_cache import kernel_cache
from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.runners.nvfp4 import TILE_ROWS
from autotune_model.runners.torch_private import raw_stream
from autotune_model.tactics.geometry import Geometry
from autotune_model.tactics.problem import Problem

# Of a launch's second and third dimensions.
MAX_GRID_SIZE = 65535
_REGISTERS_PER_SCHEDULER_LANE = 512  # An SM has four schedulers, and a warp stays with one.
_MAX_RESIDENT_CTAS = 32


def is_ragged(k: int) -> bool:
    """Whether rows are aligned to only 8 bytes, which takes another build of a kernel."""
    return k % 32 != 0


def require_dense_nvfp4(problem: Problem) -> None:
    if (problem.op, problem.dtype) != ("gemm", "nvfp4"):
        raise UnsupportedError(f"it has no {problem.dtype} {problem.op}")
    if max(problem.m, problem.n, problem.k) > 1 << 30 or problem.groups > MAX_GRID_SIZE:
        raise UnsupportedError(f"it takes sizes up to 2**30, and batches up to {MAX_GRID_SIZE}")


class DirectTactic(NamedTuple):
    module: str
    tokens: int  # Of a CTA.
    features: int
    registers: int  # Of a thread, as compiled for SM90. It only informs the predictor.
    warps: int

    def spec(self, arch: str, ragged: bool, output_dtype: str) -> KernelSpec:
        return KernelSpec(self.module, arch, (self.tokens, self.features, ragged, output_dtype))

    def geometry(self, k_per_warp: int, tensor_cores: bool) -> Geometry:
        resident_warps = 4 * (_REGISTERS_PER_SCHEDULER_LANE // self.registers)
        return Geometry(
            tile_m=self.tokens,
            tile_n=self.features,
            tile_k=k_per_warp * self.warps,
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
        kernel = kernel_cache().load(self.spec(arch, is_ragged(k), problem.output_dtype))
        strides = (1, m) if "column_major" in problem.form else (n, 1)
        sizes = (problem.groups, m, n, k, *strides, self.warps)

        def launch(
            act_fp4: Tensor,
            weight: Tensor,
            act_sf: Tensor,
            weight_scale: Tensor,
            alpha: Tensor,
            bias: Tensor | None,
            out: Tensor,
        ) -> None:
            kernel(
                act_fp4.data_ptr(),
                act_sf.data_ptr(),
                weight.data_ptr(),
                weight_scale.data_ptr(),
                alpha.data_ptr(),
                0 if bias is None else bias.data_ptr(),
                out.data_ptr(),
                raw_stream(out.get_device()),
                *sizes,
            )

        return launch
