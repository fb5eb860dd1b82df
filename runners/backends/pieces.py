"""Runs any problem on a library GEMM that takes one plain, aligned, row-major product.

The library computes ``out[rows, columns] = alpha * a[rows, K] @ b[columns, K].T``. A column-major
output swaps the operands, a batch is a loop, and whatever would not fit in the scratch cap is cut
into slabs. Scratch comes from torch's allocator in each call, so streams and graphs share none.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune_model.runners.backends.decode import bind_decode, decode_kernels
from autotune_model.runners.base import MAX_SCRATCH_BYTES, Launch, UnsupportedError
from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.runners.nvfp4 import BLOCK, TILE_BLOCKS, TILE_ROWS, W4A16, scale_bytes
from autotune_model.runners.operands import ALIGNMENT_BYTES, OUTPUT_DTYPES
from autotune_model.runners.torch_private import raw_stream
from autotune_model.tactics.device import Device
from autotune_model.tactics.geometry import Geometry, swapped
from autotune_model.tactics.problem import Problem

WORKSPACE_BYTES = 32 << 20  # The part of the scratch cap that a library may use for itself.
MAX_PIECE_ELEMENTS = 2**31 - 1  # No library has to index past 32 bits.

# multiply(a, a_scales, b, b_scales, alpha, bias, out, stream), all addresses, 0 where unused.
Multiply = Callable[[int, int, int, int, int, int, int, int], None]


class Piece(NamedTuple):
    rows: int
    columns: int
    pitch: int  # Elements from one row of the output to the next.


@dataclass(frozen=True, slots=True)
class Plan:
    problem: Problem
    decoded_dtype: str | None  # None if the library reads NVFP4 itself.
    fused_bias: bool  # The library adds it.
    slab_rows: int
    slab_columns: int

    @property
    def transposed(self) -> bool:
        return "column_major" in self.problem.form

    @property
    def shape(self) -> tuple[int, int]:
        m, n = self.problem.m, self.problem.n
        return (n, m) if self.transposed else (m, n)

    @property
    def decodes_act(self) -> bool:
        return self.decoded_dtype is not None and self.problem.dtype != W4A16

    @property
    def alpha_pass(self) -> bool:
        return "feature_alpha" in self.problem.form

    @property
    def bias_pass(self) -> bool:
        """Whether a second pass adds the bias, or applies an alpha for each feature."""
        return self.alpha_pass or ("bias" in self.problem.form and not self.fused_bias)

    @property
    def written_dtype(self) -> str:
        """What the library writes. Sums wait for their bias in fp32, to be rounded only once."""
        return "float32" if self.bias_pass else self.problem.output_dtype

    @property
    def staged(self) -> bool:
        """Whether the library writes to scratch, which a second pass copies to the output."""
        return self.bias_pass or self._aligned(self.shape[1]) != self.shape[1]

    @property
    def pitch(self) -> int:
        return self._aligned(self.slab_columns) if self.staged else self.shape[1]

    @property
    def scratch_bytes(self) -> int:
        decoded = 2 * self.problem.k * (self.slab_rows * self.decodes_act + self.slab_columns)
        sums = self.slab_rows * self.pitch * OUTPUT_DTYPES[self.written_dtype].itemsize
        return (decoded if self.decoded_dtype else 0) + (sums if self.staged else 0)

    def slabs(self) -> Iterator[tuple[int, int, Piece]]:
        """The first row, first column and size of each piece of one batch entry."""
        rows, columns = self.shape
        for row, column in product(
            range(0, rows, self.slab_rows), range(0, columns, self.slab_columns)
        ):
            size = min(self.slab_rows, rows - row), min(self.slab_columns, columns - column)
            yield row, column, Piece(*size, self.pitch)

    def pieces(self) -> list[Piece]:
        """The distinct sizes, the largest first."""
        return list(dict.fromkeys(piece for _, _, piece in self.slabs()))

    def kernels(self, device: Device) -> list[KernelSpec]:
        return decode_kernels(device, self.decoded_dtype) if self.decoded_dtype else []

    def _aligned(self, columns: int) -> int:
        return _round_up(columns, ALIGNMENT_BYTES // OUTPUT_DTYPES[self.written_dtype].itemsize)


@lru_cache(maxsize=1024)
def plan_pieces(problem: Problem, decoded_dtype: str | None, fused_bias: bool = False) -> Plan:
    if problem.op != "gemm" or problem.dtype not in ("nvfp4", W4A16):
        raise UnsupportedError(f"it runs a gemm of nvfp4, not a {problem.op} of {problem.dtype}")
    if decoded_dtype is None and problem.k % (BLOCK * TILE_BLOCKS):
        # FP4 tensor cores multiply the scales' padding by zero, and padding may hold NaN.
        raise UnsupportedError(f"its FP4 kernels need K to be a multiple of 64, not {problem.k}")
    plan = Plan(problem, decoded_dtype, fused_bias, 1, 1)
    plan = replace(plan, slab_rows=max(plan.shape[0], 1), slab_columns=max(plan.shape[1], 1))
    while True:
        rows, columns = plan.slab_rows, plan.slab_columns
        too_long = rows * plan.pitch > MAX_PIECE_ELEMENTS
        too_wide = max(rows, columns) * problem.k > MAX_PIECE_ELEMENTS
        if not (too_long or too_wide or plan.scratch_bytes > MAX_SCRATCH_BYTES - WORKSPACE_BYTES):
            return plan
        cut_columns = columns > rows and not too_long and (too_wide or decoded_dtype is not None)
        size = columns if cut_columns else rows
        if size <= TILE_ROWS:
            raise UnsupportedError(f"even {TILE_ROWS} rows at a time would need too much scratch")
        half = _round_up((size + 1) // 2, TILE_ROWS)
        plan = replace(plan, slab_columns=half) if cut_columns else replace(plan, slab_rows=half)


def along_tokens(geometry: Geometry, transposed: bool, decoded: tuple[bool, bool]) -> Geometry:
    """From a geometry whose "m" runs along the library's rows to one where it runs along tokens.

    ``decoded``: whether the activation is, and whether the weight is.
    """
    act, weight = decoded
    geometry = replace(
        geometry, predecode_act=act, predecode_weight=weight, tensor_cores=True, swap_ab=False
    )
    return swapped(geometry, transposed)


def bind_pieces(plan: Plan, device: Device, bind_piece: Callable[[Piece], Multiply]) -> Launch:
    problem, (rows, columns) = plan.problem, plan.shape
    multiplies = {piece: bind_piece(piece) for piece in plan.pieces()}
    steps = [
        (entry, row, column, piece, multiplies[piece])
        for entry in range(problem.groups)
        for row, column, piece in plan.slabs()
    ]
    read_a = _bind_reader(plan, device, rows, plan.slab_rows)
    read_b = _bind_reader(plan, device, columns, plan.slab_columns)
    transposed, staged, fused_bias = plan.transposed, plan.staged, plan.fused_bias
    alpha_pass = plan.alpha_pass
    sums_shape, sums_dtype = (plan.slab_rows, plan.pitch), OUTPUT_DTYPES[plan.written_dtype]
    element_bytes = OUTPUT_DTYPES[problem.output_dtype].itemsize

    def launch(
        act: Tensor,
        weight: Tensor,
        act_sf: Tensor | None,
        weight_scale: Tensor,
        alpha: Tensor,
        bias: Tensor | None,
        out: Tensor,
    ) -> None:
        a, b = (act, act_sf), (weight, weight_scale)
        slab_of_a, slab_of_b = (read_a(*b), read_b(*a)) if transposed else (read_a(*a), read_b(*b))
        sums = out.new_empty(sums_shape, dtype=sums_dtype) if staged else out
        stream = raw_stream(out.get_device())
        scalar = alpha.new_ones(1) if alpha_pass else alpha
        for entry, row, column, piece, multiply in steps:
            offset = 0 if staged else ((entry * rows + row) * columns + column) * element_bytes
            multiply(
                *slab_of_a(entry, row, piece.rows),
                *slab_of_b(entry, column, piece.columns),
                scalar.data_ptr(),
                bias.data_ptr() + column * element_bytes if fused_bias and bias is not None else 0,
                sums.data_ptr() + offset,
                stream,
            )
            if staged:
                place = (entry, slice(row, row + piece.rows), slice(column, column + piece.columns))
                _finish(plan, sums[: piece.rows, : piece.columns], alpha, bias, out, place)

    return launch


def _finish(
    plan: Plan,
    sums: Tensor,
    alpha: Tensor,
    bias: Tensor | None,
    out: Tensor,
    place: tuple[int, slice, slice],
) -> None:
    target = (out.mT if plan.transposed else out).view(-1, *plan.shape)[place]
    if plan.alpha_pass and bias is None:
        torch.mul(sums, alpha[place[2]], out=target)
    elif plan.alpha_pass and bias is not None:
        torch.addcmul(bias[place[2]], sums, alpha[place[2]], out=target)
    elif bias is None or plan.fused_bias:
        target.copy_(sums)
    else:
        bias = bias.detach()
        torch.add(sums, bias[place[1], None] if plan.transposed else bias[place[2]], out=target)


# slab(entry, first_row, rows) gives the addresses of those rows and of their scales.
_Slab = Callable[[int, int, int], tuple[int, int]]


def _bind_reader(
    plan: Plan, device: Device, total_rows: int, slab_rows: int
) -> Callable[[Tensor, Any], _Slab]:
    k, groups = plan.problem.k, plan.problem.groups
    entry_scale_bytes = scale_bytes(total_rows, k)

    def read_in_place(packed: Tensor, scales: Tensor) -> _Slab:
        return lambda entry, first_row, rows: (
            packed.data_ptr() + (entry * total_rows + first_row) * k // 2,
            scales.data_ptr() + entry * entry_scale_bytes + scale_bytes(first_row, k),
        )

    if plan.decoded_dtype is None:
        return read_in_place
    decode, dtype = bind_decode(device, plan.decoded_dtype, k), OUTPUT_DTYPES[plan.decoded_dtype]

    def read_decoded(packed: Tensor, scales: Tensor | None) -> _Slab:
        if scales is None:  # It is in 16 bits already.
            return lambda entry, first_row, rows: (packed.data_ptr() + 2 * first_row * k, 0)
        decoded = packed.new_empty(slab_rows * k, dtype=dtype)
        held = None

        def slab(entry: int, first_row: int, rows: int) -> tuple[int, int]:
            nonlocal held
            if held != (entry, first_row):
                held = (entry, first_row)
                if packed.dim() == 2:
                    decode(packed, scales, first_row, rows, decoded)
                else:
                    decode(packed[entry], scales.view(groups, -1)[entry], first_row, rows, decoded)
            return decoded.data_ptr(), 0

        return slab

    return read_decoded


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
