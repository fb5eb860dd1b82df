import itertools
from dataclasses import replace

import pytest
import torch

from autotune_model.runners.grouped.check import GroupedCheck, random_grouped_operands
from autotune_model.runners.grouped.operands import empty_outputs
from autotune_model.runners.live_device import live_device
from autotune_model.runners.nvfp4 import W4A16, unswizzle_scales
from autotune_model.runners.unified import UnifiedRunner
from autotune_model.tactics.errors import InputError
from tests.grouped_problems import FORMS, grouped

pytestmark = pytest.mark.gpu

# Experts, M, N and K: a split K, then each size of tile, partial tiles, and a K that TMA refuses.
SIZES = [
    (5, 3, 320, 4096),
    (1, 27, 128, 2048),
    (130, 500, 448, 288),
    (37, 900, 704, 1056),
    (7, 2500, 576, 512),
    (9, 700, 192, 464),
]
GUARD_BYTES, GUARD = 1 << 16, 0x5A


def launches(problem):
    runner, device = UnifiedRunner(allowed_backends="cutedsl"), live_device(0)
    if device.sm_version != 90:
        pytest.skip("needs Hopper")
    candidates = runner.candidates(problem, device)
    return {each.sub_tactic: runner.bind(problem, device, each.tactic) for each in candidates}


def zeroed_outputs(problem):
    return [each if each is None else each.zero_() for each in empty_outputs(problem, "cuda")]


def assert_every_tactic_is_right(problem, operands=None):
    check = GroupedCheck(problem, operands or random_grouped_operands(problem, "cuda"))
    assert [name for name, launch in launches(problem).items() if not check.passes(launch)] == []


@pytest.mark.parametrize("prob", [(), ("prob",)], ids=["", "prob"])
@pytest.mark.parametrize("form", FORMS, ids=",".join)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_every_form_matches_the_reference(sizes, form, prob):
    assert_every_tactic_is_right(grouped(*sizes, form + prob))


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        ((), "bfloat16"),
        (("swiglu",), "bfloat16"),
        (("prob",), "bfloat16"),
        (("geglu", "prob"), "float16"),
    ],
    ids=str,
)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_16_bit_activations_with_gathered_rows_and_biases_or_without(sizes, form, dtype):
    problem = replace(grouped(*sizes, form, dtype), dtype=W4A16)
    operands = random_grouped_operands(problem, "cuda")
    operands = operands._replace(act=operands.act[: problem.m // 2])  # Later tokens are clamped.
    assert_every_tactic_is_right(problem, operands)
    act, alpha = random_grouped_operands(problem, "cuda").act, operands.alpha[:, 0].clone()
    assert_every_tactic_is_right(
        problem, operands._replace(act=act, alpha=alpha, bias=None, tokens=None)
    )


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("form", [(), ("swiglu",), FORMS[6], FORMS[8]], ids=",".join)
def test_other_output_types(form, dtype):
    assert_every_tactic_is_right(grouped(11, 600, 192, 256, (*form, "prob"), dtype))


@pytest.mark.parametrize(
    "problem",
    [
        grouped(6, 300, 77, 256),
        grouped(6, 300, 1002, 256),
        grouped(6, 300, 80, 256, ["quantized"]),
        grouped(6, 300, 96, 256, ["backward", "swiglu", "prob"]),
        grouped(1024, 9000, 64, 128),
        grouped(1, 6000, 2048, 128),
    ],
    ids=str,
)
def test_awkward_sizes(problem):
    assert_every_tactic_is_right(problem)


@pytest.mark.parametrize("form", FORMS, ids=",".join)
@pytest.mark.parametrize("m", [1, 77, 1000])
def test_one_group_needs_no_offsets(m, form):
    assert_every_tactic_is_right(grouped(1, m, 256, 1024, (*form, "no_offsets")))


@pytest.mark.parametrize("form", FORMS, ids=",".join)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_every_tactic_gives_the_same_bits_with_prob_at_one_or_without(sizes, form):
    operands = random_grouped_operands(grouped(*sizes, form), "cuda")
    results = []
    for words, prob in (form, None), ((*form, "prob"), torch.ones(sizes[1], device="cuda")):
        for launch in launches(problem := grouped(*sizes, words)).values():
            out, second = zeroed_outputs(problem)
            launch(*operands._replace(prob=prob), out, second)
            results.append([out] if second is None or "backward" in form else [out, second])
    for result in results[1:]:
        for got, first in zip(result, results[0], strict=True):
            assert torch.equal(got.view(torch.uint8), first.view(torch.uint8))


@pytest.mark.parametrize(
    "form", [(), ("prob", "quantized", "swiglu"), FORMS[7] + ("prob",)], ids=str
)
@pytest.mark.parametrize("m", [6, 50, 700])
def test_bad_offsets_write_nothing_outside_the_outputs(m, form):
    problem = grouped(4, m, 128, 2048, form)
    operands = random_grouped_operands(problem, "cuda")
    extremes = (-(2**31), -1, 0, m // 2, m, m + 1, 2**31 - 1)
    every_tactic = launches(problem).values()
    for offsets in list(itertools.product(extremes, repeat=4))[::97]:
        operands.offsets.copy_(torch.tensor(offsets))
        check = GroupedCheck(problem, operands)
        for launch in every_tactic:
            outputs = empty_outputs(problem, "cuda")
            guarded = [guarded_like(each) for each in outputs]
            outputs = outputs._make(inner for inner, _ in guarded)
            launch(*operands, *outputs)
            assert check.matches(outputs), offsets
            assert all(bool((guard == GUARD).all()) for _, guards in guarded for guard in guards)


def guarded_like(tensor):
    if tensor is None:
        return None, []
    whole = tensor.new_full((tensor.nbytes + 2 * GUARD_BYTES,), GUARD, dtype=torch.uint8)
    before, inner, after = whole.split([GUARD_BYTES, tensor.nbytes, GUARD_BYTES])
    return inner.view(tensor.dtype).view(tensor.shape), [before, after]


def test_scales_of_rows_in_no_group_and_of_the_padding_are_zero():
    for n in 80, 64:
        problem = grouped(2, 300, n, 256, ["quantized"])
        operands = random_grouped_operands(problem, "cuda")
        operands.offsets.copy_(torch.tensor([40, 100]))
        for launch in launches(problem).values():
            out, scales = empty_outputs(problem, "cuda")
            launch(*operands, out, scales.fill_(0x7F))
            assert scales.count_nonzero() == 100 * n // 16
            assert unswizzle_scales(scales, 300, n)[:100].all()


@pytest.mark.parametrize(("form", "message"), [((), "without prob"), (("prob",), "with prob")])
def test_a_kernel_of_the_other_form_refuses_before_launching(form, message):
    problem = grouped(2, 8, 64, 256, form)
    operands = random_grouped_operands(problem, "cuda")
    wrong = operands._replace(prob=None if form else torch.ones(8, device="cuda"))
    outputs = zeroed_outputs(problem)
    with pytest.raises(InputError, match=f"compiled {message}"):
        next(iter(launches(problem).values()))(*wrong, *outputs)
    assert not outputs[0].any()
