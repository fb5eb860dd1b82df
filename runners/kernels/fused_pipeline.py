"""The fused kernel's main loop: one warpgroup fills a ring of stages, and the others multiply."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float16, Float32, Int32, Int64, Uint8, const_expr
from cutlass.cute.nvgpu import cpasync, warpgroup

from autotune_model.runners.kernels import column_operand, nvfp4_bits, ptx
from autotune_model.runners.kernels.column_loader import ColumnLoader
from autotune_model.runners.kernels.column_operand import ColumnFormat, Matrix
from autotune_model.runners.kernels.fused_layout import CHUNK_K, MMA_ROWS, FusedLayout
from autotune_model.runners.kernels.ptx import Value

# 16-bit elements in a row of WGMMA's 128-byte swizzle.
_SWIZZLE_K = 64
_MMA_K = 16


class Operands(NamedTuple):
    row: Matrix
    column: Matrix
    # TMA atoms and their coordinate tensors, or None where TMA is not used.
    row_atom: Value
    row_coordinates: Value
    column_atom: Value
    column_coordinates: Value


class Tile(NamedTuple):
    """One CTA's share of one output tile."""

    row_entry: Value  # Batch entry or expert of the row operand.
    column_entry: Value
    first_row: Value
    first_column: Value
    column_end: Value  # Columns from here on belong to no one, or to another expert.
    first_k_tile: Value
    k_tile_end: Value


