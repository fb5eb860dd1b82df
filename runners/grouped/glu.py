"""Gated linear units as cuDNN defines them, in plain torch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from autotune_model.runners.kernels.grouped_layout import GLU_RUN
from autotune_model.runners.nvfp4 import take_rows
from autotune_model.tactics.errors import InputError


class Glu(NamedTuple):
    """``gate * sigmoid(gain * gate) * (up + offset)``, after ``gate`` and ``|up|`` are capped."""

    gain: float
    offset: float
    limit: float

    def forward(self, preactivation: Tensor) -> Tensor:
        gate, sigmoid, linear = self._terms(*_split(preactivation))
        return gate * sigmoid * linear

    def backward(self, preactivation: Tensor, gradient: Tensor) -> Tensor:
        gate, up = _split(preactivation)
        capped, sigmoid, linear = self._terms(gate, up)
        by_gate = sigmoid * (1 + self.gain * capped * (1 - sigmoid)) * linear
        by_gate = by_gate.masked_fill(gate > self.limit, 0)
        by_up = (capped * sigmoid).masked_fill(up.abs() > self.limit, 0)
        return _join(gradient * by_gate, gradient * by_up)

    def _terms(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gate = gate.clamp(max=self.limit)
        linear = up.clamp(-self.limit, self.limit) + self.offset
        return gate, torch.sigmoid(self.gain * gate), linear


# cuDNN's "geglu" is that of gpt-oss.
GLUS = {"swiglu": Glu(1.0, 0.0, math.inf), "geglu": Glu(1.702, 1.0, 7.0)}


def gate_and_up_order(n: int, alternating: bool = False) -> Tensor:
    """Indices that put a checkpoint's ``n`` features, or their biases, in the kernels' order."""
    if n % (2 * GLU_RUN):
        raise InputError(f"gate and up must have a multiple of {2 * GLU_RUN} rows in all, not {n}")
    features = torch.arange(n, device="cpu")
    return _join(features[0::2], features[1::2]) if alternating else _join(*features.chunk(2))


def interleave_gate_and_up(
    weight: Tensor, weight_scale: Tensor, *, alternating: bool = False
) -> tuple[Tensor, Tensor]:
    """Reorder a checkpoint's experts for the kernels.

    Most have all gate rows, then all up rows. For gpt-oss, whose even rows are gates and whose odd
    rows are ups, pass ``alternating=True``: the tensors cannot tell.
    """
    if weight.dim() != 3 or weight.shape[1] % (2 * GLU_RUN):
        shape = tuple(weight.shape)
        raise InputError(f"weight must be [E, N, K/2], N a multiple of {2 * GLU_RUN}, not {shape}")
    order = gate_and_up_order(weight.shape[1], alternating)
    return take_rows(weight, weight_scale, order.to(weight.device))


def _split(interleaved: Tensor) -> tuple[Tensor, Tensor]:
    runs = interleaved.unflatten(-1, (interleaved.shape[-1] // (2 * GLU_RUN), 2, GLU_RUN))
    return runs[..., 0, :].flatten(-2), runs[..., 1, :].flatten(-2)


def _join(gate: Tensor, up: Tensor) -> Tensor:
    runs = [half.unflatten(-1, (half.shape[-1] // GLU_RUN, GLU_RUN)) for half in (gate, up)]
    return torch.stack(runs, dim=-2).flatten(-3)
