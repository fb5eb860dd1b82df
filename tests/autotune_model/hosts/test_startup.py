"""The plugin reaches a fresh interpreter from a plain wheel install."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[3]

# A worker that knows nothing of us, but for the simulated GPU. Its variable arrives after the host
# has been imported, as with TensorRT-LLM's env_overrides.
WORKER = """
import os, sys, torch
from tensorrt_llm._torch import autotuner
from tensorrt_llm._torch.custom_ops import torch_custom_ops as ops
from simulated_gpu import SimulatedGpu

def count_launches(value):
    os.environ["TLLM_AUTOTUNE_MODEL"] = value
    autotuner.AutoTuner.get().clear_cache()
    gpu.launches = 0
    shapes = (64, 1024), (4096, 1024), (16384,), (524288,), (1,)
    with autotuner.autotune():
        torch.ops.trtllm.nvfp4_gemm(*map(torch.empty, shapes), torch.bfloat16)
    return gpu.launches

with SimulatedGpu().in_place_of_cuda() as gpu:
    ops.kernels = gpu
    print([count_launches(""), count_launches("1")])
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs code in a new environment that has our wheel, and borrows this one's libraries."""
    folder = tmp_path_factory.mktemp("wheel")
    hidden = shutil.ignore_patterns(".*", "benchmarks", "build", "*.egg-info", "tests")
    shutil.copytree(CHECKOUT, folder / "source", symlinks=True, ignore=hidden)
    venv.create(folder / "venv", symlinks=True)
    [site] = folder.glob("venv/lib/*/site-packages")
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--quiet"]
    pip = [sys.executable, "-m", "pip", "install", *offline, "--target", site, folder / "source"]
    subprocess.run(pip, check=True)
    libraries = [path for path in sys.path if path.endswith("-packages")]
    (site / "libraries.pth").write_text(
        "\n".join([*libraries, str(CHECKOUT / "benchmarks/stand_in")])
    )

    def run(code, **variables):
        command = [folder / "venv/bin/python", "-c", code]
        environment = {**os.environ, "PYTHONPATH": "", **variables}
        result = subprocess.run(command, capture_output=True, text=True, cwd=site, env=environment)
        assert result.returncode == 0, result.stderr
        return result

    return run


def test_start_up_imports_one_module_of_ours_and_nothing_heavy(python):
    loaded = python("import sys; print(*sys.modules)", TLLM_AUTOTUNE_MODEL="1").stdout.split()
    assert [name for name in loaded if "autotune_model" in name] == ["_autotune_model_startup"]
    assert not {"torch", "numpy", "typing", "logging"} & set(loaded)


def test_a_worker_is_sped_up_only_when_the_variable_is_set(python):
    result = python(WORKER)
    off, on = json.loads(result.stdout)
    assert on < off / 2, result.stderr
    assert result.stderr.count("in 7 problems") == 1


def test_a_broken_install_does_not_stop_the_host_from_loading(python):
    code = "import sys; sys.modules['platformdirs'] = None; import tensorrt_llm._torch.autotuner"
    assert "could not attach" in python(code).stderr
