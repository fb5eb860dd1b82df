"""Bringing the operand that WGMMA reads from shared memory into 16 bits, and into order.

A dot product does not care in which order K is walked. So the row operand is multiplied in the
order in which it decodes most cheaply, and needs no repacking; this operand is permuted to match.
A "word" is eight elements, and its pair ``i`` is elements ``i`` and ``i + 4``. Within a chunk, quad
lane ``t`` of a multiplying warp holds words ``4t`` to ``4t + 3`` of its row. Here, 16-byte unit
``4w + i`` therefore holds pair ``i`` of words ``w``, ``4 + w``, ``8 + w`` and ``12 + w``.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from autotune_model.runners.kernels import floats, nvfp4_bits, ptx
from autotune_model.runners.kernels.fused_layout import CHUNK_K
from autotune_model.runners.kernels.ptx import Value

_UNITS_PER_CHUNK = 16
_THREADS = 256
_ROWS_PER_THREAD = 4


class Matrix(NamedTuple):
    """Addresses of a matrix, or of a batch of NVFP4 ones, one after another."""

    values: Value
    scales: Value  # Unused in 16 bits.
    rows: Value  # Of one batch entry.
    k: Value
    # In 16 bits, row i may be row picks[i] of the stored ones. Zero if it is row i.
    picks: Value = None
    stored_rows: Value = None


def batch_entry(packed: Matrix, index: Value) -> Matrix:
    value_bytes = Int64(packed.rows) * (packed.k >> 1)
    scale_tiles = Int64((packed.rows + 127) >> 7) * nvfp4_bits.scale_tiles_per_row(packed.k)
    return packed._replace(
        values=packed.values + value_bytes * index,
        scales=packed.scales + scale_tiles * nvfp4_bits.SCALE_TILE_BYTES * index,
    )


class ColumnFormat(ABC):
    """A "task" is one lane's four units of one row and chunk."""

    mma_dtype: str
    # How many times too small the products come out. Alpha makes up for it.
    sum_shortfall: float
    registers_per_task: int

    @abstractmethod
    def task_of(self, lane: Value) -> tuple[Value, Value]:
        """Which of eight rows a lane takes, and which ``w``."""

    @abstractmethod
    def entry(self, matrix: Matrix, index: Value) -> Matrix: ...

    def stored_row(self, matrix: Matrix, row: Value, when: Value) -> Value:
        return row

    @abstractmethod
    def load_task(
        self, matrix: Matrix, row: Value, chunk: Value, word: Value, when: Value
    ) -> list[Value]: ...

    @abstractmethod
    def task_units(
        self, loaded: list[Value], k: Value, chunk: Value, word: Value
    ) -> list[list[Value]]:
        """Units ``4 * word`` to ``4 * word + 3``, which are zero past the row's end."""

    @abstractmethod
    def load_unit(self, matrix: Matrix, row: Value, unit: Value, when: Value) -> list[Value]:
        """For threads that make one unit each. A quad makes those of a task."""

    @abstractmethod
    def unit(self, loaded: list[Value], k: Value, unit: Value) -> list[Value]: ...

    def predecode(self, matrix: Matrix, batch: Value, decoded: Value, stream: Value) -> None:
        """Write the whole operand out, with K padded by zeros to whole chunks."""
        units_per_row = cute.ceil_div(matrix.k, CHUNK_K) * _UNITS_PER_CHUNK
        tasks = cute.ceil_div(matrix.rows, _ROWS_PER_THREAD) * units_per_row
        self._predecode_kernel(matrix, decoded, units_per_row).launch(
            grid=(cute.ceil_div(tasks, _THREADS), batch, 1),
            block=(_THREADS, 1, 1),
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def _predecode_kernel(self, matrix: Matrix, decoded: Int64, units_per_row: Int32) -> None:
        cute.arch.griddepcontrol_launch_dependents()
        block, entry, _ = cute.arch.block_idx()
        task = block * _THREADS + cute.arch.thread_idx()[0]
        # One unit a thread keeps the stores contiguous.
        first_row, unit = task // units_per_row * _ROWS_PER_THREAD, task % units_per_row
        source = self.entry(matrix, entry)
        cute.arch.griddepcontrol_wait()

        steps = range(_ROWS_PER_THREAD)
        inside = [first_row + step < matrix.rows for step in steps]
        rows = [self.stored_row(source, first_row + step, inside[step]) for step in steps]
        loads = [self.load_unit(source, rows[step], unit, inside[step]) for step in steps]
        for step in cutlass.range_constexpr(_ROWS_PER_THREAD):
            index = (Int64(entry) * matrix.rows + (first_row + step)) * units_per_row + unit
            words = self.unit(loads[step], matrix.k, unit)
            ptx.store("global", decoded + 16 * index, words, inside[step])


class Nvfp4Columns(ColumnFormat):
    mma_dtype = "float16"
    sum_shortfall = nvfp4_bits.DECODED_SHORTFALL**2
    registers_per_task = 6

    def task_of(self, lane: Value) -> tuple[Value, Value]:
        return lane & 7, lane >> 3

    def entry(self, matrix: Matrix, index: Value) -> Matrix:
        return batch_entry(matrix, index)

    def load_task(
        self, matrix: Matrix, row: Value, chunk: Value, word: Value, when: Value
    ) -> list[Value]:
        """Four words, then two of scales."""
        blocks_left = cutlass.select_(when, (matrix.k >> 4) - 8 * chunk, Int32(0))
        first = matrix.values + Int64(row) * (matrix.k >> 1) + (chunk * (CHUNK_K // 2) + 4 * word)
        scales = nvfp4_bits.scale_address(matrix.scales, row, 8 * chunk, matrix.k)
        words = [
            ptx.load("global", first + 16 * lane, 4, 2 * lane + (word >> 1) < blocks_left)[0]
            for lane in range(4)
        ]
        for tile in range(2):
            address = scales + tile * nvfp4_bits.SCALE_TILE_BYTES
            words += ptx.load("global", address, 4, 4 * tile < blocks_left)
        return words

    def task_units(
        self, loaded: list[Value], k: Value, chunk: Value, word: Value
    ) -> list[list[Value]]:
        multipliers = []
        for tile, scales in enumerate(loaded[4:]):
            # Padding may hold NaN, which a zero value would not cancel.
            scales = scales & ptx.low_bytes_mask((k >> 4) - 8 * chunk - 4 * tile)
            pair = ptx.permute_bytes(scales, 0, 0x20 + 0x11 * (word >> 1))
            multipliers += nvfp4_bits.scales_to_multipliers(pair, self.mma_dtype)
        decoded = [
            nvfp4_bits.decode_word(*pair, self.mma_dtype)
            for pair in zip(loaded[:4], multipliers, strict=True)
        ]
        return [list(unit) for unit in zip(*decoded, strict=True)]

    def load_unit(self, matrix: Matrix, row: Value, unit: Value, when: Value) -> list[Value]:
        return self.load_task(matrix, row, unit >> 4, (unit >> 2) & 3, when)

    def unit(self, loaded: list[Value], k: Value, unit: Value) -> list[Value]:
        # The shift makes this unit's pair the first.
        shifted = [value >> (4 * (unit & 3)) for value in loaded[:4]] + loaded[4:]
        return self.task_units(shifted, k, unit >> 4, (unit >> 2) & 3)[0]


class HalfColumns(ColumnFormat):
    """bf16 or fp16, whose bits are only moved. They come in no batches."""

    sum_shortfall = nvfp4_bits.DECODED_SHORTFALL
    registers_per_task = 16

    def __init__(self, dtype: str) -> None:
        self.mma_dtype = dtype

    def task_of(self, lane: Value) -> tuple[Value, Value]:
        # Eight lanes then read whole sectors, and write to different banks.
        return (lane >> 1) & 7, (lane & 1) + 2 * (lane >> 4)

    def entry(self, matrix: Matrix, index: Value) -> Matrix:
        return matrix

    def stored_row(self, matrix: Matrix, row: Value, when: Value) -> Value:
        if matrix.picks is None:
            return row
        is_picked = matrix.picks != 0
        pick = ptx.load("global", matrix.picks + 4 * Int64(row), 4, when & is_picked)[0]
        pick = cutlass.max(cutlass.min(pick, matrix.stored_rows - 1), 0)
        return cutlass.select_(is_picked, pick, row)

    def load_task(
        self, matrix: Matrix, row: Value, chunk: Value, word: Value, when: Value
    ) -> list[Value]:
        first = chunk * CHUNK_K + 8 * word
        left = cutlass.select_(when, matrix.k - first, Int32(0))
        address = matrix.values + 2 * (Int64(row) * matrix.k + first)
        return [
            value
            for at in range(0, CHUNK_K, 32)
            for value in ptx.load("global", address + 2 * at, 16, at < left)
        ]

    def task_units(
        self, loaded: list[Value], k: Value, chunk: Value, word: Value
    ) -> list[list[Value]]:
        pairs = [floats.pair_up(loaded[at : at + 4]) for at in range(0, 16, 4)]
        return [list(unit) for unit in zip(*pairs, strict=True)]

    def load_unit(self, matrix: Matrix, row: Value, unit: Value, when: Value) -> list[Value]:
        """One of the task's four words."""
        first = 8 * ((unit & -16) + 4 * (unit & 3) + ((unit >> 2) & 3))
        address = matrix.values + 2 * (Int64(row) * matrix.k + first)
        return ptx.load("global", address, 16, when & (first < matrix.k))

    def unit(self, loaded: list[Value], k: Value, unit: Value) -> list[Value]:
        """The quad transposes its words' pairs."""
        pairs = floats.pair_up(loaded)
        for distance in (1, 2):
            is_upper = (unit & distance) != 0
            for low in (0, 3 - distance):
                high = low + distance
                sent = cutlass.select_(is_upper, pairs[low], pairs[high])
                got = cute.arch.shuffle_sync_bfly(sent, distance)
                pairs[low] = cutlass.select_(is_upper, got, pairs[low])
                pairs[high] = cutlass.select_(is_upper, pairs[high], got)
        return pairs


def column_format(dtype: str) -> ColumnFormat:
    return Nvfp4Columns() if dtype == "nvfp4" else HalfColumns(dtype)
