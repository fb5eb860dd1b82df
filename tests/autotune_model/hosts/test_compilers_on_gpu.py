"""Triton and Inductor as users run them, on a real GPU."""

import logging

import pytest
import torch

import autotune_model

pytestmark = pytest.mark.gpu

triton = pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def _with_the_plugin_and_no_warning(caplog, tmp_path):
    from torch._inductor.utils import fresh_cache

    autotune_model.install()
    with fresh_cache(dir=tmp_path):
        yield
    torch._dynamo.reset()
    ours = [each for each in caplog.get_records("call") if each.name.startswith("autotune_model")]
    assert [each.getMessage() for each in ours if each.levelno >= logging.WARNING] == []


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16) / shape[-1] ** 0.25


def assert_close(ours, expected):
    assert (ours - expected).float().norm() < 0.02 * expected.float().norm()


def test_a_triton_kernel_is_right_after_a_few_of_its_configs(saved):
    from benchmarks.harness.compiler_workloads import matmul, matmul_configs

    kernel = triton.autotune(matmul_configs(), key=["M", "N", "K"])(matmul)
    m, n, k = 200, 1024, 512
    x, weight, out = random(m, k), random(n, k), random(m, n)
    kernel[lambda c: (triton.cdiv(m, c["BLOCK_M"]) * (n // c["BLOCK_N"]),)](x, weight, out, m, n, k)
    assert_close(out, x @ weight.T)
    (op,) = saved()["ops"]
    assert op["compiles"] < op["tactics"] / 4


@pytest.mark.parametrize(
    ("function", "shapes", "is_dynamic"),
    [
        (lambda x, w, bias: torch.addmm(bias, x, w).relu(), [(96, 512), (512, 768), (768,)], True),
        (lambda x, w: torch.bmm(x, w).softmax(-1), [(6, 128, 64), (6, 64, 256)], False),
        (torch.conv2d, [(2, 32, 16, 16), (64, 32, 3, 3)], False),
    ],
    ids=["addmm", "bmm", "conv"],
)
def test_max_autotune_gives_eagers_result(function, shapes, is_dynamic, saved):
    operands = [random(*shape) for shape in shapes]
    compiled = torch.compile(lambda *a: function(*a), mode="max-autotune", dynamic=is_dynamic)
    assert_close(compiled(*operands), function(*operands))
    assert all(op["tried"] for op in saved()["ops"])
