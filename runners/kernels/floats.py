"""Loads, stores and conversions of the 16-bit and 32-bit float formats, named as torch does."""

from collections.abc import Sequence

from cutlass import Float32, Int32

from autotune_model.runners.kernels import ptx
from autotune_model.runners.kernels.ptx import Value

ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_PTX_NAME = {"bfloat16": "bf16", "float16": "f16"}


def multiply_half_pairs(left: Value, right: Value) -> Value:
    return ptx.compute("mul.rn.f16x2 {$w0}, {$r0}, {$r1};", left, Int32(right))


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
    code = f"cvt.rn.{_PTX_NAME[dtype]}x2.f32 {{$w0}}, {{$r1}}, {{$r0}};"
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
