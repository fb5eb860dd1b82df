import pytest
import torch

from autotune_model.runners.nvfp4 import random_operands
from autotune_model.runners.operands import empty_output, problem_of
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.problem import Problem

PROBLEM = Problem(3, 5, 48, form=("bias",))


def arguments(problem=PROBLEM):
    operands = random_operands(problem, "cpu")._asdict()
    return {"act_fp4": operands.pop("act"), **operands, "output_dtype": torch.bfloat16}


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


def test_every_option_reaches_the_problem():
    problem = Problem(129, 7, 464, groups=3, form=("bias", "column_major"))
    assert problem_of(**arguments(problem), column_major=True) == problem
    assert empty_output(problem, "cpu").stride() == (129 * 7, 1, 129)


def test_torchs_own_fp4_and_fp8_dtypes_are_taken():
    given = arguments()
    given["weight"] = given["weight"].view(torch.float4_e2m1fn_x2)
    given["weight_scale"] = given["weight_scale"].view(torch.float8_e4m3fn)
    assert problem_of(**given) == PROBLEM


def test_a_batch_of_one_can_keep_its_dimension():
    assert empty_output(PROBLEM, "cpu", batched=True).shape == (1, 3, 5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("act_fp4", torch.zeros(3, 24)),
        ("act_fp4", zeros(24)),
        ("act_fp4", zeros(3, 48)[:, ::2]),
        ("act_fp4", zeros(4, 24)[1:]),
        ("weight", zeros(5, 32)),
        ("weight", zeros(24)),
        ("weight", zeros(1, 5, 24)),
        ("weight", zeros(5, 24).to("meta")),
        ("act_sf", zeros(3, 3)),  # Not swizzled.
        ("act_sf", zeros(8 * 4)),  # In the 8 x 4 tiles of another library.
        ("weight_scale", torch.zeros(512, dtype=torch.bfloat16)),
        ("alpha", torch.ones(1, dtype=torch.bfloat16)),
        ("alpha", torch.ones(2)),
        ("bias", torch.zeros(5)),
        ("bias", torch.zeros(1, 5, dtype=torch.bfloat16)),
        ("output_dtype", torch.int8),
    ],
)
def test_the_error_names_the_wrong_argument(name, value):
    with pytest.raises(InputError, match=f"^{name} "):
        problem_of(**{**arguments(), name: value})


@pytest.mark.parametrize("half_k", [0, 12])
def test_k_is_a_positive_number_of_blocks(half_k):
    with pytest.raises(InputError, match="positive multiple of 16"):
        problem_of(**{**arguments(), "act_fp4": zeros(3, half_k), "weight": zeros(5, half_k)})
