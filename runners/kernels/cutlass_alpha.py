"""Gives a GEMM kernel of ``nvidia-cutlass-operators`` an alpha, applied in fp32 in its epilogue.

The library's hook runs after the sums are narrowed, which rounds twice and can overflow fp16, and
its SM90 kernel has no hook at all. But each of its epilogues narrows with one ``TensorSSA.to``.
So we trace the library's own kernel inside one of ours, and multiply as that call is traced.
"""

from typing import Any
from unittest import mock

import cutlass
import cutlass.cute as cute

DTYPES = {"bfloat16": cutlass.BFloat16, "float16": cutlass.Float16, "float32": cutlass.Float32}


def pointer(address: Any, dtype: Any, alignment_bytes: int = 16) -> Any:
    return cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=alignment_bytes)


def apply_alpha(gemm: Any, alpha_address: Any) -> None:
    """Call this while tracing the host function, before it calls ``gemm``."""

    @cute.kernel
    def scaled_gemm(address: cutlass.Int64, arguments: Any) -> None:
        _trace_scaled(gemm, address, arguments)

    gemm.kernel = lambda *arguments: scaled_gemm(alpha_address, arguments)


def _trace_scaled(gemm: Any, alpha_address: Any, arguments: Any) -> None:
    alpha = cute.make_tensor(pointer(alpha_address, cutlass.Float32, 4), cute.make_layout(1))[0]
    convert = cute.TensorSSA.to
    scaled = []

    def scale_and_convert(values: Any, dtype: Any, **options: Any) -> Any:
        if values.dtype is cutlass.Float32 and dtype is gemm.c_dtype:
            with mock.patch.object(cute.TensorSSA, "to", convert):
                values = values * alpha
            scaled.append(values)
        return convert(values, dtype, **options)

    with mock.patch.object(cute.TensorSSA, "to", scale_and_convert):
        cute.jit(type(gemm).kernel.__wrapped__)(gemm, *arguments)
    if not scaled:
        raise RuntimeError(f"Found no place for alpha in the epilogue of {type(gemm).__name__}")
