"""Loads, stores and conversions of float formats, named as torch does."""

from collections.abc import Sequence

from cutlass import Float32, Int32

from autotune_model.runners.kernels import ptx
from autotune_model.runners.kernels.ptx import Value

ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "float8_e4m3fn": 1}
PTX_NAME = {"bfloat16": "bf16", "float16": "f16"}


def multiply_pairs(left: Value, right: Value, dtype: str) -> Value:
    return ptx.compute(f"mul.rn.{PTX_NAME[dtype]}x2 {{$w0}}, {{$r0}}, {{$r1}};", left, Int32(right))


def pair_up(words: Sequence[Value]) -> list[Value]:
    """From eight 16-bit elements in order to pairs (i, i + 4), as NVFP4 decodes."""
    halves = (0x5410, 0x7632)
    return [ptx.permute_bytes(words[at], words[at + 2], half) for at in (0, 1) for half in halves]


def unpack(word: Value, dtype: str) -> list[Value]:
    """The elements of one 32-bit word in fp32, lowest address first."""
    if dtype == "float32":
        return [ptx.reinterpret(word, Float32)]
    if dtype == "bfloat16":
        return [ptx.reinterpret(bits, Float32) for bits in (word << 16, word & -0x10000)]
    split = "{ .reg .f16 low, high; mov.b32 {low, high}, {$r0}; cvt.f32.f16 {$w0}, "
    return [ptx.compute(f"{split}{half}; }}", word, result=Float32) for half in ("low", "high")]


def pack(values: Sequence[Value], dtype: str) -> list[Value]:
    """Round fp32 values to ``dtype`` and join them into 32-bit words."""
    if dtype == "float32":
        return [ptx.reinterpret(value, Int32) for value in values]
    if dtype == "float8_e4m3fn":
        code = (
            "{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, {$r1}, {$r0}; "
            "cvt.rn.satfinite.e4m3x2.f32 high, {$r3}, {$r2}; mov.b32 {$w0}, {low, high}; }"
        )
        return [ptx.compute(code, *values[index : index + 4]) for index in range(0, len(values), 4)]
    code = f"cvt.rn.{PTX_NAME[dtype]}x2.f32 {{$w0}}, {{$r1}}, {{$r0}};"
    return [ptx.compute(code, *values[index : index + 2]) for index in range(0, len(values), 2)]


def load_element(base: Value, index: Value, dtype: str, when: Value) -> Value:
    size_bytes = ELEMENT_BYTES[dtype]
    return unpack(ptx.load("global", base + index * size_bytes, size_bytes, when)[0], dtype)[0]


def store_element(base: Value, index: Value, value: Value, dtype: str, when: Value) -> None:
    size_bytes = ELEMENT_BYTES[dtype]
    ptx.store("global", base + index * size_bytes, pack([value] * 2, dtype)[:1], when, size_bytes)


def store_run(base: Value, index: Value, values: Sequence[Value], dtype: str, when: Value) -> None:
    """Store adjacent elements at once. ``index`` is a multiple of their number."""
    ptx.store("global", base + index * ELEMENT_BYTES[dtype], pack(values, dtype), when)
