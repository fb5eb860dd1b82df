import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autotune_model.runners import check, nvfp4
from autotune_model.runners.check import Check, matches_reference, project_weight
from autotune_model.runners.operands import OUTPUT_DTYPES, empty_output
from autotune_model.tactics.problem import Problem

PROBLEM = Problem(600, 1100, 464, groups=2, form=("bias",))


def right_output(problem, operands):
    out = empty_output(problem, "cpu")
    return out.copy_(nvfp4.reference_gemm(*operands[:5], out.dtype, operands.bias))


@pytest.fixture(scope="module")
def case():
    operands = nvfp4.random_operands(PROBLEM, "cpu")
    return operands, right_output(PROBLEM, operands)


@given(
    m=st.integers(1, 140),
    n=st.one_of(st.integers(1, 9), st.integers(500, 530)),
    k=st.sampled_from([16, 64, 464]),
    output_dtype=st.sampled_from(list(OUTPUT_DTYPES)),
    groups=st.integers(1, 2),
    form=st.sampled_from([(), ("bias",), ("bias", "column_major")]),
    alpha=st.sampled_from([0.0, 1e-8, 0.01, -0.5]),
)
def test_a_right_answer_passes(m, n, k, output_dtype, groups, form, alpha):
    problem = Problem(m, n, k, output_dtype=output_dtype, groups=groups, form=form)
    operands = nvfp4.random_operands(problem, "cpu")
    operands.alpha.fill_(alpha)
    assert matches_reference(operands, right_output(problem, operands))


FAULTS = {
    "one tile left at zero": lambda out: out[1, -8:, 512:520].zero_(),
    "one element off by its typical size": lambda out: out[1, 599, 700].add_(1.0),
    "one NaN": lambda out: out[0, 0, -1].fill_(torch.nan),
    "one infinity": lambda out: out[0, 513, 0].fill_(torch.inf),
    "a global scale 2% out": lambda out: out.mul_(1.02),
    "two columns swapped": lambda out: out[..., :2].copy_(out[..., :2].flip(-1)),
    "batch entries swapped": lambda out: out.copy_(out.flip(0)),
}


@pytest.mark.parametrize("slab_elements", [check.SLAB_ELEMENTS, 1 << 16])
def test_each_planted_fault_is_found(case, slab_elements, monkeypatch):
    monkeypatch.setattr(check, "SLAB_ELEMENTS", slab_elements)
    operands, out = case
    expected = Check(operands)
    assert expected.matches(out)
    for name, plant in FAULTS.items():
        plant(wrong := out.clone())
        assert not expected.matches(wrong), name


def test_a_forgotten_bias_is_found(case):
    operands, out = case
    assert not matches_reference(operands, out - operands.bias)


def test_fp32_output_that_passed_through_bf16_is_found():
    problem = Problem(4, 64, 4096, output_dtype="float32")
    operands = nvfp4.random_operands(problem, "cpu")
    assert not matches_reference(operands, right_output(problem, operands).bfloat16().float())


def test_one_weight_projection_serves_other_activations(case):
    operands, out = case
    projection = project_weight(operands.weight, operands.weight_scale, operands.alpha)
    other = operands._replace(act=operands.act.flip(1))
    assert Check(other, projection).matches(right_output(PROBLEM, other))
    assert not Check(other, projection).matches(out)
