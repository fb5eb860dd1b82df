"""The slab and layout logic, with torch on the CPU standing in for the library's GEMM."""

import ctypes

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autotune_model.runners import nvfp4
from autotune_model.runners.backends import pieces
from autotune_model.runners.base import MAX_SCRATCH_BYTES, UnsupportedError
from autotune_model.runners.operands import OUTPUT_DTYPES, empty_output
from autotune_model.tactics.device import Device
from autotune_model.tactics.problem import Problem

# Older than our decode kernel, so that decoding is plain torch.
DEVICE = Device("A100", 80, 108, 40 << 20, 164 << 10, 2e12, 312e12)
FORMS = [(), ("bias",), ("column_major",), ("bias", "column_major")]


def at(address, count, dtype):
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype)


def library_gemm(plan, piece):
    k, dtype = plan.problem.k, OUTPUT_DTYPES[plan.written_dtype]

    def read(values, scales, rows):
        if plan.decoded_dtype:
            return at(values, rows * k, OUTPUT_DTYPES[plan.decoded_dtype]).view(rows, k).double()
        packed = at(values, rows * k // 2, torch.uint8).view(rows, -1)
        return nvfp4.dequantize(
            packed, at(scales, nvfp4.scale_bytes(rows, k), torch.uint8)
        ).double()

    def multiply(a, a_scales, b, b_scales, alpha, bias, out, stream):
        assert [x % 16 for x in (a, b, bias, out, piece.pitch * dtype.itemsize)] == [0] * 5
        result = read(a, a_scales, piece.rows) @ read(b, b_scales, piece.columns).T
        result *= at(alpha, 1, torch.float32)
        if bias:
            result += at(bias, piece.columns, dtype)
        written = at(out, (piece.rows - 1) * piece.pitch + piece.columns, dtype)
        written.as_strided(result.shape, (piece.pitch, 1)).copy_(result)

    return multiply


@given(
    m=st.sampled_from([1, 31, 136, 300]),
    n=st.sampled_from([7, 200, 333, 520]),
    groups=st.sampled_from([1, 2]),
    form=st.sampled_from(FORMS),
    output_dtype=st.sampled_from(list(OUTPUT_DTYPES)),
    decoded_dtype=st.sampled_from([None, "bfloat16"]),
    fuse=st.booleans(),
    slabs=st.tuples(*[st.sampled_from([128, 256, 1024])] * 2),
)
def test_pieces_add_up_to_the_whole(m, n, groups, form, output_dtype, decoded_dtype, fuse, slabs):
    problem = Problem(m, n, 64, output_dtype=output_dtype, groups=groups, form=form)
    shape = pieces.plan_pieces(problem, decoded_dtype).shape
    plan = pieces.Plan(problem, decoded_dtype, fuse and form == ("bias",), *map(min, slabs, shape))
    operands, out = nvfp4.random_operands(problem, "cpu"), empty_output(problem, "cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "raw_stream", lambda index: 0)
        launch = pieces.bind_pieces(plan, DEVICE, lambda piece: library_gemm(plan, piece))
        launch(*operands, out.fill_(torch.nan))
    expected = nvfp4.reference_gemm(*operands[:5], out.dtype, operands.bias)
    torch.testing.assert_close(out, expected, rtol=torch.finfo(out.dtype).eps, atol=1e-6)


@given(
    m=st.integers(1, 2**20),
    n=st.integers(1, 2**18),
    k=st.integers(1, 1024).map(lambda blocks: 64 * blocks),
    form=st.sampled_from(FORMS),
)
def test_decoded_pieces_stay_under_the_scratch_cap_and_32_bit_offsets(m, n, k, form):
    plan = pieces.plan_pieces(Problem(m, n, k, form=form), "bfloat16")
    assert plan.scratch_bytes + pieces.WORKSPACE_BYTES <= MAX_SCRATCH_BYTES
    assert plan.slab_rows * plan.pitch < 2**31
    for slab, whole in zip((plan.slab_rows, plan.slab_columns), plan.shape, strict=True):
        assert slab == whole or slab % nvfp4.TILE_ROWS == 0


def test_a_layer_that_fits_is_one_piece():
    plan = pieces.plan_pieces(Problem(4096, 28672, 4096), "bfloat16")
    assert [piece for _, _, piece in plan.slabs()] == [pieces.Piece(4096, 28672, 28672)]
    assert not plan.staged


def test_a_k_too_long_for_any_slab_is_declined():
    with pytest.raises(UnsupportedError, match="too much scratch"):
        pieces.plan_pieces(Problem(128, 128, 2**21), "bfloat16")


def test_fp4_kernels_never_see_scale_padding_along_k():
    with pytest.raises(UnsupportedError, match="multiple of 64"):
        pieces.plan_pieces(Problem(128, 128, 3696), None)
