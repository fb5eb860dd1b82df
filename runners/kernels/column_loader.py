"""A loading warp brings a stage of the column operand into shared memory through its registers."""

from itertools import product
from typing import NamedTuple

import cutlass.cute as cute

from autotune_model.runners.kernels import ptx
from autotune_model.runners.kernels.column_operand import ColumnFormat, Matrix
from autotune_model.runners.kernels.fused_layout import CHUNK_K, FusedLayout
from autotune_model.runners.kernels.ptx import Value


class Column(NamedTuple):
    """One that a lane brings into every stage of a tile."""

    stored_row: Value
    is_inside: Value


class ColumnLoader:
    """Holds compile-time facts only. It has no tasks where TMA copies the columns."""

    def __init__(self, layout: FusedLayout, columns: ColumnFormat) -> None:
        self.layout = layout
        self.columns = columns
        self.octets = range(0 if layout.copies_columns else layout.tile_columns // 8)
        self.chunks = layout.tile_k // CHUNK_K
        self.tasks = list(product(self.octets, range(self.chunks)))
        # A thread has 80 registers where 768 share an SM, and otherwise 128 or more.
        is_crowded = layout.threads * layout.ctas_per_sm > 512
        self.tasks_in_flight = (36 if is_crowded else 80) // columns.registers_per_task

    def own_columns(self, matrix: Matrix, first_column: Value, end: Value) -> list[Column]:
        first = first_column + self.columns.task_of(cute.arch.lane_idx())[0]
        rows = [first + 8 * octet for octet in self.octets]
        return [Column(self.columns.stored_row(matrix, row, row < end), row < end) for row in rows]

    def start(self, matrix: Matrix, own: list[Column], k_tile: Value) -> list[list[Value]]:
        """Load the first tasks, which can be done before the stage is free."""
        tasks = self.tasks[: self.tasks_in_flight]
        return [self._load(matrix, own[octet], k_tile, chunk) for octet, chunk in tasks]

    def finish(
        self, target: Value, matrix: Matrix, own: list[Column], k_tile: Value, started: list[Value]
    ) -> None:
        """Each task that is stored makes room to load another."""
        index, word = self.columns.task_of(cute.arch.lane_idx())
        loaded, waiting = list(started), self.tasks[len(started) :]
        for octet, chunk in self.tasks:
            place = k_tile * self.chunks + chunk
            units = self.columns.task_units(loaded.pop(0), matrix.k, place, word)
            row = (2 * chunk + (word >> 1)) * self.layout.tile_columns + 8 * octet + index
            for pair, unit in enumerate(units):
                offset = 128 * row + 16 * ((4 * (word & 1) + pair) ^ index)
                ptx.store("shared", target + offset, unit)
            if waiting:
                next_octet, next_chunk = waiting.pop(0)
                loaded.append(self._load(matrix, own[next_octet], k_tile, next_chunk))

    def _load(self, matrix: Matrix, column: Column, k_tile: Value, chunk: int) -> list[Value]:
        word = self.columns.task_of(cute.arch.lane_idx())[1]
        place = k_tile * self.chunks + chunk
        return self.columns.load_task(matrix, column.stored_row, place, word, column.is_inside)
