"""NVFP4 in registers. A word holds eight E2M1 codes, and two words share one E4M3 scale."""

from collections.abc import Sequence

import cutlass
from cutlass import Float32, Int32, Int64

from autotune_model.runners.kernels import floats, ptx
from autotune_model.runners.kernels.ptx import Value

# A scale tile covers 128 rows and four blocks.
SCALE_TILE_BYTES = 512

# A code moved into fp16's bit fields is its value times 2**-14. Scales are raised by 2**7, the
# most that keeps 448 finite, so decoded elements are exact and this much too small.
DECODED_SHORTFALL = 128.0
_HALF_PAIR_OF_128 = 0x58005800

# Twice the magnitudes of E2M1, a byte each.
_DOUBLED_MAGNITUDES = (0x03020100, 0x0C080604)
LARGEST_DOUBLED = 12


def scale_row_offset(row: Value) -> Value:
    """Of a row's four scales within their tile."""
    return (row & 31) * 16 + ((row >> 5) & 3) * 4


def scale_tiles_per_row(k: Value) -> Value:
    return (k + 63) >> 6


def scale_address(scales: Value, row: Value, block: Value, k: Value) -> Value:
    tile = Int64(row >> 7) * scale_tiles_per_row(k) + (block >> 2)
    return scales + tile * SCALE_TILE_BYTES + (scale_row_offset(row) + (block & 3))


def _scale_pair_to_halves(two_scales: Value) -> Value:
    return ptx.compute(
        "{ .reg .b16 pair; cvt.u16.u32 pair, {$r0}; cvt.rn.f16x2.e4m3x2 {$w0}, pair; }", two_scales
    )


def scales_to_floats(two_scales: Value) -> list[Value]:
    """The two E4M3 values in the low bytes, in fp32."""
    return floats.unpack(_scale_pair_to_halves(two_scales), "float16")


def scales_to_multipliers(two_scales: Value) -> list[Value]:
    """The two E4M3 values in the low bytes, each as ``decode_word`` takes it."""
    halves = floats.multiply_half_pairs(_scale_pair_to_halves(two_scales), _HALF_PAIR_OF_128)
    split = "{ .reg .b16 low, high; mov.b32 {low, high}, {$r0}; mov.b32 {$w0}, "
    return [ptx.compute(f"{split}{{{half}, {half}}}; }}", halves) for half in ("low", "high")]


def decode_word(word: Value, multiplier: Value) -> list[Value]:
    """Four fp16 pairs, of elements (i, i + 4), each DECODED_SHORTFALL times too small."""
    # Each byte becomes the top of an fp16: the sign in bit 7 and the magnitude in bits 3 to 1.
    even = ptx.select_bits(0x80808080, word << 4, word << 1)
    odd = ptx.select_bits(0x80808080, word, word >> 3)
    fields = Int32(0x8E008E00 - (1 << 32))
    pairs = (even << 8, odd << 8, even, odd)
    return [floats.multiply_half_pairs(pair & fields, multiplier) for pair in pairs]


def decode_word_to_floats(word: Value, scale: Value) -> list[Value]:
    """The true values of a word's eight elements, in order, in fp32."""
    pairs = [
        floats.unpack(floats.multiply_half_pairs(pair, _HALF_PAIR_OF_128), "float16")
        for pair in decode_word(word, scales_to_multipliers(scale)[0])
    ]
    return [pair[half] for half in range(2) for pair in pairs]


def decode_word_to_bytes(word: Value, bias: int) -> list[Value]:
    """Two words of four bytes, in order: twice each element's unscaled value, plus ``bias``."""
    # A selector with its top bit set yields the sign of the table's byte, which is zero. So one
    # look-up keeps the positive codes, and another with the signs flipped keeps the negative.
    flipped = word ^ ptx.every_byte(0x88)
    return [
        ptx.permute_bytes(*_DOUBLED_MAGNITUDES, word >> shift)
        - ptx.permute_bytes(*_DOUBLED_MAGNITUDES, flipped >> shift)
        + ptx.every_byte(bias)
        for shift in (0, 16)
    ]


def largest_magnitude(values: Sequence[Value]) -> Value:
    """NaN if any value is, so that the block's scale carries it on."""
    largest = Float32(0.0)
    for value in values:
        code = "{ .reg .f32 a; abs.f32 a, {$r1}; max.NaN.f32 {$w0}, {$r0}, a; }"
        largest = ptx.compute(code, largest, value, result=Float32)
    return largest


def encode_scale(block_magnitude: Value, global_scale: Value) -> Value:
    """A block's E4M3 scale, rounded to nearest and saturating, in the low byte."""
    return ptx.compute(
        "{ .reg .b16 pair; cvt.rn.satfinite.e4m3x2.f32 pair, 0f00000000, {$r0}; "
        "cvt.u32.u16 {$w0}, pair; }",
        block_magnitude / 6.0 * global_scale,
    )


def encode_elements(values: Sequence[Value], global_scale: Value, scale: Value) -> Value:
    """Pack up to eight fp32 values of one block as E2M1, rounded to even and saturating."""
    divisor = scales_to_floats(scale)[0]
    reciprocal = 1.0 / divisor
    word = Int32(0)
    for value in reversed(values):
        scaled = value * global_scale
        # One Newton step makes the quotient a true division's, which matters at ties.
        estimate = scaled * reciprocal
        quotient = ptx.fma(ptx.fma(-estimate, divisor, scaled), reciprocal, estimate)
        sign = ptx.reinterpret(scaled, Int32)
        signed = ptx.compute("shf.l.wrap.b32 {$w0}, {$r0}, {$r1}, 1;", sign, word)
        word = signed * 8 + _encode_magnitude(quotient)
    return cutlass.select_(divisor > 0.0, word, Int32(0))


def _encode_magnitude(value: Value) -> Value:
    """The code is the least of 2x, x + 2, and x / 2 + 4 held within 6 to 7, each rounded to even.

    A denormal's bits are an integer, so the float units do the rounding. They are twice as wide as
    the integer units, and this kernel would otherwise not keep up with an H200's memory.
    """
    return ptx.compute(
        "{ .reg .f32 x, short; .reg .b32 low, middle, high; abs.f32 x, {$r0}; "
        "mul.rn.f32 low, x, 0f00000002; fma.rn.f32 middle, x, 0f00000001, 0f00000002; "
        "fma.rn.sat.f32 short, x, 0fBF000000, 0f40400000; "
        "fma.rn.f32 high, short, 0f80000001, 0f00000007; "
        "min.s32 low, low, middle; min.s32 {$w0}, low, high; }",
        value,
    )
