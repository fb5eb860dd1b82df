"""From the groups' end rows to tiles, through a table that each CTA builds in shared memory.

A group is a run of full-width tiles and, if the kernel has several widths, perhaps one narrow tile.
Tiles are numbered widest first. CTAs take them in turn, and so all finish at about the same time.
"""

import operator
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from autotune_model.runners.kernels import ptx, tile_order
from autotune_model.runners.kernels.grouped_layout import MAX_EXPERTS, MAX_WIDTHS
from autotune_model.runners.kernels.ptx import Value

# The table starts with the number of tiles down to each width. Each group then has its end, and
# a word for each of its two runs: the run's first tile and the expert, or -1 if there is no run.
_ENDS = 4 * MAX_WIDTHS
_FULL_RUNS = _ENDS + 4 * MAX_EXPERTS
_NARROW_RUNS = _FULL_RUNS + 4 * MAX_EXPERTS
_EXPERT_BITS = (MAX_EXPERTS - 1).bit_length()
_PER_LANE = 4
_PER_WARP = 32 * _PER_LANE


class Groups(NamedTuple):
    offsets: Value  # Zero for a single group that takes every column.
    experts: Value
    columns: Value


class Run(NamedTuple):
    expert: Value
    start: Value
    end: Value  # Of the group.
    first_tile: Value
    tiles: Value


