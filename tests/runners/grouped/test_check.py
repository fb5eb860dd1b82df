import pytest
import torch

from autotune_model.runners.grouped import check as check_module
from autotune_model.runners.grouped.check import (
    GroupedCheck,
    random_grouped_operands,
    skewed_offsets,
)
from autotune_model.runners.grouped.operands import empty_outputs
from autotune_model.runners.grouped.reference import write_reference
from autotune_model.tactics.grouped_form import form_of
from tests.grouped_problems import FORMS, grouped


def reference(problem, operands):
    outputs = empty_outputs(problem, "cpu")
    write_reference(operands, form_of(problem.form), outputs)
    return outputs


@pytest.mark.parametrize("form", FORMS, ids=",".join)
def test_the_check_passes_the_reference_and_no_faulty_kernel(form):
    problem = grouped(4, 90, 128, 128, (*form, "prob"))
    operands = random_grouped_operands(problem, "cpu")
    check = GroupedCheck(problem, operands)
    assert check.matches(reference(problem, operands))
    assert not check.passes(lambda *tensors: None)
    for faulty in (
        operands._replace(alpha=operands.alpha * 1.03),
        operands._replace(alpha=operands.alpha.roll(1)),
        operands._replace(prob=None),
        operands._replace(offsets=operands.offsets + 1),
    ):
        outputs = empty_outputs(problem, "cpu")
        write_reference(faulty, form_of(form), outputs)
        assert not check.matches(outputs)
    for which in range(1 if form_of(form).variant is None else 2):
        outputs = reference(problem, operands)
        first = outputs[which].view(-1)[:1]
        first.copy_(first + 1 if first.is_floating_point() else first ^ 0x24)
        assert not check.matches(outputs)


@pytest.mark.parametrize("form", [("quantized", "swiglu"), ("backward", "geglu")], ids=",".join)
def test_a_sampled_check_still_sees_a_groups_edge_and_any_tile(form, monkeypatch):
    monkeypatch.setattr(check_module, "_CHECKED_ELEMENTS", 1 << 13)
    problem = grouped(4, 400, 128, 128, (*form, "prob"))
    operands = random_grouped_operands(problem, "cpu")
    check, edge = GroupedCheck(problem, operands), int(operands.offsets[1])
    assert check.matches(reference(problem, operands))
    for rows in slice(edge - 1, edge), slice(edge, edge + 1), slice(200, 208):
        outputs = reference(problem, operands)
        outputs.out[rows] = 0
        assert not check.matches(outputs)


def test_routing_is_skewed_repeatable_and_covers_every_row():
    offsets = skewed_offsets(32768, 128)
    sizes = offsets.diff(prepend=torch.zeros(1))
    assert (offsets[-1], offsets.dtype) == (32768, torch.int32)
    assert sizes.min() >= 0
    assert 3 < sizes.max() / 256 < 8
    assert torch.equal(offsets, skewed_offsets(32768, 128))
