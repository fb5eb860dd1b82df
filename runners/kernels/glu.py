"""``gate * sigmoid(gain * gate) * (up + offset)`` on clamped inputs, and its derivatives.

The constants are run-time values, so SwiGLU and GeGLU share a kernel.
"""

import math
from typing import NamedTuple

import cutlass
from cutlass import Float32

from autotune_model.runners.kernels import ptx
from autotune_model.runners.kernels.ptx import Value


class Glu(NamedTuple):
    gain: Value
    offset: Value
    limit: Value


def _at_most(value: Value, limit: Value) -> Value:
    return ptx.compute("min.NaN.f32 {$w0}, {$r0}, {$r1};", value, limit, result=Float32)


def _terms(glu: Glu, gate: Value, up: Value) -> tuple[Value, Value, Value]:
    """The clamped gate, its sigmoid, and the linear factor."""
    gate = _at_most(gate, glu.limit)
    code = (
        "{ .reg .f32 e; ex2.approx.ftz.f32 e, {$r0}; add.f32 e, e, 0f3F800000; "
        "rcp.approx.ftz.f32 {$w0}, e; }"
    )
    sigmoid = ptx.compute(code, gate * (glu.gain * -math.log2(math.e)), result=Float32)
    return gate, sigmoid, glu.offset - _at_most(-_at_most(up, glu.limit), glu.limit)


def forward(glu: Glu, gate: Value, up: Value) -> Value:
    gate, sigmoid, linear = _terms(glu, gate, up)
    return gate * sigmoid * linear


def derivatives(glu: Glu, gate: Value, up: Value) -> tuple[Value, Value]:
    """By the gate, and by up."""
    clamped, sigmoid, linear = _terms(glu, gate, up)
    by_gate = sigmoid * ptx.fma(glu.gain * clamped, 1.0 - sigmoid, 1.0) * linear
    return (
        cutlass.select_(gate > glu.limit, Float32(0.0), by_gate),
        cutlass.select_((up > glu.limit) | (-up > glu.limit), Float32(0.0), clamped * sigmoid),
    )
