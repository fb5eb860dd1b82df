"""Activations to E4M3, each row at its own scale. A CTA takes one row, and reads it twice."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from autotune_model.runners.kernels import floats, nvfp4_bits, ptx
from autotune_model.runners.kernels.entry import compile_entry
from autotune_model.runners.kernels.ptx import Value

_THREADS = 256
_E4M3_MAX = 448.0
_LEAST_SCALE = 2.0**-126


class RowQuantizeKernel:
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    @cute.jit
    def __call__(
        self, x: Int64, values: Int64, scales: Int64, stream: CUstream, rows: Int32, k: Int32
    ) -> None:
        self._kernel(x, values, scales, k >> 4).launch(
            grid=(rows, 1, 1), block=(_THREADS, 1, 1), smem=4 * 32, stream=stream, use_pdl=True
        )

    def _block(self, x: Value, index: Value) -> list[Value]:
        words = ptx.load("global", x + 32 * index, 16) + ptx.load("global", x + 32 * index + 16, 16)
        return [element for word in words for element in floats.unpack(word, self.dtype)]

    @cute.kernel
    def _kernel(self, x: Int64, values: Int64, scales: Int64, blocks: Int32) -> None:
        cute.arch.griddepcontrol_launch_dependents()
        thread, row = cute.arch.thread_idx()[0], Int64(cute.arch.block_idx()[0])
        largest = Float32(0.0)
        cute.arch.griddepcontrol_wait()
        for block in cutlass.range(thread, blocks, _THREADS, unroll=2):
            largest = nvfp4_bits.largest_magnitude([largest, *self._block(x, row * blocks + block)])
        largest = ptx.reinterpret(nvfp4_bits.largest_in_cta(largest, _THREADS), Float32)
        scale = nvfp4_bits.largest_magnitude([largest / _E4M3_MAX, Float32(_LEAST_SCALE)])
        ptx.store("global", scales + 4 * row, [scale], thread == 0)
        factor = 1.0 / scale
        for block in cutlass.range(thread, blocks, _THREADS, unroll=2):
            scaled = [element * factor for element in self._block(x, row * blocks + block)]
            floats.store_run(values, 16 * (row * blocks + block), scaled, "float8_e4m3fn", None)


def build(arch: str, dtype: str) -> Any:
    return compile_entry(RowQuantizeKernel(dtype), arch, addresses=3, sizes=2)
