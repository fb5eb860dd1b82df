"""The order in which persistent CTAs walk the tiles of one product."""

import cutlass
from cutlass import Int32, Uint32

from autotune_model.runners.kernels.ptx import Value

# Column tiles that concurrent CTAs share, so that both operands are reread from L2.
_BAND_TILES = 8


def divide(dividend: Value, divisor: Value) -> tuple[Value, Value]:
    # Unsigned, because Python's rounding towards minus infinity costs extra instructions.
    quotient = Int32(Uint32(dividend) // Uint32(divisor))
    return quotient, dividend - quotient * divisor


def row_and_column(index: Value, row_tiles: Value, column_tiles: Value) -> tuple[Value, Value]:
    band, index = divide(index, row_tiles * _BAND_TILES)
    row, column = divide(index, cutlass.min(column_tiles - band * _BAND_TILES, _BAND_TILES))
    return row, band * _BAND_TILES + column
