"""The ops for 16-bit activations, on the CPU and on a GPU where there is one."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from autotune_model import ops
from autotune_model.runners import nvfp4
from autotune_model.runners.grouped.glu import gate_and_up_order, interleave_gate_and_up
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.problem import Problem

pytestmark = [
    pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]),
    pytest.mark.usefixtures("cache_dir"),
]


def dense(device, m=5, n=200, k=512, dtype="bfloat16", form=()):
    problem = Problem(m, n, k, nvfp4.W4A16, dtype, form=form)
    act, weight, _, *rest = nvfp4.random_operands(problem, device)
    return act, weight, *rest


def assert_rounds_to(out, exact):
    tolerance = torch.finfo(out.dtype).eps * exact.abs() + 1e-4 * exact.abs().amax(-1, keepdim=True)
    assert ((out - exact).abs() <= tolerance).all()


@pytest.mark.parametrize(
    ("dtype", "form"),
    [("bfloat16", ()), ("float16", ("bias",)), ("bfloat16", ("bias", "feature_alpha"))],
)
def test_gemm_is_right_and_passes_opcheck(device, dtype, form):
    act, weight, scales, alpha, bias = arguments = dense(device, dtype=dtype, form=form)
    assert ops.supports_w4a16(device, act.dtype)
    exact = act.double() @ nvfp4.dequantize(weight, scales).double().T * alpha
    assert_rounds_to(ops.w4a16_gemm(*arguments), exact + (0 if bias is None else bias))
    torch.library.opcheck(ops.w4a16_gemm, arguments)


def test_the_activation_may_have_any_leading_dimensions_and_strides(device):
    act, *rest = dense(device, m=6)
    out = ops.w4a16_gemm(act, *rest)
    assert torch.equal(ops.w4a16_gemm(act.view(2, 3, -1), *rest), out.view(2, 3, -1))
    assert torch.equal(ops.w4a16_gemm(act.T.contiguous().T, *rest), out)
    shifted = torch.cat((act.new_zeros(1), act.flatten()))[1:].view_as(act)
    assert torch.equal(ops.w4a16_gemm(shifted, *rest), out)
    assert ops.w4a16_gemm(act[0], *rest).shape == (200,)
    assert ops.w4a16_gemm(act[:0], *rest).shape == (0, 200)


def test_a_token_depends_on_no_other_and_keeps_the_range_of_bfloat16(device):
    act, *rest = dense(device)
    clean = ops.w4a16_gemm(act, *rest)
    act[0, 7], act[1, 500] = torch.inf, torch.nan
    act[2] *= 2.0**90
    act[3] *= 2.0**-90
    out = ops.w4a16_gemm(act, *rest)
    assert not out[:2].isfinite().any()
    assert torch.equal(torch.stack((out[2] * 2.0**-90, out[3] * 2.0**90, out[4])), clean[2:])


def test_one_compiled_graph_serves_every_m(device):
    _, *rest = dense(device)
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda x: ops.w4a16_gemm(x, *rest), backend=counter, fullgraph=True, dynamic=True
    )
    for m in (7, 3, 130):
        x = torch.randn(2, m, 512, device=device, dtype=torch.bfloat16)
        assert torch.equal(compiled(x), ops.w4a16_gemm(x, *rest))
    assert counter.frame_count == 1


def test_experts_stored_as_gpt_oss_stores_them_give_its_activation(device):
    torch.manual_seed(0)
    x = torch.randn(9, 128, device=device, dtype=torch.bfloat16)
    weight, scales = nvfp4.quantize(torch.randn(3, 128, 128, device=device), 100.0)
    alpha = (1 + torch.rand(3, 128, device=device)) / 500
    bias = torch.randn(3, 128, device=device, dtype=torch.bfloat16)
    tokens = torch.tensor([8, 0, 3, 3, 1, 8, 2], dtype=torch.int32, device=device)
    experts, offsets = [0, 0, 2, 2, 2, 2, 2], tokens.new_tensor([2, 2, 7])
    prob = torch.rand(7, device=device)

    decoded = nvfp4.dequantize(weight, scales).double()[experts]
    sums = (decoded @ x[tokens, :, None].double())[..., 0] * alpha[experts] + bias[experts]
    gate, up = sums[:, 0::2].clamp(max=7), sums[:, 1::2].clamp(-7, 7)
    exact = gate * torch.sigmoid(1.702 * gate) * (up + 1) * prob[:, None]

    order = gate_and_up_order(128, alternating=True)
    weights = interleave_gate_and_up(weight, scales, alternating=True)
    arguments = (x, *weights, alpha[:, order], offsets, prob, bias[:, order], tokens, "geglu")
    assert_rounds_to(ops.w4a16_grouped_gemm(*arguments), exact)
    torch.library.opcheck(ops.w4a16_grouped_gemm, arguments)


@pytest.mark.parametrize(
    ("name", "place", "spoil"),
    [
        ("act", 0, lambda act: act.float()),
        ("act", 0, lambda act: act[:, :256]),
        ("weight", 1, lambda weight: weight[None]),
        ("weight_scale", 2, lambda scales: scales[:-16]),
        ("alpha", 3, lambda alpha: alpha.repeat(3)),
        ("bias", 4, lambda bias: bias.half()),
    ],
)
def test_a_wrong_argument_is_named_even_after_a_right_call(device, name, place, spoil):
    arguments = list(dense(device, form=("bias",)))
    ops.w4a16_gemm(*arguments)
    arguments[place] = spoil(arguments[place])
    with pytest.raises(InputError, match=f"^{name} must"):
        ops.w4a16_gemm(*arguments)
