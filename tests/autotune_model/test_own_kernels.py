import math
import threading
from itertools import product

import numpy as np
import pytest
import torch

import autotune_model
from autotune_model.tactics.errors import InputError, TacticFailedError

CONFIGS = [{"a": a, "b": b} for a, b in product((1, 2, 4, 8, 16, 32, 64, 128, 256, 512), repeat=2)]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_MODEL_CACHE_DIR", str(tmp_path))


def cost(x, a, b):
    if a == 512:
        raise MemoryError("too large")
    return 1 + math.log2(a / 8) ** 2 + math.log2(b / 32) ** 2


def tuned(function=cost, configs=CONFIGS, **options):
    return autotune_model.tune(function, configs, timer=lambda call: call(), **options)


def test_it_finds_the_best_and_reports_what_failed(caplog):
    choice = tuned().choose(np.zeros(4))
    assert choice.config == {"a": 8, "b": 32}
    assert choice.tried < len(CONFIGS) / 2
    assert {(config["a"], why) for config, why in choice.failures} == {
        (512, "MemoryError('too large')")
    }
    assert "too large" in caplog.text


def test_if_all_fail_the_error_says_why():
    with pytest.raises(TacticFailedError, match=r"10 of 10 .* MemoryError\('too large'\)"):
        tuned(configs=CONFIGS[-10:])(np.zeros(4))


def test_a_saved_winner_serves_only_the_same_function_configs_and_sizes():
    x = np.zeros((4, 8))
    first = tuned().choose(x)
    assert tuned().choose(x)[:3] == (first.config, first.latency_us, 0)
    assert tuned().choose(np.zeros((4, 9))).tried
    assert tuned().choose(x.astype(np.float32)).tried
    assert tuned(configs=CONFIGS[1:]).choose(x).tried
    assert tuned(version="2").choose(x).tried


def test_one_size_teaches_the_next():
    function = tuned()
    first, second = (function.choose(np.zeros(rows)) for rows in (64, 128))
    assert second.config == first.config
    assert 0 < second.tried < 0.75 * first.tried


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_a_function_that_writes_to_its_argument_does_so_once(zeros):
    def add_one(x, step):
        x += 1

    x = zeros(3)
    autotune_model.tune(add_one, [{"step": 1}, {"step": 2}])(x)
    assert x.tolist() == [1, 1, 1]


def test_only_timed_configs_are_compiled_and_in_other_threads():
    threads = []
    function = tuned(compile=lambda x, a, b: threads.append(threading.current_thread()))
    assert function.choose(1).tried == len(threads)
    assert threading.current_thread() not in threads


def test_values_need_not_be_literals():
    configs = [{"f": lambda: 2.0, "tile": [1]}, {"f": lambda: 1.0, "tile": [1]}]
    for _ in range(2):
        assert tuned(lambda f, tile: f(), configs)() == 1


@pytest.mark.parametrize("configs", [[], [3], {"a": [1, 2]}])
def test_bad_configs_are_refused(configs):
    with pytest.raises(InputError, match="config"):
        tuned(configs=configs)


@pytest.mark.gpu
def test_on_a_gpu_the_quicker_way_wins():
    def power(x, repeats):
        for _ in range(repeats):
            result = x @ x
        return result

    x = torch.randn(1024, 1024, device="cuda")
    function = autotune_model.tune(power, [{"repeats": count} for count in (3, 1, 2)])
    torch.testing.assert_close(function(x), x @ x)
    assert function.choose(x).config == {"repeats": 1}
