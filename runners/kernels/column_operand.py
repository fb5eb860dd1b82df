"""Decoding the operand that WGMMA reads from shared memory.

A dot product does not care in which order K is walked. So the row operand is multiplied in the
order in which it decodes most cheaply, and needs no repacking; this operand is permuted to match.
Within a chunk, quad lane ``t`` of a multiplying warp holds words ``4t`` to ``4t + 3`` of its row.
Here, 16-byte unit ``4w + i`` therefore holds pair ``i`` of words ``w``, ``4 + w``, ``8 + w`` and
``12 + w``.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from autotune_model.runners.kernels import nvfp4_bits, ptx
from autotune_model.runners.kernels.fused_layout import CHUNK_K
from autotune_model.runners.kernels.ptx import Value

_UNITS_PER_CHUNK = 16
_THREADS = 256
_ROWS_PER_THREAD = 4


class Packed(NamedTuple):
    """Addresses of an NVFP4 matrix, or of a batch of them one after another."""

    values: Value
    scales: Value
    rows: Value  # Of one batch entry.
    k: Value


def batch_entry(packed: Packed, index: Value) -> Packed:
    value_bytes = Int64(packed.rows) * (packed.k >> 1)
    scale_tiles = Int64((packed.rows + 127) >> 7) * nvfp4_bits.scale_tiles_per_row(packed.k)
    return packed._replace(
        values=packed.values + value_bytes * index,
        scales=packed.scales + scale_tiles * nvfp4_bits.SCALE_TILE_BYTES * index,
    )


def load_words(packed: Packed, row: Value, chunk: Value, word: Value, when: Value) -> list[Value]:
    """Word ``word`` of each quad lane's share of a chunk, then two words of scales."""
    blocks_left = cutlass.select_(when, (packed.k >> 4) - 8 * chunk, Int32(0))
    first = packed.values + Int64(row) * (packed.k >> 1) + (chunk * (CHUNK_K // 2) + 4 * word)
    scales = nvfp4_bits.scale_address(packed.scales, row, 8 * chunk, packed.k)
    words = [
        ptx.load("global", first + 16 * lane, 4, 2 * lane + (word >> 1) < blocks_left)[0]
        for lane in range(4)
    ]
    return words + [
        ptx.load("global", scales + tile * nvfp4_bits.SCALE_TILE_BYTES, 4, 4 * tile < blocks_left)[
            0
        ]
        for tile in range(2)
    ]


def decode_units(loaded: list[Value], k: Value, chunk: Value, word: Value) -> list[list[Value]]:
    """Units ``4 * word`` to ``4 * word + 3``, from what ``load_words`` gave."""
    multipliers = []
    for tile, scales in enumerate(loaded[4:]):
        # Padding may hold NaN, which a zero value would not cancel.
        scales = scales & ptx.low_bytes_mask((k >> 4) - 8 * chunk - 4 * tile)
        pair = ptx.permute_bytes(scales, 0, 0x20 + 0x11 * (word >> 1))
        multipliers += nvfp4_bits.scales_to_multipliers(pair)
    decoded = [nvfp4_bits.decode_word(*pair) for pair in zip(loaded[:4], multipliers, strict=True)]
    return [list(unit) for unit in zip(*decoded, strict=True)]


@cute.kernel
def _predecode_kernel(packed: Packed, decoded: Int64, units_per_row: Int32) -> None:
    cute.arch.griddepcontrol_launch_dependents()
    block, entry, _ = cute.arch.block_idx()
    task = block * _THREADS + cute.arch.thread_idx()[0]
    first_row, unit = task // units_per_row * _ROWS_PER_THREAD, task % units_per_row
    chunk, word = unit >> 4, (unit >> 2) & 3
    source = batch_entry(packed, entry)
    cute.arch.griddepcontrol_wait()

    rows = [first_row + step for step in range(_ROWS_PER_THREAD)]
    loads = [load_words(source, row, chunk, word, row < packed.rows) for row in rows]
    for step in cutlass.range_constexpr(_ROWS_PER_THREAD):
        # One unit a thread keeps the stores contiguous. The shift makes its pair the first.
        shifted = [value >> (4 * (unit & 3)) for value in loads[step][:4]] + loads[step][4:]
        index = (Int64(entry) * packed.rows + rows[step]) * units_per_row + unit
        units = decode_units(shifted, packed.k, chunk, word)
        ptx.store("global", decoded + 16 * index, units[0], rows[step] < packed.rows)


def predecode(packed: Packed, batch: Value, decoded: Value, stream: Value) -> None:
    """Write the operand in fp16, permuted, with K padded by zeros to whole chunks."""
    units_per_row = cute.ceil_div(packed.k, CHUNK_K) * _UNITS_PER_CHUNK
    tasks = cute.ceil_div(packed.rows, _ROWS_PER_THREAD) * units_per_row
    _predecode_kernel(packed, decoded, units_per_row).launch(
        grid=(cute.ceil_div(tasks, _THREADS), batch, 1),
        block=(_THREADS, 1, 1),
        stream=stream,
        use_pdl=True,
    )
