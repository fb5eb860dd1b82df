"""The FP8 op, on the CPU and on a GPU where there is one."""

import pytest
import torch

from autotune_model import ops
from autotune_model.runners import fp8, nvfp4
from autotune_model.tactics.errors import InputError

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def operands(device, n=272, k=4112):
    torch.manual_seed(0)
    weight = torch.randn(n, k, device=device)
    factor = nvfp4.global_scale_of(weight)
    act = torch.randn(3, 11, k, device=device, dtype=torch.bfloat16)
    return act, *nvfp4.quantize(weight, factor), 1 / factor


def error_of(out, expected):
    return ((out - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.parametrize("has_extras", [False, True], ids=["plain", "bias and alphas, in slabs"])
def test_it_is_as_near_the_exact_product_as_fp8_allows(device, has_extras, monkeypatch):
    act, weight, scales, alpha = operands(device)
    bias = None
    if has_extras:
        alpha, bias = alpha * (1 + torch.rand(272, device=device)), 30 * act[0, 0, :272]
        monkeypatch.setattr(fp8, "MAX_SCRATCH_BYTES", 1)
    arguments = (act, weight, scales, alpha, bias)
    out = ops.w4a8_gemm(*arguments)
    assert error_of(out, fp8.reference_gemm(*arguments)) < 0.012
    exact = nvfp4.reference_gemm(act, weight, None, scales, alpha, bias=bias)
    assert error_of(out, exact) < 0.05
    torch.library.opcheck(ops.w4a8_gemm, arguments)


def test_a_token_depends_on_no_other(device):
    act, *rest = operands(device)
    clean = ops.w4a8_gemm(act, *rest)[0]
    act[0, 0, 7], act[0, 1, 500], act[0, 2] = torch.inf, torch.nan, 0
    act[0, 3] *= 2.0**60
    out = ops.w4a8_gemm(act, *rest)[0]
    assert not out[:2].isfinite().any()
    assert not out[2].any()
    assert torch.equal(out[3] * 2.0**-60, clean[3])
    assert torch.equal(out[4:], clean[4:])
    assert ops.w4a8_gemm(act[:0], *rest).shape == (0, 11, 272)


def test_what_the_fp8_kernels_cannot_take_is_named(device):
    act, *rest = operands(device, n=24, k=32)
    with pytest.raises(InputError, match="N = 24"):
        ops.w4a8_gemm(act, *rest)
    with pytest.raises(InputError, match="act must be"):
        ops.w4a8_gemm(act.half(), *rest)
