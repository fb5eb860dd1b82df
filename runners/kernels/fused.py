"""The fused decode-and-WGMMA kernel for Hopper. Subclasses say which tiles exist and store them."""

from abc import ABC, abstractmethod

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Uint8, const_expr

from autotune_model.runners.kernels import ptx
from autotune_model.runners.kernels.column_operand import ColumnFormat, Matrix
from autotune_model.runners.kernels.fused_layout import MAX_SPLIT_K, FusedLayout
from autotune_model.runners.kernels.fused_pipeline import Operands, Pipeline, Tile
from autotune_model.runners.kernels.ptx import Value

_CONSUMER_BARRIER = 1


class FusedKernel(ABC):
    """Persistent CTAs walk the tiles. With split-K, each cluster has exactly one tile instead.

    ``job`` is whatever run-time values a subclass passes to ``launch``.
    """

    # Adjacent warps that always call ``store`` together, with the same columns.
    warps_per_store = 1

    def __init__(
        self, layout: FusedLayout, ragged: bool, columns: ColumnFormat, widths: int = 1
    ) -> None:
        """``widths``: of MMA, evenly spaced, for tiles that are not full. Split-K needs one."""
        self.layout = layout
        self.pipeline = Pipeline(layout, ragged, widths, columns)

    def expects_tile(self, operands: Operands, job: Value, table: Value) -> Value:
        """Called by every thread, while the previous kernel may still run.

        If true, ``tile_at`` can already guess the CTA's first tile, whose weights are prefetched.
        """
        return True

    @abstractmethod
    def count_tiles(self, operands: Operands, job: Value, table: Value) -> Value:
        """Called once by every thread. To read memory, it must first wait for the last kernel."""

    def count_wide_tiles(self, operands: Operands, table: Value, width: int) -> Value:
        """With several widths, tiles come widest first. This many are ``width`` wide or more."""
        raise NotImplementedError

    @abstractmethod
    def tile_at(self, operands: Operands, job: Value, table: Value, index: Value) -> Tile:
        """Its K range is filled in afterwards."""

    @abstractmethod
    def begin_tile(self, operands: Operands, job: Value, tile: Tile, rows: list[Value]) -> Value:
        """Load what all of a tile's stores need, such as alpha."""

    @abstractmethod
    def store(self, job: Value, context: Value, column: Value, sums: list[list[Value]]) -> None:
        """Store ``sums[i][j]``, of the thread's row ``j`` and column ``column + i``.

        Called by whole warps, with what ``begin_tile`` returned.
        """

    def store_octets(self, job: Value, context: Value, column: Value, octets: list[Value]) -> None:
        """Store the sums of a whole tile, which come eight columns apart."""
        for index, sums in enumerate(octets):
            self.store(job, context, column + 8 * index, sums)

    def rows_of(self, thread: Value) -> list[Value]:
        """The two rows of a tile that a thread computes: adjacent ones, for wider stores."""
        return [2 * (thread >> 2) + row for row in range(2)]

    @cute.jit
    def launch(
        self,
        row: Matrix,
        column: Matrix,
        entries: tuple[Value, Value],
        decoded: Value,
        job: Value,
        clusters: Value,
        split_k: Value,
        stream: Value,
    ) -> None:
        if const_expr(self.layout.predecode):
            self.pipeline.columns.predecode(column, entries[1], decoded, stream)
        operands = self.pipeline.describe_operands(row, column, entries, decoded)
        self._kernel(operands, job, split_k).launch(
            grid=(split_k, clusters, 1),
            block=(self.layout.threads, 1, 1),
            cluster=(split_k, 1, 1),
            smem=self.pipeline.shared_bytes + self.layout.extra_bytes,
            min_blocks_per_mp=self.layout.ctas_per_sm,
            stream=stream,
            use_pdl=True,
        )

    def _share(
        self, operands: Operands, job: Value, ring: Value, index: Value, split_k: Value
    ) -> Tile:
        k_tiles = cute.ceil_div(operands.row.k, self.layout.tile_k)
        rank = cute.arch.block_idx()[0]
        return self.tile_at(operands, job, ring + self.pipeline.shared_bytes, index)._replace(
            first_k_tile=rank * k_tiles // split_k, k_tile_end=(rank + 1) * k_tiles // split_k
        )

    @cute.kernel
    def _kernel(self, operands: Operands, job: Value, split_k: Int32) -> None:
        layout = self.layout
        ring = Int32(cute.arch.get_dyn_smem(Uint8, alignment=1024).toint())
        loading_warp = (
            cute.arch.make_warp_uniform(cute.arch.warp_idx()) - layout.consumer_threads // 32
        )
        table = ring + self.pipeline.shared_bytes
        if (loading_warp >= 0) & self.expects_tile(operands, job, table):
            first = self._share(operands, job, ring, cute.arch.block_idx()[1], split_k)
            self.pipeline.prefetch(ring, operands, first, loading_warp)
        self.pipeline.initialise(ring)
        tiles = self.count_tiles(operands, job, table)

        # The accumulators of the largest tiles need the registers that loading does not.
        shifts_registers = layout.warpgroups == 2 and layout.tile_columns > 128
        if loading_warp >= 0:
            if const_expr(shifts_registers):
                cute.arch.setmaxregister_decrease(40)
            if loading_warp < self.pipeline.loading_warps:
                self._load_tiles(operands, job, ring, tiles, split_k, loading_warp)
                # Any earlier, the next kernel's CTAs would only take bandwidth and slots from ours.
                cute.arch.griddepcontrol_launch_dependents()
        else:
            if const_expr(shifts_registers):
                cute.arch.setmaxregister_increase(232)
            self._compute_tiles(operands, job, ring, tiles, split_k)

    @cute.jit
    def _load_tiles(
        self, operands: Operands, job: Value, ring: Value, tiles: Value, split_k: Value, warp: Value
    ) -> None:
        step = Int32(0)
        for index in range(cute.arch.block_idx()[1], tiles, cute.arch.grid_dim()[1]):
            tile = self._share(operands, job, ring, index, split_k)
            cute.arch.griddepcontrol_wait()
            self.pipeline.fill(ring, operands, tile, step, warp)
            step += tile.k_tile_end - tile.first_k_tile

    @cute.jit
    def _compute_tiles(
        self, operands: Operands, job: Value, ring: Value, tiles: Value, split_k: Value
    ) -> None:
        thread = cute.arch.thread_idx()[0]
        rows = self.rows_of(thread)
        narrowest, table = self.pipeline.column_step, ring + self.pipeline.shared_bytes
        index, step = cute.arch.block_idx()[1], Int32(0)
        # Within one loop, ptxas would keep every width's accumulators alive, and serialise WGMMA.
        for width in cutlass.range_constexpr(self.layout.tile_columns, 0, -narrowest):
            end = tiles
            if const_expr(width > narrowest):
                end = self.count_wide_tiles(operands, table, width)
            while index < end:
                tile = self._share(operands, job, ring, index, split_k)
                cute.arch.griddepcontrol_wait()
                context = self.begin_tile(operands, job, tile, rows)
                sums = self.pipeline.make_sums(width)
                self.pipeline.multiply(ring, operands.row.k, tile, step, rows, sums)
                column = tile.first_column + 2 * (thread & 3)
                self._store_tile(job, context, ring, column, sums, split_k)
                index += cute.arch.grid_dim()[1]
                step += tile.k_tile_end - tile.first_k_tile

    @cute.jit
    def _store_tile(
        self, job: Value, context: Value, ring: Value, column: Value, sums: Value, split_k: Value
    ) -> None:
        has_one_width = self.pipeline.column_step == self.layout.tile_columns
        if split_k == 1:
            octets = [_by_column(_octet(sums, octet)) for octet in range(cute.size(sums) // 4)]
            self.store_octets(job, context, column, octets)
        elif const_expr(self.layout.can_split_k and has_one_width):
            self._reduce_and_store(job, context, ring, column, sums, split_k)

    @cute.jit
    def _reduce_and_store(
        self, job: Value, context: Value, ring: Value, column: Value, sums: Value, split_k: Value
    ) -> None:
        """Add the cluster's partial sums in rank order, so that results repeat bit for bit."""
        layout = self.layout
        thread = cute.arch.thread_idx()[0]
        slots, slot_bytes = ring + 16 * thread, 16 * layout.consumer_threads
        cute.arch.barrier(barrier_id=_CONSUMER_BARRIER, number_of_threads=layout.consumer_threads)
        for octet in cutlass.range_constexpr(layout.tile_columns // 8):
            ptx.store("shared", slots + octet * slot_bytes, _octet(sums, octet))
        # Only shared memory needs releasing, which is far quicker than a releasing arrival.
        ptx.execute("fence.release.sync_restrict::shared::cta.cluster;")
        # The loading warps have exited or will, which counts as arriving.
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()

        first_owned = (cute.arch.block_idx()[0] + thread // (32 * self.warps_per_store)) % split_k
        for owned in range(first_owned, layout.tile_columns // 8, split_k):
            totals = _sum_over_cluster(slots + owned * slot_bytes, split_k)
            self.store(job, context, column + 8 * owned, _by_column(totals))
        # A CTA's shared memory must outlive its peers' reads.
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()


def _octet(sums: Value, octet: int) -> list[Value]:
    """A thread's four sums within eight columns."""
    return [sums[4 * octet + index] for index in range(4)]


def _by_column(octet: list[Value]) -> list[list[Value]]:
    return [octet[0::2], octet[1::2]]


def _sum_over_cluster(address: Value, split_k: Value) -> list[Value]:
    parts = [
        ptx.load("shared::cluster", ptx.peer_address(address, rank), 16, rank < split_k, Float32)
        for rank in range(MAX_SPLIT_K)
    ]
    return [sum(values[1:], start=values[0]) for values in zip(*parts, strict=True)]
