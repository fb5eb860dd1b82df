import json
import os
import warnings
from unittest import mock

import pytest

from autotune_model.hosts import plugin
from autotune_model.tactics import settings
from benchmarks.stand_in import LINES, trtllm_stand_in
from benchmarks.stand_in.simulated_gpu import SimulatedGpu


@pytest.fixture(autouse=True)
def _own_environment(tmp_path):
    with mock.patch.dict(os.environ, AUTOTUNE_MODEL_CACHE_DIR=str(tmp_path / "cache")):
        plugin.uninstall()
        yield
        plugin.uninstall()


@pytest.fixture
def saved():
    """Gives the last summary, once all is on disk."""

    def read():
        plugin.uninstall()
        (path,) = settings.summaries_dir().glob("*.json")
        return json.loads(path.read_text())

    return read


@pytest.fixture
def gpu():
    with SimulatedGpu().in_place_of_cuda() as simulated:
        yield simulated


@pytest.fixture(params=LINES)
def trtllm(request, gpu):
    with trtllm_stand_in(request.param) as host:
        host.ops.kernels = gpu
        host.tuner = host.autotuner.AutoTuner.get()
        yield host


@pytest.fixture(scope="session")
def module(tmp_path_factory):
    home = {"FLASHINFER_WORKSPACE_BASE": str(tmp_path_factory.mktemp("flashinfer"))}
    with mock.patch.dict(os.environ, home), warnings.catch_warnings(record=True):
        return pytest.importorskip("flashinfer.autotuner", reason="it needs Python 3.11 or later")


@pytest.fixture
def host(module, gpu, monkeypatch):
    """Only what would launch a kernel of FlashInfer's own is replaced."""
    for name in ("delay_kernel", "get_trtllm_utils_module", "profile_graph_pool"):
        monkeypatch.setattr(module.autotuner, name, lambda *_: None, raising=False)
    monkeypatch.setenv("FLASHINFER_AUTOTUNE_TIMER", "cuda_event")
    monkeypatch.setattr(module.AutoTuner, "_instance", None)
    return module
