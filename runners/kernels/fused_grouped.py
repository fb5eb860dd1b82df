"""The fused kernel for a grouped GEMM: weights are the row operand, and tokens the columns."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint8

from autotune_model.runners.kernels import floats, ptx, tile_order
from autotune_model.runners.kernels.column_operand import (
    ColumnFormat,
    Matrix,
    Nvfp4Columns,
    column_format,
)
from autotune_model.runners.kernels.entry import compile_entry
from autotune_model.runners.kernels.fused import FusedKernel
from autotune_model.runners.kernels.fused_layout import FusedLayout
from autotune_model.runners.kernels.fused_pipeline import Operands, Tile
from autotune_model.runners.kernels.glu import Glu
from autotune_model.runners.kernels.group_table import Groups, GroupTable, end_of
from autotune_model.runners.kernels.grouped_epilogues import (
    EPILOGUES,
    Context,
    Epilogue,
    Outputs,
    Scaling,
)
from autotune_model.runners.kernels.grouped_layout import table_bytes
from autotune_model.runners.kernels.ptx import Value


class _Job(NamedTuple):
    groups: Groups
    alpha: Value
    alpha_stride: Value  # From feature to feature.
    bias: Value  # Zero for none.
    outputs: Outputs


class GroupedKernel(FusedKernel):
    def __init__(
        self,
        layout: FusedLayout,
        widths: int,
        ragged: bool,
        epilogue: Epilogue,
        columns: ColumnFormat,
    ) -> None:
        super().__init__(layout, ragged, columns, widths)
        self.is_act_packed = isinstance(columns, Nvfp4Columns)
        self.warps_per_store = 2 if epilogue.is_quantized else 1
        self.table = GroupTable(layout.tile_columns, widths)
        self.epilogue = epilogue

    @cute.jit
    def __call__(
        self,
        act_values: Int64,
        weight_values: Int64,
        act_scales: Int64,
        weight_scales: Int64,
        alpha: Int64,
        offsets: Int64,
        prob: Int64,
        extra: Int64,
        bias: Int64,
        tokens: Int64,
        out: Int64,
        second: Int64,
        decoded: Int64,
        stream: CUstream,
        experts: Int32,
        m: Int32,
        n: Int32,
        k: Int32,
        clusters: Int32,
        split_k: Int32,
        gain_bits: Int32,
        offset_bits: Int32,
        limit_bits: Int32,
        alpha_stride: Int32,
        stored_rows: Int32,
    ) -> None:
        weight = Matrix(weight_values, weight_scales, n, k)
        act = Matrix(act_values, act_scales, m, k, tokens, stored_rows)
        glu = Glu(*[bits.bitcast(Float32) for bits in (gain_bits, offset_bits, limit_bits)])
        outputs = Outputs(prob, extra, out, second, m, n, glu)
        job = _Job(Groups(offsets, experts, m), alpha, alpha_stride, bias, outputs)
        self.launch(weight, act, (experts, Int32(1)), decoded, job, clusters, split_k, stream)

    def rows_of(self, thread: Value) -> list[Value]:
        return self.epilogue.rows_of(thread >> 2)

    def expects_tile(self, operands: Operands, job: _Job, table: Value) -> Value:
        expert = 8 * cute.arch.thread_idx()[0]  # One for each sector of 32 bytes.
        ptx.prefetch_l2(job.alpha + 4 * expert, expert < job.groups.experts)
        # In a model, the offsets are mostly written well before the previous kernel.
        self.table.build(table, job.groups)
        tiles = self.count_wide_tiles(operands, table, self.pipeline.column_step)
        return cute.arch.block_idx()[1] < tiles

    def count_tiles(self, operands: Operands, job: _Job, table: Value) -> Value:
        cute.arch.griddepcontrol_wait()
        self.table.refresh(table, job.groups)
        self.epilogue.begin(job.outputs, end_of(table, job.groups.experts - 1))
        return self.count_wide_tiles(operands, table, self.pipeline.column_step)

    def count_wide_tiles(self, operands: Operands, table: Value, width: int) -> Value:
        return self.table.count_wide_tiles(table, width) * self._row_tiles(operands)

    def _row_tiles(self, operands: Operands) -> Value:
        return cute.ceil_div(operands.row.rows, self.layout.tile_rows)

    def tile_at(self, operands: Operands, job: _Job, table: Value, index: Value) -> Tile:
        layout, row_tiles = self.layout, self._row_tiles(operands)
        run = self.table.run_of(table, job.groups, tile_order.divide(index, row_tiles)[0])
        index -= run.first_tile * row_tiles
        row, column = tile_order.row_and_column(index, row_tiles, run.tiles)
        first_column = run.start + column * layout.tile_columns
        return Tile(run.expert, Int32(0), row * layout.tile_rows, first_column, run.end, 0, 0)

    def begin_tile(self, operands: Operands, job: _Job, tile: Tile, rows: list[Value]) -> Context:
        if self.is_act_packed:
            alphas = 2 * ptx.load("global", job.alpha + 4 * tile.row_entry, 4, dtype=Float32)
            biases = None
        else:
            n = job.outputs.n
            places = [
                Int64(tile.row_entry) * n + cutlass.min(tile.first_row + row, n - 1) for row in rows
            ]
            alphas = [self._alpha(job, tile, place) for place in places]
            biases = [
                floats.load_element(job.bias, place, self.epilogue.dtype, job.bias != 0)
                for place in places
            ]
        scaling = Scaling(alphas, biases)
        ring = Int32(cute.arch.get_dyn_smem(Uint8, alignment=1024).toint())
        staging = ring + self.pipeline.shared_bytes + table_bytes(self.table.widths)
        return self.epilogue.begin_tile(job.outputs, scaling, tile, rows[0], staging)

    def _alpha(self, job: _Job, tile: Tile, place: Value) -> Value:
        index = cutlass.select_(job.alpha_stride != 0, place, Int64(tile.row_entry))
        return ptx.load("global", job.alpha + 4 * index, 4, dtype=Float32)[0]

    def store(self, job: _Job, context: Context, column: Value, sums: list[list[Value]]) -> None:
        self.store_octets(job, context, column, [sums])

    def store_octets(self, job: _Job, context: Context, column: Value, octets: list[Value]) -> None:
        self.epilogue.store_octets(job.outputs, context, column, octets)


def build(
    arch: str,
    layout: tuple[Any, ...],
    widths: int,
    ragged: bool,
    epilogue: str,
    output_dtype: str,
    has_prob: bool,
    is_act_packed: bool,
) -> Any:
    """``ragged``: rows of the operands, or of the output, are not aligned for wide accesses."""
    columns = column_format("nvfp4" if is_act_packed else output_dtype)
    stores = EPILOGUES[epilogue](output_dtype, has_prob, ragged, columns.sum_shortfall)
    kernel = GroupedKernel(FusedLayout(*layout), widths, ragged, stores, columns)
    return compile_entry(kernel, arch, addresses=13, sizes=11)