class GroupTable:
    """Holds compile-time facts only. Its tiles are those along the columns."""

    def __init__(self, tile_columns: int, widths: int) -> None:
        self.tile_columns = tile_columns
        self.widths = widths
        self.step = tile_columns // widths

    @cute.jit
    def build(self, table: Value, groups: Groups) -> None:
        """Called by the whole CTA."""
        if cute.arch.make_warp_uniform(cute.arch.warp_idx()) == 0:
            lane_expert = _PER_LANE * cute.arch.lane_idx()
            end, tiles = Int32(0), Int32(0)
            for first in cutlass.range(0, groups.experts, _PER_WARP, unroll=1):
                end = self._store_ends(table, groups, first + lane_expert, end)
            cute.arch.sync_warp()
            for missing_steps in cutlass.range(self.widths, unroll=1):
                for first in cutlass.range(0, groups.experts, _PER_WARP, unroll=1):
                    tiles = self._number_tiles(table, first + lane_expert, missing_steps, tiles)
                ptx.store("shared", table + 4 * missing_steps, [tiles])
        cute.arch.sync_threads()

    @cute.jit
    def refresh(self, table: Value, groups: Groups) -> None:
        """Called by the whole CTA: build it again, unless it already holds these offsets."""
        differences = Int32(0)
        thread, threads = cute.arch.thread_idx()[0], cute.arch.block_dim()[0]
        for first in cutlass.range(0, groups.experts, threads, unroll=1):
            expert = cutlass.min(first + thread, groups.experts - 1)
            differences |= _offset(groups, expert) ^ end_of(table, expert)
        if _is_nonzero_in_cta(differences):
            self.build(table, groups)

    def count_wide_tiles(self, table: Value, width: int) -> Value:
        address = table + 4 * ((self.tile_columns - width) // self.step)
        return cute.arch.make_warp_uniform(ptx.load("shared", address, 4)[0])

    @cute.jit
    def run_of(self, table: Value, groups: Groups, tile: Value) -> Run:
        """Called by a whole warp, with a tile that exists."""
        is_narrow = cutlass.Boolean(False)
        if cutlass.const_expr(self.widths > 1):
            is_narrow = tile >= self.count_wide_tiles(table, self.tile_columns)
        runs = table + cutlass.select_(is_narrow, Int32(_NARROW_RUNS), Int32(_FULL_RUNS))
        latest = Int32(-1)
        for first in cutlass.range(0, groups.experts, _PER_WARP, unroll=1):
            words = ptx.load("shared", runs + 4 * (first + _PER_LANE * cute.arch.lane_idx()), 16)
            for index in cutlass.range_constexpr(_PER_LANE):
                has_begun = words[index] >> _EXPERT_BITS <= tile
                latest = cutlass.max(latest, cutlass.select_(has_begun, words[index], Int32(-1)))
        latest = cute.arch.warp_redux_sync(latest, "max")
        expert = latest & (MAX_EXPERTS - 1)
        start, end = [cute.arch.make_warp_uniform(end_of(table, expert - back)) for back in (1, 0)]
        full_tiles, _ = self._tiles_and_steps(end - start)
        start += cutlass.select_(is_narrow, full_tiles * self.tile_columns, Int32(0))
        tiles = cutlass.select_(is_narrow, Int32(1), full_tiles)
        return Run(expert, start, end, latest >> _EXPERT_BITS, tiles)

    def _tiles_and_steps(self, columns: Value) -> tuple[Value, Value]:
        """A group's full-width tiles, and the steps of its narrow one."""
        steps = tile_order.divide(columns + (self.step - 1), self.step)[0]
        return tile_order.divide(steps, self.widths)

    def _store_ends(self, table: Value, groups: Groups, expert: Value, carry: Value) -> Value:
        given = [_offset(groups, expert + index) for index in range(_PER_LANE)]
        # A running maximum makes any offsets into groups that are in order and in bounds.
        ends = _scan(given, carry, cutlass.max)
        ptx.store("shared", table + _ENDS + 4 * expert, ends)
        for runs in (_FULL_RUNS, _NARROW_RUNS)[: self.widths]:
            ptx.store("shared", table + runs + 4 * expert, [Int32(-1)] * _PER_LANE)
        return cute.arch.shuffle_sync(ends[-1], 31)

    def _number_tiles(
        self, table: Value, expert: Value, missing_steps: Value, carry: Value
    ) -> Value:
        """Number, from ``carry`` on, the tiles that are so many steps short of the full width."""
        ends, is_full = ptx.load("shared", table + _ENDS + 4 * expert, 16), missing_steps == 0
        counts = []
        for start, end in zip([end_of(table, expert - 1), *ends[:-1]], ends, strict=True):
            full_tiles, steps = self._tiles_and_steps(end - start)
            narrow_tiles = Int32(steps == self.widths - missing_steps)
            counts.append(cutlass.select_(is_full, full_tiles, narrow_tiles))
        tile_ends = _scan(counts, carry, operator.add)
        runs = table + cutlass.select_(is_full, Int32(_FULL_RUNS), Int32(_NARROW_RUNS))
        for index, (count, tile_end) in enumerate(zip(counts, tile_ends, strict=True)):
            word = (tile_end - count) << _EXPERT_BITS | (expert + index)
            ptx.store("shared", runs + 4 * (expert + index), [word], count > 0)
        return cute.arch.shuffle_sync(tile_ends[-1], 31)


def end_of(table: Value, expert: Value) -> Value:
    """Zero before the first."""
    return ptx.load("shared", table + _ENDS + 4 * expert, 4, expert >= 0)[0]


def _offset(groups: Groups, expert: Value) -> Value:
    """Within the columns. It is read past L1, where an earlier read could have left it stale."""
    has_offsets = groups.offsets != 0
    inside = has_offsets & (expert < groups.experts)
    offset = ptx.load("relaxed.gpu.global", groups.offsets + 4 * expert, 4, inside)[0]
    offset = cutlass.max(cutlass.min(offset, groups.columns), 0)
    return cutlass.select_(has_offsets, offset, groups.columns)


def _is_nonzero_in_cta(value: Value) -> Value:
    code = (
        "{ .reg .pred p; setp.ne.b32 p, {$r0}, 0; bar.red.or.pred p, 0, p; "
        "selp.b32 {$w0}, 1, 0, p; }"
    )
    is_nonzero = cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[value])
    # After a branch that might diverge, ptxas keeps the main loop off the uniform registers.
    return cute.arch.make_warp_uniform(is_nonzero) != 0


def _scan(values: list[Value], carry: Value, combine: Value) -> list[Value]:
    """Running totals, after ``carry``, of a warp's values, which are in order of lane."""
    totals = [values[0]]
    for value in values[1:]:
        totals.append(combine(totals[-1], value))
    total = totals[-1]
    for distance in (1, 2, 4, 8, 16):
        total = combine(total, _from_earlier_lane(total, distance))
    carry = combine(carry, _from_earlier_lane(total, 1))
    return [combine(carry, total) for total in totals]


def _from_earlier_lane(value: Value, distance: int) -> Value:
    """Zero where there is none."""
    lane = cute.arch.lane_idx() - distance
    return cutlass.select_(lane >= 0, cute.arch.shuffle_sync(value, lane & 31), Int32(0))
