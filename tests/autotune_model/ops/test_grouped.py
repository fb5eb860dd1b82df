"""The grouped ops against a reference of the tests' own, whose gradients come from autograd."""

import pytest
import torch
from torch.nn.functional import silu

from autotune_model import autotune, misses, ops
from autotune_model.runners import nvfp4
from autotune_model.runners.grouped.check import GroupedCheck, random_grouped_operands
from autotune_model.runners.grouped.glu import interleave_gate_and_up
from autotune_model.runners.grouped.operands import GroupedOutputs
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.grouped_form import form_of
from tests.grouped_problems import FORMS, grouped

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SIZES = (5, 70, 128, 256)
ONE_OF_EACH_OP = [(), ("quantized", "swiglu"), ("geglu", "preactivation"), ("backward", "swiglu")]


def op_and_arguments(problem, operands):
    form, dtype = form_of(problem.form), getattr(torch, problem.output_dtype)
    op, eighth = {
        None: (ops.nvfp4_grouped_gemm, dtype),
        "quantized": (ops.nvfp4_grouped_gemm_quantized, operands.extra),
        "preactivation": (ops.nvfp4_grouped_gemm_glu, dtype),
        "backward": (ops.nvfp4_grouped_gemm_dglu, operands.extra),
    }[form.variant]
    return op, (*operands[:7], eighth, None, form.activation)


def call(problem, operands):
    op, arguments = op_and_arguments(problem, operands)
    return as_outputs(op(*arguments))


def as_outputs(result):
    return GroupedOutputs(*result) if isinstance(result, tuple) else GroupedOutputs(result)


def products(operands, alpha=None):
    """Row by row, each with its own expert's weights."""
    act = nvfp4.dequantize(operands.act, operands.act_sf).double()
    weight = nvfp4.dequantize(operands.weight, operands.weight_scale).double()
    rows = torch.arange(len(act), device=act.device)
    experts = torch.searchsorted(operands.offsets.long(), rows, right=True)
    alpha = operands.alpha if alpha is None else alpha
    return torch.einsum("mk,mnk->mn", act, weight[experts]) * alpha.double()[experts, None]


def gated(gate, up, activation):
    if activation == "swiglu":
        return silu(gate) * up
    # Not clamp, whose gradient at the limit itself differs between versions of torch.
    gate, up = gate.where(gate <= 7, 7), up.where(up.abs() <= 7, 7 * up.detach().sign())
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def activated(preactivation, activation):
    is_gate = torch.arange(preactivation.shape[1]) // 32 % 2 == 0
    return gated(preactivation[:, is_gate], preactivation[:, ~is_gate], activation)


