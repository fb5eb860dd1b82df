"""The two ends of an expert layer: a stable sort of the slots by expert, and the weighted sum.

A slot is one choice of one token.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from autotune_model.runners.kernels import floats, ptx
from autotune_model.runners.kernels.entry import compile_entry
from autotune_model.runners.kernels.ptx import Value

_SORT_WARPS = 32  # As many as a warp has lanes, so that one reduction covers them all.
_SORT_LOADS = 4  # In flight in each thread.
_SORT_STEP = 32 * _SORT_LOADS
_SUM_THREADS = 128
_SUM_LOADS = 8


class SortKernel:
    """CTA e finds the slots of expert e. One more takes the slots that name no expert.

    Each warp owns a stretch of the slots. It counts them, and then places them.
    """

    @cute.jit
    def __call__(
        self,
        chosen: Int64,
        offsets: Int64,
        tokens: Int64,
        rows: Int64,
        stream: CUstream,
        slots: Int32,
        top_k: Int32,
        experts: Int32,
        index_bytes: Int32,
    ) -> None:
        self._kernel(chosen, offsets, tokens, rows, slots, top_k, experts, index_bytes).launch(
            grid=(experts + 1, 1, 1),
            block=(32, _SORT_WARPS, 1),
            smem=8 * _SORT_WARPS,
            stream=stream,
            use_pdl=True,
        )

    def _experts_at(
        self, chosen: Value, first: Value, end: Value, experts: Value, index_bytes: Value
    ) -> list[Value]:
        """``experts`` for an index out of range, and one more for a slot past the end."""
        slots = [first + 32 * step for step in range(_SORT_LOADS)]
        loaded = [
            ptx.load("global", chosen + Int64(slot) * index_bytes, 4, slot < end)[0]
            for slot in slots
        ]
        bounded = [ptx.compute("min.u32 {$w0}, {$r0}, {$r1};", each, experts) for each in loaded]
        return [
            Int32(cutlass.select_(slot < end, expert, experts + 1))
            for slot, expert in zip(slots, bounded, strict=True)
        ]

    @cute.kernel
    def _kernel(
        self,
        chosen: Int64,
        offsets: Int64,
        tokens: Int64,
        rows: Int64,
        slots: Int32,
        top_k: Int32,
        experts: Int32,
        index_bytes: Int32,
    ) -> None:
        cute.arch.griddepcontrol_launch_dependents()
        lane, warp, _ = cute.arch.thread_idx()
        mine = cute.arch.block_idx()[0]
        stretch = cute.ceil_div(slots, _SORT_WARPS * _SORT_STEP) * _SORT_STEP
        begin = warp * stretch
        end = Int32(cutlass.min(begin + stretch, slots))
        counts = Int32(cute.arch.get_dyn_smem(Int32, alignment=8).toint())
        cute.arch.griddepcontrol_wait()

        first, lower, equal = Int32(begin), Int32(0), Int32(0)
        while first < end:
            found = self._experts_at(chosen, first + lane, end, experts, index_bytes)
            for step in cutlass.range_constexpr(_SORT_LOADS):
                lower += Int32(found[step] < mine)
                equal += Int32(found[step] == mine)
            first += _SORT_STEP
        ptx.store("shared", counts + 8 * warp, [_warp_sum(lower), _warp_sum(equal)], lane == 0)
        cute.arch.sync_threads()

        lower, equal = ptx.load("shared", counts + 8 * lane, 8)
        is_writer = (mine < experts) & (warp == 0) & (lane == 0)
        ptx.store("global", offsets + 4 * mine, [_warp_sum(lower + equal)], is_writer)
        placed = _warp_sum(lower + equal * Int32(lane < warp))
        earlier_lanes = ptx.compute("bmsk.clamp.b32 {$w0}, 0, {$r0};", lane)
        first = Int32(begin)
        while first < end:
            found = self._experts_at(chosen, first + lane, end, experts, index_bytes)
            for step in cutlass.range_constexpr(_SORT_LOADS):
                slot, is_mine = first + lane + 32 * step, found[step] == mine
                lanes = Int32(cute.arch.vote_ballot_sync(is_mine))
                row = placed + _count_bits(lanes & earlier_lanes)
                ptx.store("global", tokens + 4 * Int64(row), [slot // top_k], is_mine)
                row_or_none = Int32(cutlass.select_(mine < experts, row, Int32(-1)))
                ptx.store("global", rows + 4 * Int64(slot), [row_or_none], is_mine)
                placed += _count_bits(lanes)
            first += _SORT_STEP


class CombineKernel:
    """A thread sums eight features of one token, in the order of its slots."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    @cute.jit
    def __call__(
        self,
        values: Int64,
        rows: Int64,
        weights: Int64,
        out: Int64,
        stream: CUstream,
        tokens: Int32,
        top_k: Int32,
        row_count: Int32,
        features: Int32,
        weight_bytes: Int32,
    ) -> None:
        self._kernel(values, rows, weights, out, top_k, row_count, features, weight_bytes).launch(
            grid=(tokens, cute.ceil_div(features, 8 * _SUM_THREADS), 1),
            block=(_SUM_THREADS, 1, 1),
            stream=stream,
            use_pdl=True,
        )

    def _weight(self, weights: Value, slot: Value, weight_bytes: Value, when: Value) -> Value:
        """Routers give them in fp32 or in the activations' type."""
        wide = floats.load_element(weights, slot, "float32", when & (weight_bytes == 4))
        return wide + floats.load_element(weights, slot, self.dtype, when & (weight_bytes == 2))

    def _add_slots(
        self, sums: list[Value], loaded: list[list[Value]], factors: list[Value]
    ) -> list[Value]:
        for words, factor in zip(loaded, factors, strict=True):
            elements = [each for word in words for each in floats.unpack(word, self.dtype)]
            sums = [
                ptx.fma(each, factor, so_far) for each, so_far in zip(elements, sums, strict=True)
            ]
        return sums

    @cute.kernel
    def _kernel(
        self,
        values: Int64,
        rows: Int64,
        weights: Int64,
        out: Int64,
        top_k: Int32,
        row_count: Int32,
        features: Int32,
        weight_bytes: Int32,
    ) -> None:
        cute.arch.griddepcontrol_launch_dependents()
        token, part, _ = cute.arch.block_idx()
        feature = 8 * (part * _SUM_THREADS + cute.arch.thread_idx()[0])
        inside = feature < features
        steps = range(_SUM_LOADS)
        sums, first = [Float32(0.0) for _ in range(8)], Int32(0)
        cute.arch.griddepcontrol_wait()

        while first < top_k:
            slots = [Int64(token) * top_k + first + step for step in steps]
            exist = [inside & (first + step < top_k) for step in steps]
            found = [ptx.load("global", rows + 4 * slots[i], 4, exist[i])[0] for i in steps]
            factors = [self._weight(weights, slots[i], weight_bytes, exist[i]) for i in steps]
            used = [exist[i] & (found[i] >= 0) & (found[i] < row_count) for i in steps]
            starts = [values + 2 * (Int64(found[i]) * features + feature) for i in steps]
            loaded = [ptx.load("global", starts[i], 16, used[i]) for i in steps]
            kept = [cutlass.select_(used[i], factors[i], Float32(0.0)) for i in steps]
            sums = self._add_slots(sums, loaded, kept)
            first += _SUM_LOADS
        floats.store_run(out, Int64(token) * features + feature, sums, self.dtype, inside)


def _warp_sum(count: Value) -> Value:
    code = "redux.sync.add.s32 {$w0}, {$r0}, 0xffffffff;"
    return cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[Int32(count)])


def _count_bits(bits: Value) -> Value:
    return ptx.compute("popc.b32 {$w0}, {$r0};", bits)


def build(arch: str, dtype: str | None = None) -> Any:
    """The sort, or with a ``dtype`` the sum."""
    if dtype is None:
        return compile_entry(SortKernel(), arch, addresses=4, sizes=4)
    return compile_entry(CombineKernel(dtype), arch, addresses=4, sizes=5)
