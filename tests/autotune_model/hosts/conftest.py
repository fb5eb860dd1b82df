import importlib.util
import json
import os
from unittest import mock

import pytest

from autotune_model.hosts import plugin
from autotune_model.tactics import settings
from benchmarks.stand_in import LINES, trtllm_stand_in
from benchmarks.stand_in.flashinfer_on_cpu import flashinfer_on_cpu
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


@pytest.fixture
def host(gpu):
    if importlib.util.find_spec("flashinfer") is None:
        pytest.skip("FlashInfer needs Python 3.11 or later")
    with flashinfer_on_cpu() as module:
        yield module
