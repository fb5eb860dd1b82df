"""Gives a GEMM kernel of ``nvidia-cutlass-operators`` an alpha, applied in fp32 in its epilogue.

The library's hook runs after the sums are narrowed, which rounds twice and can overflow fp16, and
its SM90 kernel has no hook at all. But each of its epilogues narrows with one ``TensorSSA.to``.
So we trace the library's own kernel inside one of ours, and multiply as that call is traced.
"""

import sys
from typing import Any
from unittest import mock

import cutlass
import cutlass.cute as cute

DTYPES = {"bfloat16": cutlass.BFloat16, "float16": cutlass.Float16, "float32": cutlass.Float32}


def pointer(address: Any, dtype: Any, alignment_bytes: int = 16) -> Any:
    return cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=alignment_bytes)


def apply_alpha(gemm: Any, alpha_address: Any) -> None:
    """Call this while tracing the host function, before it calls ``gemm``."""

    def launcher(*arguments: Any) -> Any:
        @cute.kernel
        def scaled_gemm(address: cutlass.Int64, passed: Any) -> None:
            _trace_scaled(gemm, address, map(_as_the_library_takes_it, arguments, passed))

        return scaled_gemm(alpha_address, arguments)

    gemm.kernel = launcher


def _as_the_library_takes_it(on_host: Any, passed: Any) -> Any:
    """A tile of plain integers must stay a constant; passing it made it a run-time value."""
    is_tile = isinstance(on_host, tuple) and all(isinstance(size, int) for size in on_host)
    return on_host if is_tile else passed


def _trace_scaled(gemm: Any, alpha_address: Any, arguments: Any) -> None:
    alpha = cute.make_tensor(pointer(alpha_address, cutlass.Float32, 4), cute.make_layout(1))[0]
    convert = cute.TensorSSA.to
    places = set()

    def scale_and_convert(values: Any, dtype: Any, **options: Any) -> Any:
        caller = sys._getframe(1)
        # CuTe's own arithmetic and stores convert too, from fp32 to fp32.
        in_kernel = not caller.f_globals["__name__"].startswith("cutlass.cute.")
        if in_kernel and values.dtype is cutlass.Float32 and dtype is gemm.c_dtype:
            places.add((caller.f_code.co_filename, caller.f_lineno))
            values = values * alpha
        return convert(values, dtype, **options)

    with mock.patch.object(cute.TensorSSA, "to", scale_and_convert):
        cute.jit(type(gemm).kernel.__wrapped__)(gemm, *arguments)
    if len(places) != 1:
        raise RuntimeError(f"{type(gemm).__name__} must narrow in one place, not in {places}")
