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
SLAB_ELEMENTS = 1 << 23  # Converted to float64 at a time.

# Tensor cores truncate as they sum in fp32: an error that grows with K, relative to the result,
# and one relative to the terms, which is what remains when they cancel.
_DRIFT_PER_TERM = 2.0**-26
_CANCELLATION_ERROR = 2.0**-20


class WeightProjection(NamedTuple):
    """The weight's half of the work, which every M and every tactic can share."""

    values: Tensor  # [batch, segments, PROJECTIONS, K]
    norms: Tensor  # [batch, segments]


def project_weight(weight: Tensor, weight_scale: Tensor, alpha: Tensor) -> WeightProjection:
    values, norms = [], []
    factors = alpha.double().flatten().expand(weight.shape[-2])
    for _, first, slab in _decoded_slabs(weight, weight_scale):
        slab *= factors[first : first + len(slab), None]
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
        values, norms = projection or project_weight(
            operands.weight, operands.weight_scale, operands.alpha
        )
        bias = operands.bias
        expected, terms = [], []
        for entry, _, act in _decoded_slabs(operands.act, operands.act_sf):
            expected.append(act @ values[entry].flatten(0, 1).T)
            terms.append(vector_norm(act, dim=-1, keepdim=True) * norms[entry])
        self._expected = torch.cat(expected).unflatten(1, (-1, PROJECTIONS))
        if bias is not None:
            self._expected += _segments(bias) @ _signs(bias.device)
        self._cancellation = torch.cat(terms) * _CANCELLATION_ERROR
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


def _decoded_slabs(matrix: Tensor, scales: Tensor | None) -> Iterator[tuple[int, int, Tensor]]:
    """Each batch entry's rows, a whole number of segments at a time, after the entry and row."""
    rows, k = matrix.shape[-2], matrix.shape[-1] * (1 if scales is None else 2)
    step = max(1, SLAB_ELEMENTS // (k * SEGMENT_COLUMNS)) * SEGMENT_COLUMNS
    for entry, values in enumerate(matrix.view(-1, *matrix.shape[-2:])):
        for first in range(0, rows, step):
            slab = values[first : first + step]
            if scales is not None:
                span = slice(scale_bytes(first, k), scale_bytes(first + step, k))
                slab_scales = scales.view(-1, scale_bytes(rows, k))[entry, span]
                slab = dequantize(slab, slab_scales, torch.half)
            yield entry, first, slab.double()


@cache
def _signs(device: torch.device) -> Tensor:
    """Scaled so that the norm of a vector's projection estimates the vector's own."""
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(2, (SEGMENT_COLUMNS, PROJECTIONS), generator=generator, device="cpu")
    return (2 * bits - 1).double().div(PROJECTIONS**0.5).to(device)
