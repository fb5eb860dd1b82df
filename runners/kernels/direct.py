"""The frame of the small-M kernels, which load straight into registers and have no pipeline.

A CTA takes a few weight rows and tokens. Its warps share out K, and add their sums in a fixed
order. A thread works on a "pair" at a time: two scale blocks, which are 16 bytes of a row.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from autotune_model.runners.kernels import floats, nvfp4_bits, ptx
from autotune_model.runners.kernels.column_operand import Matrix, batch_entry
from autotune_model.runners.kernels.ptx import Value

_MAX_WARPS = 16


class Pair(NamedTuple):
    words: list[Value]  # Four of NVFP4, or sixteen of a 16-bit activation.
    two_scales: Value = None  # In the low bytes. Zero past the end of the row.


class DirectKernel(ABC):
    pairs_per_warp: int  # In one step along K.

    def __init__(
        self,
        tokens: int,
        rows: int,
        ragged: bool,
        output_dtype: str,
        is_act_packed: bool,
        steps: int,
    ) -> None:
        """``ragged``: K is no multiple of 32, so rows are aligned to only 8 bytes."""
        self.tokens = tokens
        self.rows = rows
        self.ragged = ragged
        self.output_dtype = output_dtype
        self.is_act_packed = is_act_packed  # Or else it is in the output's dtype.
        self.steps = steps  # Whose weights are loaded at once. One if the activation is packed.
        # Lanes that are not spread along K are spread over rows and tokens.
        self.lane_groups = 32 // self.pairs_per_warp
        self.rows_per_thread = rows // self.lane_groups
        self.tokens_per_thread = tokens // self.lane_groups

    @property
    @abstractmethod
    def sum_factor(self) -> float:
        """Undoes what decoding did to the operands' size."""

    @abstractmethod
    def accumulate(self, tokens: list[Pair], rows: list[Pair], sums: Value) -> None:
        """Add one step to the thread's sums, of which a warp has ``pairs_per_warp`` full sets."""

    @abstractmethod
    def warp_sums(self, sums: list[Value], lane: Value) -> list[tuple[Value, Value]]:
        """This lane's share of the warp's sums, each with its ``token * rows + row``."""

    @cute.jit
    def __call__(
        self,
        act_values: Int64,
        weight_values: Int64,
        act_scales: Int64,
        weight_scales: Int64,
        alpha: Int64,
        bias: Int64,
        out: Int64,
        scratch: Int64,
        stream: CUstream,
        batch: Int32,
        m: Int32,
        n: Int32,
        k: Int32,
        token_stride: Int32,
        feature_stride: Int32,
        alpha_stride: Int32,
        warps: Int32,
    ) -> None:
        act = Matrix(act_values, act_scales, m, k)
        weight = Matrix(weight_values, weight_scales, n, k)
        ctas = cute.ceil_div(n, 128) * (128 // self.rows)
        strides = (token_stride, feature_stride, alpha_stride)
        self._kernel(act, weight, alpha, bias, out, strides).launch(
            grid=(ctas, cute.ceil_div(m, self.tokens), batch),
            block=(32 * warps, 1, 1),
            max_number_threads=(32 * _MAX_WARPS, 1, 1),
            smem=4 * warps * self.tokens * self.rows,
            stream=stream,
            use_pdl=True,
        )

    def _row(self, index: Value) -> Value:
        """The CTA's rows come in fours, 32 apart, because one load then fetches their scales."""
        group = cute.arch.block_idx()[0] * (self.rows // 4) + (index >> 2)
        return (group >> 5) * 128 + (group & 31) + 32 * (index & 3)

    def _addresses(
        self, packed: Matrix, rows: list[Value], run: int
    ) -> tuple[list[Value], list[Value]]:
        """Of each row's values, and of the scales of each ``run`` of rows."""
        # Rows past the end repeat the last, and are never stored. Scales are padded that far.
        last_row, row_bytes = packed.rows - 1, packed.k >> 1
        values = [packed.values + Int64(cutlass.min(row, last_row)) * row_bytes for row in rows]
        scales = [nvfp4_bits.scale_address(packed.scales, row, 0, packed.k) for row in rows[::run]]
        return values, scales

    def _offsets(self, pair: Value, k: Value) -> tuple[Value, Value]:
        """From the start of a row's values, and of its scales."""
        pair = cutlass.min(pair, (k - 1) >> 5)
        return 16 * pair, (pair >> 1) * nvfp4_bits.SCALE_TILE_BYTES

    def _prefetch(self, addresses: Value, pair: Value, k: Value) -> None:
        for starts, offset in zip(addresses, self._offsets(pair, k), strict=True):
            for start in starts:
                ptx.prefetch_l2(start + offset, 32 * pair < k)

    def _load(self, addresses: Value, pair: Value, k: Value) -> list[Pair]:
        values, scales = addresses
        value_offset, scale_offset = self._offsets(pair, k)
        blocks_left = (k >> 4) - 2 * pair
        # A 16-bit activation needs all the room that there is in L1.
        space = "global" if self.is_act_packed else "global.L1::no_allocate"
        if self.ragged:
            words = [
                ptx.load(space, start + value_offset, 8)
                + ptx.load(space, start + value_offset + 8, 8, blocks_left > 1)
                for start in values
            ]
        else:
            words = [ptx.load(space, start + value_offset, 16) for start in values]
        run_bytes = 4 * len(values) // len(scales)
        fours = [word for at in scales for word in ptx.load("global", at + scale_offset, run_bytes)]
        # Padding may hold NaN, which a zero value would not cancel.
        mask = ptx.low_bytes_mask(blocks_left)
        return [
            Pair(row_words, (four >> (16 * (pair & 1))) & mask)
            for row_words, four in zip(words, fours, strict=True)
        ]

    def _token_addresses(self, act: Matrix, entry: Value, tokens: list[Value]) -> Value:
        if self.is_act_packed:
            return self._addresses(batch_entry(act, entry), tokens, 1)
        return [act.values + 2 * Int64(cutlass.min(at, act.rows - 1)) * act.k for at in tokens]

    def _load_tokens(self, addresses: Value, pair: Value, k: Value) -> list[Pair]:
        if self.is_act_packed:
            return self._load(addresses, pair, k)
        # Past the row's end it reads its own last block again, which the weights' zeros cancel.
        first = 64 * cutlass.min(pair, (k - 1) >> 5)
        second = cutlass.min(first + 32, 2 * k - 32) if self.ragged else first + 32
        offsets = (first, first + 16, second, second + 16)
        return [
            Pair([word for at in offsets for word in ptx.load("global", start + at, 16)])
            for start in addresses
        ]

    def _add_steps(self, tokens: Value, rows: Value, pair: Value, k: Value, sums: Value) -> None:
        """``tokens`` and ``rows`` are addresses."""
        if self.is_act_packed:
            self.accumulate(self._load_tokens(tokens, pair, k), self._load(rows, pair, k), sums)
            return
        # The weights come from further away, so their loads go first.
        pairs = [pair + step * self.pairs_per_warp for step in range(self.steps)]
        for at, row_pairs in [(at, self._load(rows, at, k)) for at in pairs]:
            self.accumulate(self._load_tokens(tokens, at, k), row_pairs, sums)

    @cute.kernel
    def _kernel(
        self, act: Matrix, weight: Matrix, alpha: Int64, bias: Int64, out: Int64, strides: Value
    ) -> None:
        cute.arch.griddepcontrol_launch_dependents()
        thread, threads = cute.arch.thread_idx()[0], cute.arch.block_dim()[0]
        lane, warp, warps = thread & 31, thread >> 5, threads >> 5
        lane_group, lane_pair = lane // self.pairs_per_warp, lane % self.pairs_per_warp
        _, token_tile, entry = cute.arch.block_idx()
        first_token, k = token_tile * self.tokens, act.k
        count = self.rows_per_thread
        rows = [self._row(lane_group * count + index) for index in range(count)]
        tokens = [first_token + lane_group + at for at in range(0, self.tokens, self.lane_groups)]
        weight_addresses = self._addresses(batch_entry(weight, entry), rows, min(count, 4))
        act_addresses = self._token_addresses(act, entry, tokens)
        sums = cute.make_rmem_tensor(self.tokens * self.rows * self.pairs_per_warp // 32, Float32)
        sums.fill(0.0)

        pairs = self.pairs_per_warp * self.steps
        if cutlass.const_expr(self.is_act_packed):
            # Safe while the previous kernel still runs, as L2 is coherent. Ahead of 16-bit
            # activations that kernel is mostly torch's, which none overlaps: there it costs 3%.
            self._prefetch(weight_addresses, warp * pairs + lane_pair, k)
        else:
            own_row = cutlass.min(self._row(thread % self.rows), weight.rows - 1)  # Of its outputs.
            alpha += 4 * Int64(own_row * strides[2])
        cute.arch.griddepcontrol_wait()
        factor = ptx.load("global", alpha, 4, dtype=Float32)[0] * self.sum_factor
        for pair in cutlass.range(warp * pairs, cute.ceil_div(k, 32), warps * pairs, unroll=1):
            self._add_steps(act_addresses, weight_addresses, pair + lane_pair, k, sums)

        outputs = self.tokens * self.rows
        partials = Int32(cute.arch.get_dyn_smem(Float32).toint())
        self._share_sums(sums, lane, partials + 4 * warp * outputs)
        for index in cutlass.range(thread, outputs, threads, unroll=1):
            parts = [
                ptx.load("shared", partials + 4 * (index + outputs * at), 4, at < warps, Float32)[0]
                for at in range(_MAX_WARPS)
            ]
            result = sum(parts[1:], start=parts[0]) * factor
            token, row = first_token + index // self.rows, self._row(index % self.rows)
            inside = (token < act.rows) & (row < weight.rows)
            result += floats.load_element(bias, Int64(row), self.output_dtype, inside & (bias != 0))
            origin = Int64(entry) * act.rows * weight.rows
            place = origin + Int64(token) * strides[0] + Int64(row) * strides[1]
            floats.store_element(out, place, result, self.output_dtype, inside)

    def _share_sums(self, sums: Value, lane: Value, address: Value) -> None:
        for index, total in self.warp_sums([sums[at] for at in range(cute.size(sums))], lane):
            ptx.store("shared", address + 4 * index, [total], index < self.tokens * self.rows)
        cute.arch.sync_threads()
