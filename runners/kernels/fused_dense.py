"""The fused kernel for a dense GEMM, or a batch of them."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, const_expr

from autotune_model.runners.kernels import floats, ptx
from autotune_model.runners.kernels.column_operand import Packed
from autotune_model.runners.kernels.entry import compile_entry
from autotune_model.runners.kernels.fused import SUM_SHORTFALL, FusedKernel
from autotune_model.runners.kernels.fused_layout import FusedLayout
from autotune_model.runners.kernels.fused_pipeline import Operands, Tile
from autotune_model.runners.kernels.ptx import Value

# Column tiles that concurrent CTAs share, so that both operands are reread from L2.
_BAND_TILES = 8


class _Job(NamedTuple):
    alpha: Value
    bias: Value
    out: Value
    batch: Value
    rows: Value
    columns: Value
    flags: Value


class _Context(NamedTuple):
    alpha: Value
    row: Value  # The thread's first.
    origin: Value  # Index in the output of that row's column 0.
    row_biases: list[Value]


class DenseKernel(FusedKernel):
    def __init__(
        self,
        layout: FusedLayout,
        ragged: bool,
        output_dtype: str,
        rows_adjacent: bool,
        bias_along: str | None,
    ) -> None:
        """``rows_adjacent``: in the output. ``bias_along``: "rows", "columns" or None."""
        super().__init__(layout, ragged)
        self.output_dtype = output_dtype
        self.rows_adjacent = rows_adjacent
        self.bias_along = bias_along

    @cute.jit
    def __call__(
        self,
        row_values: Int64,
        row_scales: Int64,
        column_values: Int64,
        column_scales: Int64,
        alpha: Int64,
        bias: Int64,
        out: Int64,
        decoded: Int64,
        stream: CUstream,
        batch: Int32,
        rows: Int32,
        columns: Int32,
        k: Int32,
        clusters: Int32,
        split_k: Int32,
        flags: Int32,
    ) -> None:
        row = Packed(row_values, row_scales, rows, k)
        column = Packed(column_values, column_scales, columns, k)
        job = _Job(alpha, bias, out, batch, rows, columns, flags)
        self.launch(row, column, (batch, batch), decoded, job, clusters, split_k, stream)

    def _tile_counts(self, job: _Job) -> tuple[Value, Value]:
        layout = self.layout
        return cute.ceil_div(job.rows, layout.tile_rows), cute.ceil_div(
            job.columns, layout.tile_columns
        )

    def count_tiles(self, operands: Operands, job: _Job, table: Value) -> Value:
        row_tiles, column_tiles = self._tile_counts(job)
        return job.batch * row_tiles * column_tiles

    def tile_at(self, operands: Operands, job: _Job, table: Value, index: Value) -> Tile:
        row_tiles, column_tiles = self._tile_counts(job)
        entry, index = _divmod(index, row_tiles * column_tiles)
        band, index = _divmod(index, row_tiles * _BAND_TILES)
        row, column = _divmod(index, cutlass.min(column_tiles - band * _BAND_TILES, _BAND_TILES))
        first_column = (band * _BAND_TILES + column) * self.layout.tile_columns
        return Tile(entry, entry, row * self.layout.tile_rows, first_column, job.columns, 0, 0)

    def begin_tile(self, operands: Operands, job: _Job, tile: Tile, rows: list[Value]) -> _Context:
        alpha = ptx.load("global", job.alpha, 4, dtype=Float32)[0] * SUM_SHORTFALL
        row = tile.first_row + rows[0]
        entry_origin = Int64(tile.row_entry) * job.rows * job.columns
        origin = entry_origin + (row if self.rows_adjacent else Int64(row) * job.columns)
        biased_rows = len(rows) if self.bias_along == "rows" else 0
        biases = [self._bias(job, row + step, job.rows) for step in range(biased_rows)]
        return _Context(alpha, row, origin, biases)

    def _bias(self, job: _Job, index: Value, end: Value) -> Value:
        return floats.load_element(job.bias, Int64(index), self.output_dtype, index < end)

    def store(self, job: _Job, context: _Context, column: Value, sums: list[list[Value]]) -> None:
        results = [[total * context.alpha for total in totals] for totals in sums]
        for step, values in enumerate(results):
            if self.bias_along == "columns":
                bias = self._bias(job, column + step, job.columns)
                values[:] = [value + bias for value in values]
            for row, bias in enumerate(context.row_biases):
                values[row] += bias
        if self.rows_adjacent:
            index = context.origin + Int64(column) * job.rows
            self._store_runs(job, index, results, context.row, job.rows, job.columns - column)
        else:
            runs = [list(run) for run in zip(*results, strict=True)]
            index = context.origin + column
            self._store_runs(job, index, runs, column, job.columns, job.rows - context.row)

    @cute.jit
    def _store_runs(
        self, job: _Job, index: Value, runs: Value, first: Value, pitch: Value, runs_left: Value
    ) -> None:
        """Store runs of adjacent elements, ``pitch`` apart, each from place ``first`` of a line."""
        length, dtype = len(runs[0]), self.output_dtype
        if pitch & (length - 1) == 0:
            for line in cutlass.range_constexpr(len(runs)):
                inside = (line < runs_left) & (first < pitch)
                floats.store_run(job.out, index + Int64(pitch) * line, runs[line], dtype, inside)
        else:
            for line in cutlass.range_constexpr(len(runs)):
                for step in cutlass.range_constexpr(length):
                    inside = (line < runs_left) & (first + step < pitch)
                    place = index + Int64(pitch) * line + step
                    floats.store_element(job.out, place, runs[line][step], dtype, inside)


def _divmod(dividend: Value, divisor: Value) -> tuple[Value, Value]:
    # Unsigned, because Python's rounding towards minus infinity costs extra instructions.
    quotient = Int32(cutlass.Uint32(dividend) // cutlass.Uint32(divisor))
    return quotient, dividend - quotient * divisor


def build(arch: str, layout: tuple[Any, ...], *options: Any) -> Any:
    kernel = DenseKernel(FusedLayout(*layout), *options)
    return compile_entry(kernel, arch, addresses=8, sizes=7)
