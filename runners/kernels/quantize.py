"""Floats to NVFP4, with swizzled scales whose padding is zero.

With a dynamic scale, a first kernel leaves each of its CTAs' largest magnitude, and every warp of
the second takes the largest of those. So nothing is zeroed beforehand, and there are no atomics.
"""

import math
from typing import Any, NamedTuple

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
_SCAN_THREADS = 1024
_MOST_PARTS = 128
_LARGEST_NVFP4 = 6.0 * 448.0


class _Dynamic(NamedTuple):
    parts: Value  # Zero for a static scale.
    maxima: Value
    alpha: Value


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
        maxima: Int64,
        alpha: Int64,
        stream: CUstream,
        batch: Int32,
        rows: Int32,
        k: Int32,
        parts: Int32,
    ) -> None:
        """With room for ``parts`` maxima, ``global_scale`` is the weight's and alpha is written."""
        blocks = Int64(batch * rows) * (k >> 4)
        needed = Int32(cutlass.min((blocks + _SCAN_THREADS - 1) // _SCAN_THREADS, _MOST_PARTS))
        parts = cutlass.min(parts, needed)
        if parts > 0:
            self._scan(x, maxima, blocks).launch(
                grid=(parts, 1, 1),
                block=(_SCAN_THREADS, 1, 1),
                smem=4 * _SCAN_THREADS // 32,
                stream=stream,
                use_pdl=True,
            )
        ctas = batch * cute.ceil_div(rows, 128) * _CTAS_PER_BAND * cute.ceil_div(k >> 4, 32)
        dynamic = _Dynamic(parts, maxima, alpha)
        self._kernel(x, global_scale, values, scales, rows, k, dynamic).launch(
            grid=(ctas, 1, 1), block=(32, _WARPS, 1), stream=stream, use_pdl=True
        )

    def _load_block(self, x: Value, block_index: Value, when: Value) -> list[Value]:
        size_bytes = 16 * floats.ELEMENT_BYTES[self.dtype]
        first = x + block_index * size_bytes
        offsets = range(0, size_bytes, 16)
        return [word for at in offsets for word in ptx.load("global", first + at, 16, when)]

    def _elements(self, words: list[Value]) -> list[Value]:
        return [element for word in words for element in floats.unpack(word, self.dtype)]

    @cute.kernel
    def _scan(self, x: Int64, maxima: Int64, blocks: Int64) -> None:
        cute.arch.griddepcontrol_launch_dependents()
        thread, part = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        stride = cute.arch.grid_dim()[0] * _SCAN_THREADS
        block, largest = Int64(part * _SCAN_THREADS + thread), Float32(0.0)
        cute.arch.griddepcontrol_wait()
        while block < blocks:
            words = self._load_block(x, block, None)
            words += self._load_block(x, block + stride, block + stride < blocks)
            largest = _largest_finite([largest, *self._elements(words)])
            block += 2 * stride
        of_cta = nvfp4_bits.largest_in_cta(largest, _SCAN_THREADS)
        ptx.store("global", maxima + 4 * part, [of_cta], thread == 0)

    def _dynamic_scale(self, dynamic: _Dynamic, weight_global_scale: Value) -> Value:
        """As ``nvfp4.global_scale_of`` gives it. The grid's first warp also writes alpha."""
        lane, warp, _ = cute.arch.thread_idx()
        places = [lane + first for first in range(0, _MOST_PARTS, 32)]
        maxima = [
            ptx.load("global", dynamic.maxima + 4 * at, 4, at < dynamic.parts, Float32)[0]
            for at in places
        ]
        largest = nvfp4_bits.largest_in_warp(nvfp4_bits.largest_magnitude(maxima))
        quotient = _LARGEST_NVFP4 / ptx.reinterpret(largest, Float32)
        factor = cutlass.select_(quotient < math.inf, quotient, Float32(1.0))
        is_first = (cute.arch.block_idx()[0] | warp | lane) == 0
        ptx.store("global", dynamic.alpha, [1.0 / weight_global_scale / factor], is_first)
        return Float32(factor)

    def _encode_block(self, words: list[Value], global_scale: Value) -> tuple[list[Value], Value]:
        elements = self._elements(words)
        scale = nvfp4_bits.encode_scale(nvfp4_bits.largest_magnitude(elements), global_scale)
        halves = (elements[:8], elements[8:])
        return [nvfp4_bits.encode_elements(half, global_scale, scale) for half in halves], scale

    @cute.kernel
    def _kernel(
        self,
        x: Int64,
        global_scale: Int64,
        values: Int64,
        scales: Int64,
        rows: Int32,
        k: Int32,
        dynamic: _Dynamic,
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
        if dynamic.parts > 0:
            factor = self._dynamic_scale(dynamic, factor)
        for step in cutlass.range_constexpr(_ROWS_PER_THREAD):
            scale = Int32(0)
            if inside[step]:
                words, scale = self._encode_block(loaded[step], factor)
                ptx.store("global", values + 8 * indices[step], words)
            address = first_scale + nvfp4_bits.scale_row_offset(32 * step)
            padded = block < 4 * nvfp4_bits.scale_tiles_per_row(k)
            ptx.store("global", address, [scale], padded, word_bytes=1)


def _largest_finite(values: list[Value]) -> Value:
    """An infinity times zero is NaN, and this maximum passes over NaN."""
    largest = Float32(0.0)
    code = (
        "{ .reg .f32 a; fma.rn.f32 a, {$r1}, 0f00000000, {$r1}; abs.f32 a, a; "
        "max.f32 {$w0}, {$r0}, a; }"
    )
    for value in values:
        largest = ptx.compute(code, largest, value, result=Float32)
    return largest


def build(arch: str, dtype: str) -> Any:
    return compile_entry(QuantizeKernel(dtype), arch, addresses=6, sizes=4)
