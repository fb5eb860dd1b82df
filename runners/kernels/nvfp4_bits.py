"""NVFP4 in registers. A word holds eight E2M1 codes, and two words share one E4M3 scale."""

from collections.abc import Sequence

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from autotune_model.runners.kernels import floats, ptx
from autotune_model.runners.kernels.ptx import Value

# A scale tile covers 128 rows and four blocks.
SCALE_TILE_BYTES = 512

# A code moved into fp16's bit fields is its value times 2**-14, and in bf16's times 2**-126. Scales
# are raised by 2**7 or 2**119, the most that keeps 448 finite, so decoded elements are exact and
# this much too small.
DECODED_SHORTFALL = 128.0
_RAISING_PAIRS = {"float16": 0x58005800, "bfloat16": 0x7B007B00}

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


def raise_scales(two_scales: Value, dtype: str) -> Value:
    """The two E4M3 values in the low bytes, as a pair in ``dtype`` for ``split_scales``."""
    halves = _scale_pair_to_halves(two_scales)
    if dtype == "bfloat16":
        (halves,) = floats.pack(floats.unpack(halves, "float16"), dtype)
    return floats.multiply_pairs(halves, _RAISING_PAIRS[dtype], dtype)


def split_scales(raised: Value) -> list[Value]:
    split = "{ .reg .b16 low, high; mov.b32 {low, high}, {$r0}; mov.b32 {$w0}, "
    return [ptx.compute(f"{split}{{{half}, {half}}}; }}", raised) for half in ("low", "high")]


def scales_to_multipliers(two_scales: Value, dtype: str) -> list[Value]:
    """The two E4M3 values in the low bytes, each as ``decode_word`` takes it."""
    return split_scales(raise_scales(two_scales, dtype))


def regroup(words: Sequence[Value], byte: Value) -> list[Value]:
    """Of eight words, one byte each, as two words whose pairs (i, i + 4) are those bytes."""
    selector = 0x40 + 0x11 * byte
    twos = [ptx.permute_bytes(words[at], words[at + 2], selector) for at in (0, 1, 4, 5)]
    even, odd = (ptx.permute_bytes(twos[at], twos[at + 2], 0x5410) for at in (0, 1))
    firsts = ptx.select_bits(0x0F0F0F0F, even, odd << 4)
    seconds = ptx.select_bits(0x0F0F0F0F, even >> 4, odd)
    return [ptx.permute_bytes(firsts, seconds, half) for half in (0x5410, 0x7632)]


def decode_word(word: Value, multiplier: Value, dtype: str, later: Value = None) -> list[Value]:
    """Four pairs in ``dtype``, of elements (i, i + 4), each DECODED_SHORTFALL times too small.

    The last two pairs of a regrouped word are of another block, whose multiplier is ``later``.
    """
    if dtype == "float16":
        # Each byte becomes the top of an fp16: the sign in bit 7 and the magnitude in bits 3 to 1.
        even = ptx.select_bits(0x80808080, word << 4, word << 1)
        odd = ptx.select_bits(0x80808080, word, word >> 3)
        pairs, fields = (even << 8, odd << 8, even, odd), 0x8E008E00
    else:
        # The sign goes to bit 15 and the magnitude to bits 8 to 6, and a second code 4 bits lower.
        low = ptx.select_bits(0x88008800, word << 8, word << 2)
        high = ptx.select_bits(0x88008800, word, word >> 6)
        pairs, fields = (low << 4, low, high << 4, high), 0x81C081C0
    mask = Int32(fields - (1 << 32))
    factors = 2 * [multiplier] + 2 * [multiplier if later is None else later]
    return [
        floats.multiply_pairs(pair & mask, by, dtype)
        for pair, by in zip(pairs, factors, strict=True)
    ]


def decode_word_to_floats(word: Value, scale: Value) -> list[Value]:
    """The true values of a word's eight elements, in order, in fp32."""
    dtype = "float16"
    pairs = [
        floats.unpack(floats.multiply_pairs(pair, _RAISING_PAIRS[dtype], dtype), dtype)
        for pair in decode_word(word, scales_to_multipliers(scale, dtype)[0], dtype)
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


def largest_in_warp(magnitude: Value) -> Value:
    """Its bits. Those of magnitudes sort as integers, with NaN last."""
    code = "redux.sync.max.u32 {$w0}, {$r0}, 0xffffffff;"
    bits = ptx.reinterpret(magnitude, Int32)
    return cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=[bits])


def largest_in_cta(magnitude: Value, threads: int) -> Value:
    """The same, through four bytes of shared memory for each warp."""
    warp, lane = cute.arch.thread_idx()[0] >> 5, cute.arch.lane_idx()
    of_warps = Int32(cute.arch.get_dyn_smem(Float32).toint())
    ptx.store("shared", of_warps + 4 * warp, [largest_in_warp(magnitude)], lane == 0)
    cute.arch.sync_threads()
    return largest_in_warp(ptx.load("shared", of_warps + 4 * lane, 4, lane < threads // 32)[0])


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