class Pipeline:
    """Holds compile-time facts only. ``ring`` is the shared-memory address of the first stage."""

    def __init__(
        self, layout: FusedLayout, ragged: bool, widths: int, columns: ColumnFormat
    ) -> None:
        self.layout = layout
        self.columns = columns
        self.dtype = {"float16": Float16, "bfloat16": BFloat16}[columns.mma_dtype]
        # A tile that is not full loads and multiplies only as many of these steps as it needs.
        self.column_step = layout.tile_columns // widths
        # TMA needs rows of a multiple of 16 bytes. Other rows are copied 8 bytes at a time.
        self.ragged = ragged
        self.rows_offset = layout.stages * layout.column_stage_bytes
        self.scales_offset = self.rows_offset + layout.stages * layout.row_stage_bytes
        self.barriers_offset = layout.stages * layout.stage_bytes
        self.shared_bytes = self.barriers_offset + 2 * 8 * layout.stages
        # Warps take stages in turn, which hides each one's load latency. More warps than stages
        # could run two laps ahead, which a barrier's parity cannot tell from none.
        self.loading_warps = min(4, layout.stages) if ragged or not layout.copies_columns else 1
        self.loader = ColumnLoader(layout, columns)

    def describe_operands(
        self, row: Matrix, column: Matrix, entries: tuple[Value, Value], decoded: Value
    ) -> Operands:
        """On the host. ``decoded`` is the address of the predecoded column operand."""
        row_copy = column_copy = (None, None)
        if not self.ragged:
            shape = (row.rows, row.k >> 1, entries[0])
            row_copy = _tma_load(row.values, Uint8, shape, self._row_box())
        if self.layout.copies_columns:
            address, k = column.values, column.k
            if self.layout.predecode:
                address, k = decoded, cute.ceil_div(column.k, CHUNK_K) * CHUNK_K
            box = self._column_box(self.column_step, _SWIZZLE_K)
            column_copy = _tma_load(address, self.dtype, (column.rows, k, entries[1]), box)
        return Operands(row, column, *row_copy, *column_copy)

    def _row_box(self) -> Value:
        row_bytes = self.layout.tile_k // 2
        if self.layout.in_order:
            # Eight rows are read at the same place, which must lie in different banks.
            atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW64, Uint8)
            return cute.tile_to_shape(atom, (self.layout.tile_rows, row_bytes), order=(0, 1))
        return cute.make_layout((self.layout.tile_rows, row_bytes), stride=(row_bytes, 1))

    def _swizzled(self, offset: Value) -> Value:
        """Where a byte of ``_row_box`` lies."""
        return offset ^ ((offset >> 3) & 0x30) if self.layout.in_order else offset

    def width_of(self, tile: Tile) -> Value:
        if self.column_step == self.layout.tile_columns:
            return self.column_step
        steps = cute.ceil_div(tile.column_end - tile.first_column, self.column_step)
        return cutlass.min(steps * self.column_step, self.layout.tile_columns)

    def _column_box(self, width: int, k: int) -> Value:
        atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, self.dtype)
        whole = cute.tile_to_shape(atom, (self.layout.tile_columns, k), order=(0, 1))
        if width == self.layout.tile_columns:
            return whole
        first = cute.make_layout(((8, width // 8), whole.outer.shape[1]), stride=whole.outer.stride)
        return cute.make_composed_layout(whole.inner, 0, first)

    def _column_tensor(self, address: Value, width: int, k: int) -> Value:
        return _swizzled_tensor(self.dtype, address, self._column_box(width, k))

    def _rows_address(self, ring: Value, stage: Value) -> Value:
        return ring + self.rows_offset + stage * self.layout.row_stage_bytes

    def _row_tensor(self, ring: Value, stage: Value) -> Value:
        address = self._rows_address(ring, stage)
        if self.layout.in_order:
            return _swizzled_tensor(Uint8, address, self._row_box())
        return cute.make_tensor(_shared_pointer(Uint8, address, 128), self._row_box())

    def _scales_address(self, ring: Value, stage: Value) -> Value:
        stage_bytes = self.layout.scale_bands * self.layout.scale_band_bytes
        return ring + self.scales_offset + stage * stage_bytes

    def _filled(self, ring: Value, stage: Value) -> Value:
        return _shared_pointer(Int64, ring + self.barriers_offset + 16 * stage, 8)

    def _drained(self, ring: Value, stage: Value) -> Value:
        return self._filled(ring, stage) + 1

    def _stage_and_lap(self, step: Value) -> tuple[Value, Value]:
        return step % self.layout.stages, (step // self.layout.stages) & 1

    @cute.jit
    def initialise(self, ring: Value) -> None:
        # Every thread arrives for its own accesses. One for each warp is no faster, and
        # compute-sanitizer cannot follow that.
        fillers = 1 + 32 * (not self.layout.copies_columns) + 32 * self.ragged
        if cute.arch.make_warp_uniform(cute.arch.warp_idx()) == 0:
            with cute.arch.elect_one():
                for stage in cutlass.range_constexpr(self.layout.stages):
                    cute.arch.mbarrier_init(self._filled(ring, stage), fillers)
                    cute.arch.mbarrier_init(
                        self._drained(ring, stage), self.layout.consumer_threads
                    )
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()

    @cute.jit
    def prefetch(self, ring: Value, operands: Operands, tile: Tile, warp: Value) -> None:
        """Start the first stages towards L2, which is safe while the previous kernel still runs."""
        if const_expr(self.layout.copies_columns):
            cpasync.prefetch_descriptor(operands.column_atom)
        if const_expr(not self.ragged):
            end = cutlass.min(tile.k_tile_end, tile.first_k_tile + self.layout.stages)
            for k_tile in range(tile.first_k_tile + warp, end, 4):
                cute.prefetch(operands.row_atom, self._row_copy(ring, operands, tile, k_tile, 0)[0])
                with cute.arch.elect_one():
                    for source, size_bytes in self._scale_runs(operands.row, tile, k_tile):
                        code = "cp.async.bulk.prefetch.L2.global [{$r0}], {$r1};"
                        ptx.execute(code, source, size_bytes)

    def _row_copy(
        self, ring: Value, operands: Operands, tile: Tile, k_tile: Value, stage: Value
    ) -> tuple[Value, Value]:
        corner = (tile.first_row, k_tile * (self.layout.tile_k // 2), tile.row_entry)
        target = self._row_tensor(ring, stage)
        return _tma_partition(operands.row_atom, operands.row_coordinates, corner, target)

    def _scale_runs(self, row: Matrix, tile: Tile, k_tile: Value) -> list[tuple[Value, Value]]:
        """Address and size of a stage's scales, for each band of rows."""
        scales = column_operand.batch_entry(row, tile.row_entry).scales
        tiles_per_stage = self.layout.tile_k // 64
        tiles_left = nvfp4_bits.scale_tiles_per_row(row.k) - k_tile * tiles_per_stage
        size_bytes = cutlass.min(tiles_left, tiles_per_stage) * nvfp4_bits.SCALE_TILE_BYTES
        runs = []
        for band in range(self.layout.scale_bands):
            # A band past the last row has no scales. Any others will do, as it is never stored.
            first_row = cutlass.min(tile.first_row + 128 * band, row.rows - 1) & -128
            block = k_tile * (self.layout.tile_k // 16)
            runs.append((nvfp4_bits.scale_address(scales, first_row, block, row.k), size_bytes))
        return runs

    @cute.jit
    def fill(self, ring: Value, operands: Operands, tile: Tile, step: Value, warp: Value) -> None:
        """Load this warp's stages of a tile. ``step`` counts the stages of earlier tiles."""
        skipped = (warp + self.loading_warps - step % self.loading_warps) % self.loading_warps
        own = self.loader.own_columns(operands.column, tile.first_column, tile.column_end)
        for k_tile in range(tile.first_k_tile + skipped, tile.k_tile_end, self.loading_warps):
            stage, lap = self._stage_and_lap(step + k_tile - tile.first_k_tile)
            self._fill_stage(ring, operands, tile, k_tile, (stage, lap), own)

    @cute.jit
    def _fill_stage(
        self, ring: Value, operands: Operands, tile: Tile, k_tile: Value, place: Value, own: Value
    ) -> None:
        layout, (stage, lap) = self.layout, place
        filled = self._filled(ring, stage)
        columns = ring + stage * layout.column_stage_bytes
        column = self.columns.entry(operands.column, tile.column_entry)
        loaded = self.loader.start(column, own, k_tile)
        cute.arch.mbarrier_wait(self._drained(ring, stage), lap ^ 1)

        runs = self._scale_runs(operands.row, tile, k_tile)
        expected_bytes = (
            len(runs) * runs[0][1]
            + (not self.ragged) * layout.row_stage_bytes
            + layout.copies_columns * 2 * layout.tile_k * self.width_of(tile)
        )
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(filled, expected_bytes)
            for band in cutlass.range_constexpr(len(runs)):
                ptx.execute(
                    "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                    "[{$r0}], [{$r1}], {$r2}, [{$r3}];",
                    self._scales_address(ring, stage) + band * layout.scale_band_bytes,
                    *runs[band],
                    Int32(filled.toint()),
                )
        if const_expr(self.ragged):
            self._copy_ragged_rows(ring, operands.row, tile, k_tile, stage)
            cute.arch.cp_async_mbarrier_arrive_noinc(filled)
        else:
            source, target = self._row_copy(ring, operands, tile, k_tile, stage)
            cute.copy(operands.row_atom, source, target, tma_bar_ptr=filled)

        if const_expr(layout.copies_columns):
            for first in cutlass.range_constexpr(0, layout.tile_columns, self.column_step):
                if first < self.width_of(tile):
                    step = tile._replace(first_column=tile.first_column + first)
                    self._copy_columns(columns + 128 * first, operands, step, k_tile, filled)
        else:
            self.loader.finish(columns, column, own, k_tile, loaded)
            cute.arch.fence_view_async_shared()
            cute.arch.mbarrier_arrive(filled)

    @cute.jit
    def _copy_ragged_rows(
        self, ring: Value, row: Matrix, tile: Tile, k_tile: Value, stage: Value
    ) -> None:
        blocks = self.layout.tile_k // 16
        values = column_operand.batch_entry(row, tile.row_entry).values
        target = self._rows_address(ring, stage)
        for task in cutlass.range(cute.arch.lane_idx(), self.layout.tile_rows * blocks, 32):
            source_row = cutlass.min(tile.first_row + task // blocks, row.rows - 1)
            block = k_tile * blocks + task % blocks
            # Blocks past the row's end keep stale codes, which their zeroed scales cancel.
            ptx.execute(
                "cp.async.ca.shared.global [{$r0}], [{$r1}], 8;",
                target + self._swizzled(8 * task),
                values + Int64(source_row) * (row.k >> 1) + 8 * block,
                when=block < row.k >> 4,
            )

    def _copy_columns(
        self, columns: Value, operands: Operands, tile: Tile, k_tile: Value, filled: Value
    ) -> None:
        atom = operands.column_atom
        for k in range(0, self.layout.tile_k, _SWIZZLE_K):
            address = columns + 2 * k * self.layout.tile_columns
            box = self._column_tensor(address, self.column_step, _SWIZZLE_K)
            corner = (tile.first_column, k_tile * self.layout.tile_k + k, tile.column_entry)
            source, target = _tma_partition(atom, operands.column_coordinates, corner, box)
            cute.copy(atom, source, target, tma_bar_ptr=filled)

    def _mma(self, width: int) -> Value:
        major = cute.nvgpu.OperandMajorMode.K
        shape = (MMA_ROWS, width, _MMA_K)
        source = warpgroup.OperandSource.RMEM
        return warpgroup.MmaF16BF16Op(self.dtype, Float32, shape, source, major, major)

    def make_sums(self, width: int) -> Value:
        """Sum ``4i + 2j + c`` is of the thread's row ``j``, and its column ``c`` in octet ``i``."""
        shape = cute.make_tiled_mma(self._mma(width)).partition_shape_C((MMA_ROWS, width))
        return cute.make_rmem_tensor(shape, Float32)

    @cute.jit
    def multiply(
        self, ring: Value, k: Value, tile: Tile, step: Value, rows: list[Value], sums: Value
    ) -> None:
        """Accumulate a tile. ``rows`` are the two rows of the tile that this thread decodes.

        Any row may stand in any place of the MMA, so the epilogue picks what suits its stores.
        """
        layout = self.layout
        quad_lane = cute.arch.lane_idx() & 3
        own_bytes = 0 if const_expr(layout.in_order) else 16 * quad_lane
        value_offsets = [self._swizzled(row * (layout.tile_k // 2) + own_bytes) for row in rows]
        # A tile may start in the middle of a band.
        band_rows = [row + (tile.first_row & 127) for row in rows]
        scale_offsets = [
            (row >> 7) * layout.scale_band_bytes
            + nvfp4_bits.scale_row_offset(row)
            + (quad_lane >> 1) * nvfp4_bits.SCALE_TILE_BYTES
            + 2 * (quad_lane & 1)
            for row in band_rows
        ]
        sums.fill(0.0)
        stage, lap = self._stage_and_lap(step)
        previous = Int32(-1)
        for k_tile in cutlass.range(tile.first_k_tile, tile.k_tile_end, unroll=1):
            blocks_left = (k >> 4) - k_tile * (layout.tile_k // 16) - 2 * quad_lane
            cute.arch.mbarrier_wait(self._filled(ring, stage), lap)
            self._multiply_stage(
                ring, (stage, previous), value_offsets, scale_offsets, blocks_left, sums
            )
            previous = stage
            wraps = stage == layout.stages - 1
            stage, lap = cutlass.select_(wraps, Int32(0), stage + 1), lap ^ Int32(wraps)
        warpgroup.wait_group(0)
        self._release(ring, previous)

    def _release(self, ring: Value, stage: Value) -> None:
        barrier = Int32(self._drained(ring, stage).toint())
        ptx.execute("mbarrier.arrive.shared::cta.b64 _, [{$r0}];", barrier, when=stage >= 0)

    def _multiply_stage(
        self,
        ring: Value,
        stages: tuple[Value, Value],
        value_offsets: list[Value],
        scale_offsets: list[Value],
        blocks_left: Value,
        sums: Value,
    ) -> None:
        layout, (stage, previous) = self.layout, stages
        values = self._rows_address(ring, stage)
        scales = self._scales_address(ring, stage)
        width, dtype = 2 * cute.size(sums), self.columns.mma_dtype
        mma = cute.make_tiled_mma(self._mma(width))
        address = ring + stage * layout.column_stage_bytes
        columns = self._column_tensor(address, width, layout.tile_k)
        column_fragments = mma.make_fragment_B(mma.get_slice(0).partition_B(columns))
        # Longer batches cost fewer waits, but two of them must fit beside the accumulators.
        has_widths = self.column_step < layout.tile_columns
        is_tight = has_widths and layout.warpgroups * layout.ctas_per_sm > 3
        words_per_batch = 1 if layout.ctas_per_sm > 2 or is_tight else 2

        for chunk in range(layout.tile_k // CHUNK_K):
            words = [self._load_words(values, at + 64 * chunk) for at in value_offsets]
            # Padding may hold NaN, which a zero value would not cancel.
            mask = ptx.low_bytes_mask(blocks_left - 8 * chunk)
            chunk_scales = scales + 2 * chunk * nvfp4_bits.SCALE_TILE_BYTES
            raised = [
                nvfp4_bits.raise_scales(ptx.load("shared", chunk_scales + at, 2)[0] & mask, dtype)
                for at in scale_offsets
            ]
            for first in range(0, 4, words_per_batch):
                decoded = {
                    4 * chunk + word: [
                        self._decode(*row, word) for row in zip(words, raised, strict=True)
                    ]
                    for word in range(first, first + words_per_batch)
                }
                self._issue(mma, decoded, column_fragments, sums)
                # This batch runs while the next is decoded. The one before it has finished.
                warpgroup.wait_group(1)
                if chunk == first == 0:
                    self._release(ring, previous)

    def _load_words(self, values: Value, offset: Value) -> list[Value]:
        """The thread's four words of a row's chunk."""
        if not self.layout.in_order:
            return ptx.load("shared", values + offset, 16)
        # An MMA takes elements 2t and 2t + 1 of every eight from quad lane t.
        every = [
            word
            for at in range(0, 64, 16)
            for word in ptx.load("shared", values + (offset ^ at), 16)
        ]
        quad_lane = cute.arch.lane_idx() & 3
        return nvfp4_bits.regroup(every[:8], quad_lane) + nvfp4_bits.regroup(every[8:], quad_lane)

    def _decode(self, words: list[Value], raised: Value, word: int) -> list[Value]:
        """Quad lane ``t`` has raised the scales of the chunk's blocks ``2t`` and ``2t + 1``."""
        dtype = self.columns.mma_dtype
        if not self.layout.in_order:
            multiplier = nvfp4_bits.split_scales(raised)[word // 2]
            return nvfp4_bits.decode_word(words[word], multiplier, dtype)
        raised = cute.arch.shuffle_sync(raised, (cute.arch.lane_idx() & -4) + word)
        earlier, later = nvfp4_bits.split_scales(raised)
        return nvfp4_bits.decode_word(words[word], earlier, dtype, later)

    def _issue(
        self, mma: Value, decoded: dict[int, list[list[Value]]], columns: Value, sums: Value
    ) -> None:
        """Multiply decoded words, each two MMA steps long, keyed by their place in the stage."""
        fragments, shape = {}, mma.partition_shape_A((MMA_ROWS, _MMA_K))
        for word, rows in decoded.items():
            for half in range(2):
                fragment = cute.make_rmem_tensor(shape, self.dtype)
                registers = cute.recast_tensor(fragment, Int32)
                for register in range(4):
                    registers[register] = rows[register % 2][2 * half + register // 2]
                fragments[2 * word + half] = fragment[None, None, 0]
        atom = cute.make_mma_atom(mma.op)
        atom.set(warpgroup.Field.ACCUMULATE, True)
        warpgroup.fence()
        for k_step, fragment in fragments.items():
            cute.gemm(atom, sums, fragment, columns[None, None, k_step], sums)
        warpgroup.commit_group()


def _shared_pointer(dtype: Value, address: Value, alignment: int) -> Value:
    return cute.make_ptr(dtype, address, cutlass.AddressSpace.smem, assumed_align=alignment)


def _swizzled_tensor(dtype: Value, address: Value, box: Value) -> Value:
    pointer = cute.recast_ptr(_shared_pointer(dtype, address, 1024), box.inner)
    return cute.make_tensor(pointer, box.outer)


def _tma_load(
    address: Value, dtype: Value, shape: tuple[Value, Value, Value], box: Value
) -> tuple[Value, Value]:
    """Describe (rows, elements a row, entries) in global memory, row-major."""
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=16)
    pitch = cute.assume(Int64(shape[1]), divby=16)
    tensor = cute.make_tensor(pointer, cute.make_layout(shape, stride=(pitch, 1, pitch * shape[0])))
    atom, coordinates = cpasync.make_tiled_tma_atom(
        cpasync.CopyBulkTensorTileG2SOp(), tensor, box, cute.product_each(box.shape)
    )
    return atom, coordinates


def _tma_partition(
    atom: Value, coordinates: Value, corner: tuple[Value, Value, Value], box: Value
) -> tuple[Value, Value]:
    """Source and target for copying the box at ``corner``."""
    plane = cute.domain_offset(corner[:2], coordinates[None, None, corner[2]])
    source = cute.local_tile(plane, cute.product_each(box.shape), (0, 0))
    target, source = cpasync.tma_partition(
        atom, 0, cute.make_layout(1), cute.group_modes(box, 0, 2), cute.group_modes(source, 0, 2)
    )
    return source, target
