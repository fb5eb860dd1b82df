"""NVFP4 to 16-bit floats or E4M3, for the backends that multiply a decoded copy."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64

from autotune_model.runners.kernels import floats, nvfp4_bits, ptx
from autotune_model.runners.kernels.entry import compile_entry

_THREADS = 256
_ROWS_PER_THREAD = 8


class DecodeKernel:
    def __init__(self, dtype: str, shortfall: float) -> None:
        self.dtype = dtype
        self.shortfall = shortfall  # Values come out this many times too small.

    @cute.jit
    def __call__(
        self, values: Int64, scales: Int64, out: Int64, stream: CUstream, rows: Int32, k: Int32
    ) -> None:
        tasks = cute.ceil_div(rows, _ROWS_PER_THREAD) * (k >> 3)
        self._kernel(values, scales, out, rows, k).launch(
            grid=(cute.ceil_div(tasks, _THREADS), 1, 1),
            block=(_THREADS, 1, 1),
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def _kernel(self, values: Int64, scales: Int64, out: Int64, rows: Int32, k: Int32) -> None:
        cute.arch.griddepcontrol_launch_dependents()
        task, words_per_row = (
            cute.arch.block_idx()[0] * _THREADS + cute.arch.thread_idx()[0],
            k >> 3,
        )
        first_row, word = task // words_per_row * _ROWS_PER_THREAD, task % words_per_row
        first_scale = nvfp4_bits.scale_address(scales, first_row, word >> 1, k)
        steps = range(_ROWS_PER_THREAD)
        indices = [Int64(first_row + step) * words_per_row + word for step in steps]
        inside = [first_row + step < rows for step in steps]
        cute.arch.griddepcontrol_wait()

        words = [ptx.load("global", values + 4 * indices[i], 4, inside[i])[0] for i in steps]
        block_scales = [
            ptx.load("global", first_scale + nvfp4_bits.scale_row_offset(i), 1, inside[i])[0]
            for i in steps
        ]
        for step in cutlass.range_constexpr(_ROWS_PER_THREAD):
            decoded = nvfp4_bits.decode_word_to_floats(words[step], block_scales[step])
            if cutlass.const_expr(self.shortfall != 1):
                decoded = [value / self.shortfall for value in decoded]
            floats.store_run(out, 8 * indices[step], decoded, self.dtype, inside[step])


def build(arch: str, dtype: str, shortfall: float) -> Any:
    return compile_entry(DecodeKernel(dtype, shortfall), arch, addresses=3, sizes=2)
