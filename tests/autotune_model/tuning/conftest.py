import pytest


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_MODEL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def gpu(monkeypatch):
    from tests.autotune_model.tuning.fake_gpu import FakeGpu

    fake = FakeGpu(monkeypatch)
    yield fake
    fake.restart()
