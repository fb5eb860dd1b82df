import pytest


@pytest.fixture(autouse=True)
def cache_dir(cache_dir):
    return cache_dir


@pytest.fixture
def gpu(monkeypatch):
    from tests.autotune_model.tuning.fake_gpu import FakeGpu

    fake = FakeGpu(monkeypatch)
    yield fake
    fake.restart()
