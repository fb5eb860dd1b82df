"""Floats to NVFP4, with swizzled scales whose padding is zero."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from autotune_model.runners.kernels import floats, nvfp4_bits, ptx
from autotune_model.runners.kernels.entry import compile_entry
from autotune_model.runners.kernels.ptx import Value

# A warp takes 32 blocks of one row at a time. A CTA takes rows r to r + 3, and those 32, 64 and 96
# further on, whose scales fill whole sectors.
_WARPS = 4
_ROWS_PER_THREAD = 4
_CTAS_PER_BAND = 32 // _WARPS


class QuantizeKernel:
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    @cute.jit
    def __call__(
        self,
        x: Int64,
        global_scale: Int64,
        values: Int64,
        scales: Int64,
        stream: CUstream,
        batch: Int32,
        rows: Int32,
        k: Int32,
    ) -> None:
        ctas = batch * cute.ceil_div(rows, 128) * _CTAS_PER_BAND * cute.ceil_div(k >> 4, 32)
        self._kernel(x, global_scale, values, scales, rows, k).launch(
            grid=(ctas, 1, 1), block=(32, _WARPS, 1), stream=stream, use_pdl=True
        )

    def _load_block(self, x: Value, block_index: Value, when: Value) -> list[Value]:
        size_bytes = 16 * floats.ELEMENT_BYTES[self.dtype]
        first = x + block_index * size_bytes
        offsets = range(0, size_bytes, 16)
        return [word for at in offsets for word in ptx.load("global", first + at, 16, when)]

    def _encode_block(self, words: list[Value], global_scale: Value) -> tuple[list[Value], Value]:
        elements = [element for word in words for element in floats.unpack(word, self.dtype)]
        scale = nvfp4_bits.encode_scale(nvfp4_bits.largest_magnitude(elements), global_scale)
        halves = (elements[:8], elements[8:])
        return [nvfp4_bits.encode_elements(half, global_scale, scale) for half in halves], scale

    @cute.kernel
    def _kernel(
        self, x: Int64, global_scale: Int64, values: Int64, scales: Int64, rows: Int32, k: Int32
    ) -> None:
        cute.arch.griddepcontrol_launch_dependents()
        lane, warp, _ = cute.arch.thread_idx()
        blocks = k >> 4
        ctas_per_row = cute.ceil_div(blocks, 32)
        row_group = cute.arch.block_idx()[0] // ctas_per_row
        block = cute.arch.block_idx()[0] % ctas_per_row * 32 + lane
        # Scales are padded to whole bands in each batch entry, and values are not.
        scale_row = row_group // _CTAS_PER_BAND * 128 + row_group % _CTAS_PER_BAND * _WARPS + warp
        first_scale = nvfp4_bits.scale_address(scales, scale_row, block, k)
        padded_rows = cute.ceil_div(rows, 128) * 128
        entry = scale_row // padded_rows
        first_row = scale_row - entry * padded_rows
        steps = range(_ROWS_PER_THREAD)
        indices = [Int64(entry * rows + first_row + 32 * step) * blocks + block for step in steps]
        inside = [(first_row + 32 * step < rows) & (block < blocks) for step in steps]
        cute.arch.griddepcontrol_wait()

        factor = ptx.load("global", global_scale, 4, dtype=Float32)[0]
        loaded = [self._load_block(x, indices[step], inside[step]) for step in steps]
        for step in cutlass.range_constexpr(_ROWS_PER_THREAD):
            scale = Int32(0)
            if inside[step]:
                words, scale = self._encode_block(loaded[step], factor)
                ptx.store("global", values + 8 * indices[step], words)
            address = first_scale + nvfp4_bits.scale_row_offset(32 * step)
            padded = block < 4 * nvfp4_bits.scale_tiles_per_row(k)
            ptx.store("global", address, [scale], padded, word_bytes=1)


def build(arch: str, dtype: str) -> Any:
    return compile_entry(QuantizeKernel(dtype), arch, addresses=4, sizes=3)
