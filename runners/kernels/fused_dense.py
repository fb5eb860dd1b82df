"""The fused kernel for a dense GEMM, or a batch of them."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from autotune_model.runners.kernels import floats, ptx, tile_order
from autotune_model.runners.kernels.column_operand import Matrix, column_format
from autotune_model.runners.kernels.entry import compile_entry
from autotune_model.runners.kernels.fused import FusedKernel
from autotune_model.runners.kernels.fused_layout import FusedLayout
from autotune_model.runners.kernels.fused_pipeline import Operands, Tile
from autotune_model.runners.kernels.ptx import Value


class _Job(NamedTuple):
    alpha: Value
    alpha_stride: Value  # From row to row.
    row_bias: Value  # Each is 0 for none.
    column_bias: Value
    out: Value
    batch: Value
    rows: Value
    columns: Value


class _Context(NamedTuple):
    alphas: list[Value]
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
        is_act_packed: bool,
    ) -> None:
        """``rows_adjacent``: in the output. That commonest form takes no column bias."""
        super().__init__(layout, ragged, column_format("nvfp4" if is_act_packed else output_dtype))
        self.is_act_packed = is_act_packed
        self.output_dtype = output_dtype
        self.rows_adjacent = rows_adjacent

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
        decoded: Int64,
        stream: CUstream,
        batch: Int32,
        m: Int32,
        n: Int32,
        k: Int32,
        alpha_stride: Int32,
        swap_ab: Int32,
        clusters: Int32,
        split_k: Int32,
    ) -> None:
        # Of each operand: its values, its scales, its rows, and the bias that runs along them.
        act, weight = (act_values, act_scales, m, Int64(0)), (weight_values, weight_scales, n, bias)
        first, second = _choose(swap_ab != 0, weight, act), _choose(swap_ab != 0, act, weight)
        row = Matrix(first[0], first[1], first[2], k)
        column = Matrix(second[0], second[1], second[2], k)
        job = _Job(alpha, alpha_stride, first[3], second[3], out, batch, row.rows, column.rows)
        self.launch(row, column, (batch, batch), decoded, job, clusters, split_k, stream)

    def _tile_counts(self, job: _Job) -> tuple[Value, Value]:
        row_tiles = cute.ceil_div(job.rows, self.layout.tile_rows)
        return row_tiles, cute.ceil_div(job.columns, self.layout.tile_columns)

    def count_tiles(self, operands: Operands, job: _Job, table: Value) -> Value:
        row_tiles, column_tiles = self._tile_counts(job)
        return job.batch * row_tiles * column_tiles

    def tile_at(self, operands: Operands, job: _Job, table: Value, index: Value) -> Tile:
        row_tiles, column_tiles = self._tile_counts(job)
        entry, index = tile_order.divide(index, row_tiles * column_tiles)
        row, column = tile_order.row_and_column(index, row_tiles, column_tiles)
        first_column = column * self.layout.tile_columns
        return Tile(entry, entry, row * self.layout.tile_rows, first_column, job.columns, 0, 0)

    def begin_tile(self, operands: Operands, job: _Job, tile: Tile, rows: list[Value]) -> _Context:
        row = tile.first_row + rows[0]
        if self.is_act_packed:  # A register less, which the largest tiles need.
            alphas = 2 * [self._alpha(job, Int32(0))]
        else:
            alphas = [self._alpha(job, cutlass.min(row + step, job.rows - 1)) for step in range(2)]
        entry_origin = Int64(tile.row_entry) * job.rows * job.columns
        origin = entry_origin + (row if self.rows_adjacent else Int64(row) * job.columns)
        biases = [self._bias(job.row_bias, row + step, job.rows) for step in range(2)]
        return _Context(alphas, row, origin, biases)

    def _alpha(self, job: _Job, row: Value) -> Value:
        alpha = ptx.load("global", job.alpha + 4 * Int64(row * job.alpha_stride), 4, dtype=Float32)
        return alpha[0] * self.pipeline.columns.sum_shortfall

    def _bias(self, bias: Value, index: Value, end: Value) -> Value:
        wanted = (bias != 0) & (index < end)
        return floats.load_element(bias, Int64(index), self.output_dtype, wanted)

    def store(self, job: _Job, context: _Context, column: Value, sums: list[list[Value]]) -> None:
        results = [
            [ptx.fma(totals[row], context.alphas[row], context.row_biases[row]) for row in range(2)]
            for totals in sums
        ]
        if self.rows_adjacent:
            index = context.origin + Int64(column) * job.rows
            self._store_square(job, index, results, context.row, job.rows, job.columns - column)
        else:
            biases = [self._bias(job.column_bias, column + step, job.columns) for step in range(2)]
            lines = [[results[step][row] + biases[step] for step in range(2)] for row in range(2)]
            index = context.origin + column
            self._store_square(job, index, lines, column, job.columns, job.rows - context.row)

    @cute.jit
    def _store_square(
        self, job: _Job, index: Value, lines: Value, first: Value, pitch: Value, lines_left: Value
    ) -> None:
        """Store two adjacent elements from place ``first`` of each of two lines of the output."""
        dtype = self.output_dtype
        if pitch & 1 == 0:
            for line in cutlass.range_constexpr(2):
                inside = (line < lines_left) & (first < pitch)
                floats.store_run(job.out, index + pitch * line, lines[line], dtype, inside)
        else:
            for line in cutlass.range_constexpr(2):
                for step in cutlass.range_constexpr(2):
                    inside = (line < lines_left) & (first + step < pitch)
                    place = index + pitch * line + step
                    floats.store_element(job.out, place, lines[line][step], dtype, inside)


def _choose(condition: Value, these: tuple[Value, ...], those: tuple[Value, ...]) -> list[Value]:
    return [cutlass.select_(condition, *pair) for pair in zip(these, those, strict=True)]


def build(arch: str, layout: tuple[Any, ...], *options: Any) -> Any:
    kernel = DenseKernel(FusedLayout(*layout), *options)
    return compile_entry(kernel, arch, addresses=8, sizes=8)
