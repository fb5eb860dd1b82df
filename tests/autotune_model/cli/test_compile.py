import ast
import json
from concurrent.futures import Future
from itertools import product
from pathlib import Path

import pytest

from autotune_model.cli import main as cli
from autotune_model.cli.commands import compile as command
from autotune_model.runners.base import UnsupportedError
from autotune_model.runners.compile.kernel_cache import KernelCache
from autotune_model.runners.compile.kernel_file import is_intact
from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.runners.nvfp4 import W4A16
from autotune_model.runners.unified import UnifiedRunner
from autotune_model.tactics.device import Device
from autotune_model.tactics.problem import Problem
from tests.command_line import json_of

BACKENDS = {
    "sm_90a": {"cutedsl", "cutlass", "cuda_core"},
    "sm_100a": {"cutlass", "cuda_core"},
    "sm_103a": {"cutlass", "cuda_core"},
    "sm_107a": {"cutlass", "cuda_core"},
    "sm_120a": {"cuda_core"},
}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return KernelCache(tmp_path_factory.mktemp("kernels"), max_workers=1)


@pytest.mark.parametrize("arch", BACKENDS)
def test_a_sample_of_each_kernel_compiles_with_no_gpu(arch, cache, monkeypatch, capsys):
    wanted = command._wanted_kernels(arch, None, [Problem(0), Problem(0, op="grouped_gemm")])
    first_of_each_module = {spec.module: spec for spec in reversed(wanted)}.values()
    sample = {spec: wanted[spec] for spec in first_of_each_module}
    monkeypatch.setattr(command, "_wanted_kernels", lambda *arguments: sample)
    monkeypatch.setattr(command, "KernelCache", lambda *arguments, **options: cache)
    status = cli.main(["compile", "--arch", arch, "--output", str(cache.folder), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (status, report["failures"]) == (0, [])
    assert {kernel["backend"] for kernel in report["kernels"]} >= BACKENDS[arch] | {"quantize"}
    for kernel in report["kernels"]:
        ast.literal_eval(kernel["sub_tactic"])
        assert is_intact(Path(kernel["path"]))
        assert f"-arch {arch} ".encode() in Path(kernel["path"]).read_bytes()


@pytest.mark.parametrize("arch", BACKENDS)
def test_it_builds_every_kernel_that_a_runner_asks_for(arch):
    built = command._wanted_kernels(arch, None, [Problem(0), Problem(0, dtype=W4A16)])
    device = Device("GPU", int(arch[3:-1]), 132, 50 << 20, 228 << 10, 3e12, 1e15)
    asked = set()
    for backend, m, (n, k), (dtype, form) in product(
        BACKENDS[arch],
        (1, 3, 8, 31, 129, 4096),
        ((4096, 4096), (333, 464)),
        [
            *product(["nvfp4"], ((), ("bias",), ("column_major",), ("bias", "column_major"))),
            (W4A16, ()),
            (W4A16, ("feature_alpha",)),
        ],
    ):
        runner, problem = (
            UnifiedRunner(allowed_backends=backend),
            Problem(m, n, k, dtype, form=form),
        )
        try:
            tactics = runner.valid_tactics(problem, device)
        except UnsupportedError:
            continue
        asked.update(*(runner.kernels(problem, device, tactic) for tactic in tactics))
    assert asked
    assert asked - set(built) == set()


@pytest.mark.parametrize(
    ("flags", "epilogue_and_prob"),
    [
        ([], {("plain", False)}),
        (
            ["--expert-form=swiglu,quantized", "--expert-form=prob"],
            {("glu_quantized", False), ("plain", True)},
        ),
    ],
)
def test_only_the_expert_forms_that_are_named_are_built(
    flags, epilogue_and_prob, tmp_path, monkeypatch
):
    specs, done = [], Future()
    done.set_result(Path(__file__))
    monkeypatch.setattr(KernelCache, "compile", lambda self, spec: specs.append(spec) or done)
    json_of("compile", "--arch=sm_90a", "--output", tmp_path, *flags)
    grouped = [spec.parameters for spec in specs if spec.module.endswith("fused_grouped")]
    assert {(each[3], each[5]) for each in grouped} == epilogue_and_prob


def test_a_kernel_that_fails_is_reported(cache, monkeypatch, capsys):
    broken = KernelSpec("autotune_model.runners.kernels.cutlass_hopper", "sm_90a", ("int3",))
    monkeypatch.setattr(command, "_wanted_kernels", lambda *arguments: {broken: {}})
    monkeypatch.setattr(command, "KernelCache", lambda *arguments, **options: cache)
    assert cli.main(["compile", "--arch", "sm_90a"]) == 1
    assert "1 failed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arch", "sm_120a", "--backends", "cutlass"], "No kernels of cutlass run on sm_120a"),
        (["--arch", "sm_90a", "--backends", "marlin"], "must name some of"),
        (["--arch", "sm_90a", "--expert-form", "relu"], "not a form of the grouped GEMM"),
        (["--arch", "sm_90a", "--output", __file__], "test_compile.py"),
    ],
)
def test_bad_arguments_get_one_line(arguments, message, capsys):
    assert cli.main(["compile", *arguments]) == 2
    assert message in capsys.readouterr().err
