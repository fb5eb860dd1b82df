"""The small-M kernel: integer dot products on the CUDA cores, on any architecture.

Twice an E2M1 value is a small integer, so four ``dp4a`` cover a scale block exactly. A CTA takes a
few weight rows, and its threads share out K, 32 elements each at a time.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, const_expr

from autotune_model.runners.kernels import floats, nvfp4_bits, ptx
from autotune_model.runners.kernels.column_operand import Packed, batch_entry
from autotune_model.runners.kernels.entry import compile_entry
from autotune_model.runners.kernels.ptx import Value

# An integer added to these bits reads as the float 1.5 * 2**23 plus that integer, which is quicker
# than a conversion.
_MAGIC_BITS, _MAGIC = 0x4B400000, 1.5 * 2**23
# Weights are decoded with this added, which saves an instruction; the sum starts lower to match.
_WEIGHT_BIAS = nvfp4_bits.LARGEST_DOUBLED
_MAX_WARPS = 8


class CudaCoreKernel:
    def __init__(
        self, tokens: int, rows: int, ragged: bool, output_dtype: str, has_bias: bool
    ) -> None:
        """``ragged``: K is no multiple of 32, so rows are aligned to only 8 bytes."""
        self.tokens = tokens
        self.rows = rows
        self.ragged = ragged
        self.output_dtype = output_dtype
        self.has_bias = has_bias

    @cute.jit
    def __call__(
        self,
        act_values: Int64,
        act_scales: Int64,
        weight_values: Int64,
        weight_scales: Int64,
        alpha: Int64,
        bias: Int64,
        out: Int64,
        stream: CUstream,
        batch: Int32,
        m: Int32,
        n: Int32,
        k: Int32,
        token_stride: Int32,
        feature_stride: Int32,
        warps: Int32,
    ) -> None:
        act = Packed(act_values, act_scales, m, k)
        weight = Packed(weight_values, weight_scales, n, k)
        ctas = cute.ceil_div(n, 128) * (128 // self.rows)
        self._kernel(act, weight, alpha, bias, out, (token_stride, feature_stride)).launch(
            grid=(ctas, cute.ceil_div(m, self.tokens), batch),
            block=(32 * warps, 1, 1),
            max_number_threads=(32 * _MAX_WARPS, 1, 1),
            smem=4 * _MAX_WARPS * self.tokens * self.rows,
            stream=stream,
            use_pdl=True,
        )

    def _row(self, index: Value) -> Value:
        """The CTA's rows come in fours, 32 apart, because one load then fetches their scales."""
        group = cute.arch.block_idx()[0] * (self.rows // 4) + (index >> 2)
        return (group >> 5) * 128 + (group & 31) + 32 * (index & 3)

    def _values_address(self, packed: Packed, row: Value, pair: Value) -> Value:
        # Rows past the end repeat the last, and are never stored.
        return (
            packed.values + Int64(cutlass.min(row, packed.rows - 1)) * (packed.k >> 1) + 16 * pair
        )

    def _load_values(self, packed: Packed, row: Value, pair: Value) -> list[Value]:
        """The four words of a pair of blocks."""
        address = self._values_address(packed, row, pair)
        if not self.ragged:
            return ptx.load("global", address, 16)
        whole = 2 * pair + 1 < packed.k >> 4
        return ptx.load("global", address, 8) + ptx.load("global", address + 8, 8, whole)

    def _scale_floats(self, four_scales: Value, k: Value, pair: Value) -> list[Value]:
        two_scales = four_scales >> (16 * (pair & 1))
        if self.ragged:  # Padding may hold NaN, which a zero value would not cancel.
            two_scales &= ptx.low_bytes_mask((k >> 4) - 2 * pair)
        return nvfp4_bits.scales_to_floats(two_scales)

    def _weight_scale_addresses(self, weight: Packed, pair: Value) -> list[Value]:
        return [
            nvfp4_bits.scale_address(weight.scales, self._row(index), 4 * (pair >> 1), weight.k)
            for index in range(0, self.rows, 4)
        ]

    def _prefetch(self, weight: Packed, pair: Value) -> None:
        inside = 32 * pair < weight.k
        for index in range(self.rows):
            ptx.prefetch_l2(self._values_address(weight, self._row(index), pair), inside)
        for address in self._weight_scale_addresses(weight, pair):
            ptx.prefetch_l2(address, inside)

    def _load_token(self, act: Packed, token: Value, pair: Value) -> tuple[list[Value], Value]:
        token = cutlass.min(token, act.rows - 1)
        scales = nvfp4_bits.scale_address(act.scales, token, 4 * (pair >> 1), act.k)
        return self._load_values(act, token, pair), ptx.load("global", scales, 4)[0]

    def _decode_token(
        self, words: list[Value], scales: list[Value]
    ) -> list[tuple[list[Value], Value, Value]]:
        """For each of two blocks: signed bytes, the start of a dot product, and the scale."""
        blocks = []
        for block, scale in enumerate(scales):
            quads = [
                quad ^ Int32(0x80808080 - (1 << 32))
                for word in words[2 * block : 2 * block + 2]
                for quad in nvfp4_bits.decode_word_to_bytes(word, bias=0x80)
            ]
            start = Int32(_MAGIC_BITS)
            for quad in quads:
                start = ptx.dot_bytes(quad, (256 - _WEIGHT_BIAS) * 0x01010101 - (1 << 32), start)
            blocks.append((quads, start, scale))
        return blocks

    def _accumulate(self, act: Packed, weight: Packed, pair: Value, sums: Value) -> None:
        first_token = cute.arch.block_idx()[1] * self.tokens
        loaded = [self._load_token(act, first_token + index, pair) for index in range(self.tokens)]
        rows = [self._load_values(weight, self._row(index), pair) for index in range(self.rows)]
        addresses = self._weight_scale_addresses(weight, pair)
        row_scales = [word for address in addresses for word in ptx.load("global", address, 16)]
        tokens = [
            self._decode_token(words, self._scale_floats(scales, act.k, pair))
            for words, scales in loaded
        ]
        for row, (words, four_scales) in enumerate(zip(rows, row_scales, strict=True)):
            for block, weight_scale in enumerate(self._scale_floats(four_scales, act.k, pair)):
                weight_quads = [
                    quad
                    for word in words[2 * block : 2 * block + 2]
                    for quad in nvfp4_bits.decode_word_to_bytes(word, _WEIGHT_BIAS)
                ]
                for token, blocks in enumerate(tokens):
                    act_quads, dot, act_scale = blocks[block]
                    for quads in zip(weight_quads, act_quads, strict=True):
                        dot = ptx.dot_bytes(*quads, dot)
                    scaled = ptx.fma(ptx.reinterpret(dot, Float32), act_scale, act_scale * -_MAGIC)
                    index = token * self.rows + row
                    sums[index] = ptx.fma(scaled, weight_scale, sums[index])

    @cute.kernel
    def _kernel(
        self, act: Packed, weight: Packed, alpha: Int64, bias: Int64, out: Int64, strides: Value
    ) -> None:
        cute.arch.griddepcontrol_launch_dependents()
        thread, threads = cute.arch.thread_idx()[0], cute.arch.block_dim()[0]
        entry = cute.arch.block_idx()[2]
        act, weight = batch_entry(act, entry), batch_entry(weight, entry)
        outputs = self.tokens * self.rows
        sums = cute.make_rmem_tensor(outputs, Float32)
        sums.fill(0.0)
        # Safe while the previous kernel still runs, as L2 is coherent.
        self._prefetch(weight, thread)
        cute.arch.griddepcontrol_wait()
        # Both operands were doubled.
        factor = ptx.load("global", alpha, 4, dtype=Float32)[0] * 0.25
        for pair in cutlass.range(thread, cute.ceil_div(act.k, 32), threads, unroll=1):
            self._accumulate(act, weight, pair, sums)

        partials = Int32(cute.arch.get_dyn_smem(Float32).toint())
        lane = thread & 31
        warp_sum = _sum_over_warp([sums[index] for index in range(outputs)], lane)
        slot = partials + 4 * ((thread >> 5) * outputs + lane)
        ptx.store("shared", slot, [warp_sum], lane < outputs)
        cute.arch.sync_threads()
        if thread < outputs:
            parts = [
                ptx.load("shared", slot + 4 * outputs * warp, 4, 32 * warp < threads, Float32)[0]
                for warp in range(_MAX_WARPS)
            ]
            result = sum(parts[1:], start=parts[0]) * factor
            token = cute.arch.block_idx()[1] * self.tokens + thread // self.rows
            row = self._row(thread % self.rows)
            inside = (token < act.rows) & (row < weight.rows)
            if const_expr(self.has_bias):
                result += floats.load_element(bias, Int64(row), self.output_dtype, inside)
            origin = Int64(entry) * act.rows * weight.rows
            place = origin + Int64(token) * strides[0] + Int64(row) * strides[1]
            floats.store_element(out, place, result, self.output_dtype, inside)


def _sum_over_warp(values: list[Value], lane: Value) -> Value:
    """Lane ``i`` gets the warp's sum of ``values[i % len(values)]``, in a fixed order."""
    for distance in (1, 2, 4, 8, 16):
        if len(values) == 1:
            kept, sent = values, values
        else:  # Each lane keeps half of its values, and hands the other half to its partner.
            odd, pairs = (lane & distance) != 0, list(zip(values[::2], values[1::2], strict=True))
            kept = [cutlass.select_(odd, second, first) for first, second in pairs]
            sent = [cutlass.select_(odd, first, second) for first, second in pairs]
        values = [
            mine + cute.arch.shuffle_sync_bfly(theirs, distance)
            for mine, theirs in zip(kept, sent, strict=True)
        ]
    return values[0]


def build(arch: str, *parameters: Any) -> Any:
    return compile_entry(CudaCoreKernel(*parameters), arch, addresses=7, sizes=7)
