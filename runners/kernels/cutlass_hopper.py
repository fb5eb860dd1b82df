"""CUTLASS's persistent SM90 GEMM on bf16 operands: out[rows, columns] = alpha * a @ b.T."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64
from cutlass.operators.providers.cutedsl.gemm.implementations.sm90_static_persistent_impl import (
    Sm90StaticPersistentGemmKernel,
)

from autotune_model.runners.kernels.cutlass_alpha import DTYPES, apply_alpha, pointer


def build(
    arch: str,
    output_dtype: str,
    tile: tuple[int, int, int],
    cluster: tuple[int, int],
    swizzle: int,
    raster_m: bool,
) -> Any:
    gemm = Sm90StaticPersistentGemmKernel(cutlass.Float32, tile[:2], cluster, swizzle, raster_m)

    @cute.jit
    def launch(
        a: Int64,
        b: Int64,
        alpha: Int64,
        out: Int64,
        stream: CUstream,
        rows: Int32,
        columns: Int32,
        k: Int32,
        pitch: Int32,
        max_clusters: Int32,
    ) -> None:
        apply_alpha(gemm, alpha)
        gemm(
            _matrix(a, cutlass.BFloat16, (rows, k), (_aligned(k), 1)),
            _matrix(b, cutlass.BFloat16, (k, columns), (1, _aligned(k))),
            _matrix(out, DTYPES[output_dtype], (rows, columns), (_aligned(pitch), 1)),
            max_clusters,
            stream,
        )

    arguments = [Int64(0)] * 4 + [cute.runtime.make_fake_stream()] + [Int32(0)] * 5
    return cute.compile(launch, *arguments, options=f"--enable-tvm-ffi --gpu-arch {arch}")


def _aligned(stride: Any) -> Any:
    return cute.assume(Int64(stride), divby=8)


def _matrix(address: Any, dtype: Any, shape: Any, stride: Any) -> Any:
    return cute.make_tensor(pointer(address, dtype), cute.make_layout(shape, stride=stride))
