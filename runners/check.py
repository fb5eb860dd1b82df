"""Is a GEMM's output right? A random projection answers for 1/64 of a reference GEMM's work.

With R a matrix of random signs, ``out @ R`` must equal ``act @ (weight.T @ R)``. Each row of each
512 columns is judged alone, so one wrong element is not drowned by the rest. It is all plain
torch in float64, and shares no code with any kernel.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import pad

from autotune_model.runners.nvfp4 import Operands, dequantize, scale_bytes

SEGMENT_COLUMNS = 512
PROJECTIONS = 8
SLAB_ELEMENTS = 1 << 24  # Converted to float64 at a time.

# Tensor cores truncate as they sum in fp32: an error that grows with K, relative to the result,
# and one relative to the terms, which is what remains when they cancel.
_DRIFT_PER_TERM = 2.0**-26
_CANCELLATION_ERROR = 2.0**-20


class WeightProjection(NamedTuple):
    """The weight's half of the work, which every M and every tactic can share."""

    values: Tensor  # [batch, segments, PROJECTIONS, K]
    norms: Tensor  # [batch, segments]


def project_weight(weight: Tensor, weight_scale: Tensor) -> WeightProjection:
    values, norms = [], []
    for _, slab in _decoded_slabs(weight, weight_scale):
        segments = pad(slab, (0, 0, 0, -len(slab) % SEGMENT_COLUMNS))
        segments = segments.unflatten(0, (-1, SEGMENT_COLUMNS))
        values.append(_signs(weight.device).T @ segments)
        norms.append(vector_norm(segments, dim=(1, 2)))
    batch = weight.shape[:-2].numel()
    return WeightProjection(
        torch.cat(values).unflatten(0, (batch, -1)), torch.cat(norms).view(batch, -1)
    )


class Check:
    """What the output for these operands must project to. It keeps no reference to them."""

    def __init__(self, operands: Operands, projection: WeightProjection | None = None) -> None:
        act_fp4, weight, act_sf, weight_scale, alpha, bias = operands
        values, norms = projection or project_weight(weight, weight_scale)
        alpha = alpha.double().reshape(())
        expected, terms = [], []
        for entry, act in _decoded_slabs(act_fp4, act_sf):
            expected.append(act @ values[entry].flatten(0, 1).T)
            terms.append(vector_norm(act, dim=-1, keepdim=True) * norms[entry])
        self._expected = torch.cat(expected).unflatten(1, (-1, PROJECTIONS)) * alpha
        if bias is not None:
            self._expected += _segments(bias) @ _signs(bias.device)
        self._cancellation = torch.cat(terms) * (_CANCELLATION_ERROR * alpha.abs())
        self._drift = values.shape[-1] * _DRIFT_PER_TERM

    def matches(self, out: Tensor) -> bool:
        """Whether ``out`` is finite, and right to within its own rounding. Synchronises once."""
        limits, rows = torch.finfo(out.dtype), out.flatten(0, -2)
        step = max(1, SLAB_ELEMENTS // rows.shape[1])
        excess = []
        for first in range(0, len(rows), step):
            slab = slice(first, first + step)
            got = _segments(rows[slab])
            error = vector_norm(got @ _signs(out.device) - self._expected[slab], dim=-1)
            rounding = (limits.eps + self._drift) * vector_norm(got, dim=-1)
            excess.append((error - rounding - self._cancellation[slab]).amax())
        underflow: float = limits.tiny * limits.eps * SEGMENT_COLUMNS**0.5
        return float(torch.stack(excess).amax()) <= underflow  # Infinity ends here as NaN.


def matches_reference(operands: Sequence[Tensor | None], out: Tensor) -> bool:
    """``operands`` are in the order of ``Operands``, with or without the bias."""
    return out.numel() == 0 or Check(Operands._make((*operands, None)[:6])).matches(out)


def _segments(columns: Tensor) -> Tensor:
    padded = pad(columns, (0, -columns.shape[-1] % SEGMENT_COLUMNS))
    return torch.unflatten(padded.double(), -1, (-1, SEGMENT_COLUMNS))


def _decoded_slabs(packed: Tensor, scales: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each batch entry's rows, a whole number of segments at a time."""
    rows, k = packed.shape[-2], 2 * packed.shape[-1]
    step = max(1, SLAB_ELEMENTS // (k * SEGMENT_COLUMNS)) * SEGMENT_COLUMNS
    packed, scales = packed.view(-1, rows, k // 2), scales.view(-1, scale_bytes(rows, k))
    for entry in range(len(packed)):
        for first in range(0, rows, step):
            slab = packed[entry, first : first + step]
            slab_scales = scales[entry, scale_bytes(first, k) : scale_bytes(first + step, k)]
            yield entry, dequantize(slab, slab_scales, torch.half).double()


@cache
def _signs(device: torch.device) -> Tensor:
    """Scaled so that the norm of a vector's projection estimates the vector's own."""
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(2, (SEGMENT_COLUMNS, PROJECTIONS), generator=generator, device="cpu")
    return (2 * bits - 1).double().div(PROJECTIONS**0.5).to(device)
