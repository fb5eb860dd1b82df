"""The calling convention of our kernels: addresses, then the stream, then sizes, all integers.

Integers cross tvm-ffi faster than tensors do, and the runners have already checked the operands.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Int32, Int64


def compile_entry(entry: Any, arch: str, addresses: int, sizes: int) -> Any:
    arguments = [Int64(0)] * addresses + [cute.runtime.make_fake_stream()] + [Int32(0)] * sizes
    return cute.compile(
        entry, *arguments, options=f"--enable-tvm-ffi --gpu-arch {arch} --divmod-semantics=legacy"
    )
