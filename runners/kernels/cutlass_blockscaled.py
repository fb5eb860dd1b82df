"""CUTLASS's block-scaled NVFP4 GEMMs for SM100, SM103 and SM107, with a compact output."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64
from cutlass.kernels.rubin.gemm.base.dense_blockscaled_gemm_persistent import (
    Sm107BlockScaledPersistentDenseGemmKernel,
)
from cutlass.operators.providers.cutedsl.gemm.implementations import (
    sm100_dense_blockscaled_static_persistent_impl as sm100,
)

from autotune_model.runners.kernels.cutlass_alpha import DTYPES, apply_alpha, pointer

_BLOCK = 16
_K_MAJOR = cute.nvgpu.common.OperandMajorMode.K
_LAYOUTS = (_K_MAJOR, _K_MAJOR, cutlass.tensor_utils.LayoutEnum.ROW_MAJOR)


def build(
    arch: str,
    output_dtype: str,
    tile: tuple[int, int, int],
    cluster: tuple[int, int],
    two_cta: bool,
) -> Any:
    """``tile`` is one CTA's share. On SM107, 256 rows are two instructions that reuse ``b``."""
    ctas = 2 if two_cta else 1
    mma_tile = (tile[0] * ctas, *tile[1:])
    if arch == "sm_107a":
        instruction = (128 * ctas, tile[1], 128)
        gemm = Sm107BlockScaledPersistentDenseGemmKernel(_BLOCK, instruction, mma_tile, cluster)
    else:
        gemm = sm100.PersistentDenseBlockScaledGemmKernel(_BLOCK, mma_tile[:2], cluster)

    @cute.jit
    def launch(
        a: Int64,
        b: Int64,
        a_scales: Int64,
        b_scales: Int64,
        alpha: Int64,
        out: Int64,
        stream: CUstream,
        rows: Int32,
        columns: Int32,
        k: Int32,
        max_clusters: Int32,
    ) -> None:
        apply_alpha(gemm, alpha)
        gemm(
            pointer(a, cutlass.Float4E2M1FN),
            pointer(b, cutlass.Float4E2M1FN),
            pointer(a_scales, cutlass.Float8E4M3FN),
            pointer(b_scales, cutlass.Float8E4M3FN),
            pointer(out, DTYPES[output_dtype]),
            _LAYOUTS,
            (rows, columns, k, Int32(1)),
            max_clusters,
            stream,
        )

    arguments = [Int64(0)] * 6 + [cute.runtime.make_fake_stream()] + [Int32(0)] * 4
    return cute.compile(launch, *arguments, options=f"--enable-tvm-ffi --gpu-arch {arch}")
