"""No Blackwell GPU runs these. They check our calls against the real package, and our own part."""

import inspect
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from autotune_model.runners import nvfp4
from autotune_model.runners.backends import cublaslt
from autotune_model.runners.backends import cudnn as backend
from autotune_model.runners.base import UnsupportedError
from autotune_model.runners.grouped.check import GroupedCheck, random_grouped_operands
from autotune_model.runners.grouped.operands import GroupedOperands, empty_outputs
from autotune_model.runners.grouped.reference import write_reference
from autotune_model.runners.unified import UnifiedRunner
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.grouped_form import form_of
from autotune_model.tactics.known_devices import known_device
from tests.grouped_problems import FORMS, grouped

cudnn = pytest.importorskip("cudnn")
B200 = known_device("NVIDIA B200")


@pytest.mark.parametrize("sm_version", [100, 107])
def test_the_package_accepts_every_call_and_compiles_its_three_kernels(sm_version):
    command = [sys.executable, "-m", "tests.runners.backends.cudnn_without_gpu", str(sm_version)]
    root = Path(__file__).parents[3]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    compiled = [line for line in done.stdout.splitlines() if line.startswith("compiled")]
    assert [line.endswith("rubin") for line in compiled] == [sm_version == 107] * 3


@pytest.fixture
def calls(monkeypatch):
    """The reference stands in for the kernels, and insists on what they need."""
    seen = []

    def stand_in(real):
        def wrapper(**given):
            inspect.signature(real).bind(**given)
            seen.append(given)
            return run_reference(given)

        return wrapper

    for kind in "quant", "glu", "dglu":
        name = f"grouped_gemm_{kind}_wrapper_sm100"
        monkeypatch.setattr(cudnn, name, stand_in(getattr(cudnn, name)))
    monkeypatch.setattr(backend, "quantize_on_gpu", nvfp4.quantize)
    return seen


def run_reference(given):
    names = ("a_tensor", "b_tensor", "sfa_tensor", "sfb_tensor", "alpha_tensor", "padded_offsets")
    operands = GroupedOperands(*map(given.get, (*names, "prob_tensor", "c_tensor")))
    (m, half_k), (experts, n, _) = operands.act.shape, operands.weight.shape
    if given["use_single_group_runtime_offsets"]:
        operands = operands._replace(offsets=torch.tensor([m]))
    ends = operands.offsets.tolist()
    assert all(end % 256 == 0 for end in [m, *ends])
    assert [0, *ends, m] == sorted([0, *ends, m])
    function = given.get("act_func", "")
    words = ("backward", function[1:]) if function[:1] == "d" else ("preactivation", function)
    words = words * bool(function) + ("prob",) * (operands.prob is not None)
    problem = grouped(experts, m, n, 2 * half_k, words)
    outputs = empty_outputs(problem, "cpu")
    write_reference(operands, form_of(problem.form), outputs)
    if given.get("dprob_tensor") is not None:
        given["dprob_tensor"] += outputs.second
    return {"d_tensor": outputs.out, "d_row_tensor": outputs.out, "c_tensor": outputs.second}


def launch_of(problem):
    runner = backend.CudnnRunner()
    return runner.bind(problem, B200, runner.candidates(problem, B200)[0].sub_tactic)


@pytest.mark.parametrize("form", FORMS, ids=",".join)
@pytest.mark.parametrize(
    "offsets", [[256, 256, 512], [0, 256, 300], [1, 100, 399], [-9, 256, 7], None], ids=str
)
def test_our_padding_and_unpacking_keep_the_result(offsets, form, calls):
    if offsets is None:
        problem = grouped(1, 77, 64, 64, (*form, "no_offsets"))
    else:
        problem = grouped(3, max(*offsets, 300), 64, 64, (*form, "prob"))
    operands = random_grouped_operands(problem, "cpu")
    if offsets:
        operands.offsets.copy_(torch.tensor(offsets))
    assert GroupedCheck(problem, operands).passes(launch_of(problem))
    assert len(calls) == 1


def test_rows_in_no_group_have_no_gradient_of_prob(calls):
    problem = grouped(2, 512, 64, 64, ["backward", "swiglu", "prob"])
    operands = random_grouped_operands(problem, "cpu")
    operands.offsets.copy_(torch.tensor([100, 356]))
    outputs = empty_outputs(problem, "cpu")
    launch_of(problem)(*operands, *outputs)
    assert outputs.second[:356].all()
    assert not outputs.second[356:].any()


def test_the_other_form_is_refused_before_any_call(calls):
    problem = grouped(2, 256, 64, 64)
    operands = random_grouped_operands(problem, "cpu")._replace(prob=torch.ones(256))
    with pytest.raises(InputError, match="compiled without prob"):
        launch_of(problem)(*operands, *empty_outputs(problem, "cpu"))
    assert not calls


def test_16_bit_activations_get_batched_matmuls_only_where_our_kernel_cannot_run(monkeypatch):
    monkeypatch.setattr(cublaslt, "_version", lambda: "")
    problem = replace(grouped(8, 512, 64, 64), dtype=nvfp4.W4A16)
    for device, name in (B200, "cublaslt"), (known_device("NVIDIA H200"), "cutedsl"):
        assert {each.backend for each in UnifiedRunner().candidates(problem, device)} == {name}


def test_it_is_the_only_grouped_backend_on_blackwell_and_says_what_it_cannot_do():
    runner = UnifiedRunner()
    assert {each.backend for each in runner.candidates(grouped(8, 512, 64, 64), B200)} == {"cudnn"}
    with pytest.raises(UnsupportedError, match="K must be a multiple of 64"):
        runner.candidates(grouped(8, 512, 64, 96), B200)
