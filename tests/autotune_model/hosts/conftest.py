import os
from unittest import mock

import pytest

from autotune_model.hosts import plugin
from benchmarks.stand_in import LINES, trtllm_stand_in
from benchmarks.stand_in.simulated_gpu import SimulatedGpu


@pytest.fixture(autouse=True)
def _own_environment(tmp_path):
    with mock.patch.dict(os.environ, AUTOTUNE_MODEL_CACHE_DIR=str(tmp_path / "cache")):
        plugin.uninstall()
        yield
        plugin.uninstall()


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