def assert_close(got, expected):
    tolerance = {"rtol": 2**-8, "atol": 1e-4 * expected.abs().max().item()}
    torch.testing.assert_close(got.double(), expected, **tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("activation", [None, "swiglu", "geglu"])
def test_each_row_gets_its_experts_weights_alpha_and_its_own_prob(activation, device):
    operands = random_grouped_operands(grouped(*SIZES, ["prob"]), device)
    operands.offsets.copy_(torch.tensor([0, 13, 13, 64, 70]))
    sums = products(operands)
    assert sums.abs().max() > 7
    expected = (activated(sums, activation) if activation else sums) * operands.prob[:, None]
    out = ops.nvfp4_grouped_gemm(*operands[:7], torch.bfloat16, activation=activation)
    assert_close(out, expected)
    if activation:
        same, kept = ops.nvfp4_grouped_gemm_glu(*operands[:7], torch.bfloat16, None, activation)
        assert torch.equal(same, out)
        assert_close(kept, sums)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("activation", ["swiglu", "geglu"])
def test_dglu_agrees_with_autograd(activation, device):
    problem = grouped(*SIZES, ["backward", activation, "prob"])
    operands = random_grouped_operands(problem, device)
    operands.extra[0, ::3], operands.extra[1, ::3] = 7, -7  # The limits themselves pass gradients.
    preactivation, prob = (t.double().requires_grad_() for t in (operands.extra, operands.prob))
    out = activated(preactivation, activation) * prob[:, None]
    out.backward(products(operands, operands.alpha.double() ** 2))
    gradient, dprob = call(problem, operands)
    assert_close(gradient, preactivation.grad)
    assert_close(dprob, prob.grad)


@pytest.mark.parametrize("device", DEVICES)
def test_a_checkpoints_experts_run_as_two_chained_gemms(device):
    experts, m, n, k = SIZES
    first = random_grouped_operands(grouped(*SIZES), device)
    hidden = gated(*products(first).chunk(2, dim=1), "swiglu")
    scale = nvfp4.global_scale_of(hidden)
    weight, weight_scale = interleave_gate_and_up(first.weight, first.weight_scale)
    interleaved = first._replace(weight=weight, weight_scale=weight_scale)
    packed, scales = ops.nvfp4_grouped_gemm_quantized(*interleaved[:7], scale, activation="swiglu")
    expected = nvfp4.dequantize(*nvfp4.quantize(hidden, scale))
    assert (nvfp4.dequantize(packed, scales) != expected).float().mean() < 0.01

    second = random_grouped_operands(grouped(experts, m, k, n // 2), device)
    second = second._replace(act=packed, act_sf=scales, alpha=second.alpha / scale)
    assert_close(ops.nvfp4_grouped_gemm(*second[:7], torch.bfloat16), products(second))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", FORMS, ids=",".join)
def test_no_prob_is_all_ones_and_no_offsets_is_one_group(form, device):
    problem = grouped(1, 37, 128, 1024, form)
    operands = random_grouped_operands(problem, device)
    plain = call(problem, operands)
    assert GroupedCheck(problem, operands).matches(plain)
    ones = torch.ones(37, device=device)
    for changed in operands._replace(prob=ones), operands._replace(offsets=None):
        out, second = call(problem, changed)
        assert torch.equal(out.view(torch.uint8), plain.out.view(torch.uint8))
        assert second is None or "backward" in form or torch.equal(second, plain.second)


@pytest.mark.parametrize(
    ("given", "meant"),
    [([-4, 30, 20, 99, 1], [0, 30, 30, 70, 70]), ([2**31 - 1, 0, 0, 0, 0], [70] * 5)],
)
def test_bad_offsets_are_kept_in_order_and_in_bounds(given, meant):
    operands = random_grouped_operands(grouped(*SIZES), "cpu")
    out = ops.nvfp4_grouped_gemm(*operands[:5], torch.tensor(given).int(), None, torch.bfloat16)
    assert_close(out, products(operands._replace(offsets=torch.tensor(meant))))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ONE_OF_EACH_OP, ids=",".join)
def test_no_rows_and_no_routed_rows(form, device):
    problem = grouped(*SIZES, (*form, "prob"))
    operands = random_grouped_operands(problem, device)
    operands.offsets.zero_()
    out, second = call(problem, operands)
    assert len(out) == 70
    if "backward" in form or "quantized" in form:
        assert not second.any()
    extra = operands.extra[:0] if "backward" in form else operands.extra
    none = {name: getattr(operands, name)[:0] for name in ("act", "act_sf", "prob")}
    assert call(problem, operands._replace(**none, extra=extra)).out.shape == (0, out.shape[1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("prob", lambda t: t[:-1], r"prob must have shape \(70,\)"),
        ("prob", lambda t: t[:, None], r"prob must have shape \(70,\)"),
        ("prob", lambda t: t.half(), "prob must be torch.float32"),
        ("prob", lambda t: t.repeat(2)[::2], "prob must be contiguous"),
        ("offsets", lambda t: t.long(), "offsets must be torch.int32"),
        ("offsets", lambda t: t.repeat(2), r"offsets must have shape \(5,\)"),
        ("offsets", lambda t: None, "one group, but weight holds 5 experts"),
        ("alpha", lambda t: t[:1], r"alpha must have shape \(5,\)"),
        ("weight", lambda t: t[0], r"weight must be \[E, N, 128\]"),
        ("weight_scale", lambda t: t[:-16], "weight_scale must have"),
        ("act_sf", lambda t: torch.cat([t[:1], t])[1:], "act_sf must start on a 16-byte"),
        ("extra", lambda t: t[:, :128].contiguous(), r"preactivation must be \[70, 256\]"),
        ("extra", lambda t: t.double(), "preactivation must be one of"),
    ],
)
def test_a_wrong_operand_is_named_even_after_a_right_call(name, change, message, device):
    problem = grouped(*SIZES, ["backward", "swiglu", "prob"])
    operands = random_grouped_operands(problem, device)
    call(problem, operands)
    with pytest.raises(InputError, match=message):
        call(problem, operands._replace(**{name: change(getattr(operands, name))}))


def test_wrong_options_are_named():
    operands = random_grouped_operands(grouped(2, 8, 72, 64), "cpu")[:7]
    for options, message in [
        ({"activation": "relu"}, "activation must be swiglu or geglu"),
        ({"activation": "swiglu"}, "N = 72, not a positive multiple of 64"),
        ({"allowed_backends": "nothing"}, "allowed_backends must name"),
    ]:
        with pytest.raises(InputError, match=message):
            ops.nvfp4_grouped_gemm(*operands, torch.bfloat16, **options)
    with pytest.raises(InputError, match="N = 72, not a positive multiple of 16"):
        ops.nvfp4_grouped_gemm_quantized(*operands, torch.ones(1))
    too_many = random_grouped_operands(grouped(1025, 8, 8, 16), "cpu")[:7]
    with pytest.raises(InputError, match="1 to 1024 experts"):
        ops.nvfp4_grouped_gemm(*too_many, torch.bfloat16)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("prob", [(), ("prob",)], ids=["", "prob"])
@pytest.mark.parametrize("form", ONE_OF_EACH_OP, ids=",".join)
def test_opcheck(form, prob, device):
    problem = grouped(*SIZES, form + prob)
    torch.library.opcheck(*op_and_arguments(problem, random_grouped_operands(problem, device)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ONE_OF_EACH_OP, ids=",".join)
def test_a_routers_output_that_requires_grad_gives_a_plain_output(form, device):
    problem = grouped(*SIZES, (*form, "prob"))
    operands = random_grouped_operands(problem, device)
    expected = call(problem, operands).out
    operands.prob.requires_grad_()
    operands.alpha.requires_grad_()
    outputs = call(problem, operands)
    assert not any(output.requires_grad for output in outputs if output is not None)
    assert torch.equal(outputs.out, expected)
    torch.library.opcheck(*op_and_arguments(problem, operands))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ONE_OF_EACH_OP, ids=",".join)
def test_one_compiled_graph_serves_every_row_count(form, device):
    torch._dynamo.reset()
    backend = "aot_eager" if device == "cpu" else "inductor"
    op, _ = op_and_arguments(
        problem := grouped(*SIZES, form), random_grouped_operands(problem, "cpu")
    )
    compiled = torch.compile(lambda *a: op(*a), fullgraph=True, dynamic=True, backend=backend)
    for m, stance in (170, "default"), (300, "fail_on_recompile"):
        problem = grouped(1, m, 128, 512, (*form, "prob", "no_offsets"))
        operands = random_grouped_operands(problem, device)
        with torch.compiler.set_stance(stance):
            outputs = as_outputs(compiled(*op_and_arguments(problem, operands)[1]))
        assert GroupedCheck(problem, operands).matches(outputs)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [4, 90, 1500])
@pytest.mark.parametrize("form", ONE_OF_EACH_OP, ids=",".join)
def test_a_captured_graph_follows_the_routing(form, m):
    problem = grouped(4, m, 128, 2048, (*form, "prob"))
    operands = random_grouped_operands(problem, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = call(problem, operands)
    for offsets in [m, m, m, m], [0, 0, 0, m], [1, 1, m // 2, m - 1]:
        operands.offsets.copy_(torch.tensor(offsets))
        graph.replay()
        assert GroupedCheck(problem, operands).matches(outputs)


@pytest.mark.gpu
def test_each_form_is_tuned_and_saved_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_MODEL_CACHE_DIR", str(tmp_path))
    problems = [grouped(8, 64, 320, 768, form) for form in ((), ("prob",))]
    with autotune() as session:
        for problem in problems:
            call(problem, random_grouped_operands(problem, "cuda"))
    tuned = {each.outcome.problem: each.outcome for each in session.results}
    assert all(tuned[problem].measurements and not tuned[problem].failures for problem in problems)
    for problem in problems:
        call(problem, random_grouped_operands(problem, "cuda"))
    assert not set(problems) & set(misses())
