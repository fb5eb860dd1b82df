"""The ops' contract with torch, on the CPU and on a GPU where there is one."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from autotune_model import ops
from autotune_model.runners import nvfp4
from autotune_model.runners.check import matches_reference
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.problem import Problem

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def _no_saved_winners(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_MODEL_CACHE_DIR", str(tmp_path))


def arguments_of(problem, device):
    *operands, bias = nvfp4.random_operands(problem, device)
    dtype = getattr(torch, problem.output_dtype)
    return (*operands, dtype, None, bias, "column_major" in problem.form)


@pytest.mark.parametrize(
    "problem",
    [
        Problem(5, 256, 512),
        Problem(31, 200, 464, output_dtype="float16", form=("bias",)),
        Problem(129, 256, 512, output_dtype="float32", form=("column_major",)),
        Problem(8, 128, 256, groups=3, form=("bias", "column_major")),
    ],
    ids=str,
)
def test_gemm_is_right_and_passes_opcheck(device, problem):
    arguments = arguments_of(problem, device)
    out = torch.ops.autotune_model.nvfp4_gemm(*arguments)
    assert out.dtype == arguments[5]
    assert (out.mT if "column_major" in problem.form else out).is_contiguous()
    assert matches_reference((*arguments[:5], arguments[7]), out)
    torch.library.opcheck(ops.nvfp4_gemm, arguments)


def test_a_bias_that_is_a_parameter_gives_a_plain_output(device):
    *arguments, bias, _ = arguments_of(Problem(5, 256, 512, form=("bias",)), device)
    out = ops.nvfp4_gemm(*arguments, torch.nn.Parameter(bias))
    assert not out.requires_grad
    assert torch.equal(out, ops.nvfp4_gemm(*arguments, bias))


@pytest.mark.parametrize("k", [64, 464])
def test_no_tokens_give_an_empty_output(device, k):
    packed, scales = ops.nvfp4_quantize(
        torch.empty(0, k, device=device), torch.ones(1, device=device)
    )
    _, weight, _, weight_scale, alpha, _ = nvfp4.random_operands(Problem(1, 32, k), device)
    assert ops.nvfp4_gemm(packed, weight, scales, weight_scale, alpha, torch.half).shape == (0, 32)


@pytest.mark.parametrize("shape", [(5, 464), (2, 130, 64)])
def test_quantize_passes_opcheck_whatever_the_strides(device, shape):
    x = torch.randn(shape, device=device, dtype=torch.bfloat16).mT.contiguous().mT
    torch.library.opcheck(ops.nvfp4_quantize, (x, nvfp4.global_scale_of(x)))
    torch.library.opcheck(ops.nvfp4_quantize_dynamic, (x, torch.ones((), device=device)))


@pytest.mark.parametrize(
    ("element", "global_scale"),
    [(-21.0, 128), (0.0, 1), (1e-38, 1), (torch.nan, 1), (-torch.inf, 1)],
)
def test_a_dynamic_scale_is_undone_by_alpha_and_is_one_where_none_fits(
    device, element, global_scale
):
    x = torch.zeros(3, 64, device=device)
    x[1, 20] = element
    weight_global_scale = torch.full((1,), 4.0, device=device)
    *quantized, alpha = ops.nvfp4_quantize_dynamic(x.requires_grad_(), weight_global_scale)
    assert (alpha.tolist(), alpha.requires_grad) == ([1 / (4 * global_scale)], False)
    static = ops.nvfp4_quantize(x, x.new_full((1,), global_scale))
    assert all(map(torch.equal, quantized, static))


def test_a_dynamic_scale_passes_over_infinity_and_nan(device):
    x = torch.ones(3, 64, device=device)
    x[0, 1], x[0, 40], x[2, 5] = torch.inf, torch.nan, 21.0
    assert ops.nvfp4_quantize_dynamic(x, x.new_ones(1))[2].tolist() == [1 / 128]


def test_one_compiled_graph_serves_every_m(device):
    _, weight, _, weight_scale, alpha, _ = nvfp4.random_operands(Problem(1, 256, 512), device)
    global_scale = torch.full((1,), 400.0, device=device)

    def linear(x):
        packed, scales = torch.ops.autotune_model.nvfp4_quantize(x, global_scale)
        return torch.ops.autotune_model.nvfp4_gemm(
            packed, weight, scales, weight_scale, alpha, x.dtype
        )

    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(linear, backend=counter, fullgraph=True, dynamic=True)
    for m in (7, 2, 128, 129, 300):
        x = torch.randn(m, 512, device=device, dtype=torch.bfloat16)
        assert torch.equal(compiled(x), linear(x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("k", [464, 3696])
def test_stale_nan_in_the_allocator_reaches_no_result_eager_or_compiled(device, k):
    _, weight, _, weight_scale, alpha, _ = nvfp4.random_operands(Problem(1, 40, k), device)
    global_scale = torch.full((1,), 400.0, device=device)

    def linear(x):
        packed, scales = ops.nvfp4_quantize(x, global_scale)
        return packed, scales, ops.nvfp4_gemm(packed, weight, scales, weight_scale, alpha, x.dtype)

    torch.compiler.reset()
    for call in (linear, torch.compile(linear, backend="aot_eager", fullgraph=True, dynamic=True)):
        for m in (1, 31, 33, 129):
            x = torch.randn(m, k, device=device, dtype=torch.bfloat16)
            # Freed at once, so that the scales are likely to be given this memory.
            torch.full((nvfp4.scale_bytes(m, k),), nvfp4.E4M3_NAN, dtype=torch.uint8, device=device)
            packed, scales, out = call(x)
            assert nvfp4.E4M3_NAN not in scales
            assert matches_reference((packed, weight, scales, weight_scale, alpha), out)


@pytest.mark.parametrize(
    ("name", "x", "global_scale"),
    [
        ("x", torch.zeros(4, 32, dtype=torch.int32), torch.ones(1)),
        ("x", torch.zeros(4, 24), torch.ones(1)),
        ("x", torch.zeros(32), torch.ones(1)),
        ("global_scale", torch.zeros(4, 32), torch.ones(1).bfloat16()),
        ("global_scale", torch.zeros(4, 32), torch.ones(2)),
    ],
)
def test_quantize_names_a_wrong_argument(device, name, x, global_scale):
    with pytest.raises(InputError, match=f"^{name} must"):
        ops.nvfp4_quantize(x.to(device), global_scale.to(device))


def test_gemm_names_an_unknown_backend(device):
    with pytest.raises(InputError, match="allowed_backends"):
        ops.nvfp4_gemm(*arguments_of(Problem(1, 32, 64), device)[:6], "marlin")


def test_importing_is_light_and_never_starts_cuda(device):
    program = (
        "import sys, autotune_model; assert not {'torch', 'numpy'} & set(sys.modules); "
        "import torch, autotune_model.ops; assert not torch.cuda.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
