"""Single PTX instructions on plain integer addresses: 64 bits for global memory, 32 for shared."""

from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32

# A value known only on the GPU. The DSL's types carry no annotations to check against.
Value = Any

_VECTOR_SUFFIX = {1: "", 2: ".v2", 4: ".v4"}


def compute(code: str, *operands: Value, result: Any = Int32) -> Value:
    """An instruction with one result and no side effect, which the compiler may move or drop."""
    return cute.arch.inline_ptx(
        code, write_only_types=[result], read_only_args=list(operands), has_side_effects=False
    )


def execute(code: str, *operands: Value, when: Value = None) -> None:
    if when is not None:
        # The DSL's own predicate gives invalid PTX whenever the compiler finds it constant.
        code = f"{{ .reg .pred p; setp.ne.b32 p, {{$r{len(operands)}}}, 0; @p {code} }}"
        operands = (*operands, Int32(when))
    cute.arch.inline_ptx(code, read_only_args=list(operands))


def _registers(kind: str, count: int, first: int = 0) -> str:
    names = ", ".join(f"{{${kind}{first + index}}}" for index in range(count))
    return names if count == 1 else f"{{ {names} }}"


def load(
    space: str, address: Value, size_bytes: int, when: Value = None, dtype: Any = Int32
) -> list[Value]:
    """The 32-bit words at an aligned address, or zeros unless ``when``. Short loads zero-extend."""
    count = max(size_bytes // 4, 1)
    width = f"u{8 * size_bytes}" if size_bytes < 4 else "b32"
    code = f"ld.{space}{_VECTOR_SUFFIX[count]}.{width} {_registers('w', count)}, [{{$r0}}];"
    operands = [address]
    if when is not None:
        # The address is copied first: the compiler may give a result the same register.
        bits = address.width
        zeros = " ".join(f"mov.b32 {{$w{index}}}, 0;" for index in range(count))
        code = (
            f"{{ .reg .pred p; .reg .b{bits} a; mov.b{bits} a, {{$r0}}; setp.ne.b32 p, {{$r1}}, 0; "
            f"{zeros} @p {code.replace('{$r0}', 'a')} }}"
        )
        operands.append(Int32(when))
    words = cute.arch.inline_ptx(code, write_only_types=[dtype] * count, read_only_args=operands)
    return [words] if count == 1 else list(words)


def store(
    space: str, address: Value, words: Sequence[Value], when: Value = None, word_bytes: int = 4
) -> None:
    """Store 32-bit words at an aligned address; with ``word_bytes``, the low bytes of one."""
    vector = _VECTOR_SUFFIX[len(words)]
    code = f"st.{space}{vector}.b{8 * word_bytes} [{{$r0}}], {_registers('r', len(words), 1)};"
    execute(code, address, *words, when=when)


def prefetch_l2(address: Value, when: Value) -> None:
    execute("prefetch.global.L2 [{$r0}];", address, when=when)


def every_byte(byte: int) -> Value:
    return Int32(int.from_bytes(bytes([byte] * 4), "little", signed=True))


def permute_bytes(low: Value, high: Value, selector: Value) -> Value:
    return compute("prmt.b32 {$w0}, {$r0}, {$r1}, {$r2};", Int32(low), Int32(high), Int32(selector))


def select_bits(mask: int, where_set: Value, where_clear: Value) -> Value:
    return compute(f"lop3.b32 {{$w0}}, {{$r0}}, {{$r1}}, {mask:#x}, 0xE4;", where_set, where_clear)


def low_bytes_mask(count: Value) -> Value:
    """Ones in the low ``count`` bytes, for any count from negative to past four."""
    return compute("{ .reg .b32 n; max.s32 n, {$r0}, 0; bmsk.clamp.b32 {$w0}, 0, n; }", count * 8)


def dot_bytes(left: Value, right: Value, addend: Value) -> Value:
    return compute("dp4a.s32.s32 {$w0}, {$r0}, {$r1}, {$r2};", left, Int32(right), Int32(addend))


def fma(left: Value, right: Value, addend: Value) -> Value:
    operands = (Float32(value) for value in (left, right, addend))
    return compute("fma.rn.f32 {$w0}, {$r0}, {$r1}, {$r2};", *operands, result=Float32)


def reinterpret(value: Value, dtype: Any) -> Value:
    return compute("mov.b32 {$w0}, {$r0};", value, result=dtype)


def peer_address(address: Value, cluster_rank: Value) -> Value:
    """The same place in the shared memory of another CTA of this cluster."""
    return compute("mapa.shared::cluster.u32 {$w0}, {$r0}, {$r1};", address, Int32(cluster_rank))
