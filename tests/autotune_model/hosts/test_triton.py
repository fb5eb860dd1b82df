"""Triton's real autotuner and compiler. The driver is replaced, and timings are by formula."""

import logging
import math
import os
import subprocess
import sys
import threading
from itertools import product
from types import SimpleNamespace

import pytest
import torch

import autotune_model

triton = pytest.importorskip("triton")
tl = triton.language
Autotuner = triton.runtime.Autotuner

CONFIGS = [
    triton.Config({"ROWS": rows, "BLOCK": block}, num_warps=warps)
    for rows, block, warps in product(
        (1, 2, 4, 8, 16), (64, 128, 256, 512, 1024, 2048), (1, 2, 4, 8)
    )
]


def latency_ms(ROWS, BLOCK, num_warps, **_):
    return (
        1 + math.log2(ROWS / 4) ** 2 + math.log2(BLOCK / 512) ** 2 + math.log2(num_warps / 2) ** 2
    )


@triton.jit
def add_one(x, size, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at) + 1)


class Kernel:
    """A decorator under the autotuner, as ``triton.heuristics`` is, that launches on the CPU."""

    fn, arg_names = add_one, add_one.arg_names

    def __init__(self):
        self.launched, self.compiled, self.errors = [], [], {}

    def run(self, x, size, *, grid, warmup, **config):
        (self.compiled if warmup else self.launched).append(config)
        if error := self.errors.get(config["BLOCK"]):
            raise error
        if not warmup:
            x += 1

    def do_bench(self, call, quantiles):
        call()
        return [latency_ms(**self.launched[-1])] * len(quantiles)

    def tuned(self, configs=CONFIGS, **options):
        return triton.autotune(configs, ["size"], do_bench=self.do_bench, **options)(self)

    def tried(self):
        return {repr(each) for each in self.launched}


@pytest.fixture
def kernel(monkeypatch, tmp_path):
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setenv("AUTOTUNE_MODEL_HOSTS", "triton")
    autotune_model.install()
    return Kernel()


def call(tuned, size=100):
    x = torch.zeros(1)
    tuned[(1,)](x, size)
    return x.item()


def test_it_compiles_only_what_it_times_and_finds_the_best(kernel, saved):
    call(tuned := kernel.tuned())
    assert latency_ms(**tuned.best_config.all_kwargs()) == 1
    assert {repr(each) for each in kernel.compiled} == kernel.tried()
    (op,) = saved()["ops"]
    assert op["tried"] == len(kernel.tried()) <= op["tactics"] / 3


def test_a_later_size_times_fewer(kernel):
    call(tuned := kernel.tuned())
    first = len(kernel.launched)
    call(tuned, 120)
    assert len(kernel.launched) - first < 0.75 * first
    assert latency_ms(**tuned.best_config.all_kwargs()) == 1


@pytest.mark.parametrize("option", ["restore_value", "reset_to_zero"])
def test_tuning_leaves_no_trace_in_the_arguments(kernel, option):
    assert call(kernel.tuned(**{option: ["x"]})) == 1


def test_pruned_configs_never_run(kernel):
    def prune(configs, named, **_):
        return [each for each in configs if each.kwargs["BLOCK"] != 512]

    call(kernel.tuned(prune_configs_by={"early_config_prune": prune}))
    assert all(each["BLOCK"] != 512 for each in kernel.launched + kernel.compiled)


def test_a_config_that_does_not_fit_is_passed_over(kernel):
    kernel.errors[512] = triton.runtime.OutOfResources(2, 1, "shared memory")
    call(tuned := kernel.tuned())
    assert latency_ms(**tuned.best_config.all_kwargs()) == 2


def test_a_kernels_own_error_is_raised_and_not_blamed_on_us(kernel, caplog):
    kernel.errors[512] = ZeroDivisionError()
    with pytest.raises(ZeroDivisionError):
        call(kernel.tuned())
    assert "standing aside" not in caplog.text


def test_an_error_of_ours_costs_one_warning_and_the_stock_sweep(kernel, caplog, monkeypatch):
    monkeypatch.setattr("autotune_model.search.Search.run_trial", None)
    call(tuned := kernel.tuned())
    call(tuned, 200)
    assert len(kernel.launched) == 2 * (len(CONFIGS) + 1)
    assert [each.levelno for each in caplog.records].count(logging.WARNING) == 1


def test_our_picks_on_disk_serve_us_but_not_the_stock_tuner(kernel):
    def launches():
        kernel.launched.clear()
        call(kernel.tuned(cache_results=True))
        return len(kernel.launched)

    assert launches() > 1
    assert launches() == 1
    autotune_model.uninstall()
    assert launches() == len(CONFIGS) + 1
    autotune_model.install("thorough")
    assert launches() == 1


def test_with_a_warm_cache_one_line_says_that_we_are_on(kernel, caplog):
    call(kernel.tuned(cache_results=True))
    autotune_model.uninstall()
    autotune_model.install()
    caplog.clear()
    for _ in range(2):
        call(kernel.tuned(cache_results=True))
    assert caplog.text.count("autotune-model is on, and Triton had nothing to tune") == 1


def test_a_summary_that_cannot_be_written_does_not_stop_the_kernel(kernel, monkeypatch, caplog):
    monkeypatch.setattr("autotune_model.tactics.settings.summaries_dir", lambda: 1 / 0)
    call(kernel.tuned(cache_results=True))
    assert kernel.launched
    assert caplog.text.count("is standing aside") == 1


def test_a_users_timer_among_ranks_is_left_alone_and_named_once(kernel, monkeypatch, saved):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    for _ in range(2):
        call(kernel.tuned())
    assert len(kernel.tried()) == len(CONFIGS)
    assert [op["left_alone"] for op in saved()["ops"]] == ["its do_bench may wait for other ranks"]


def test_an_audit_sweeps_too(kernel, saved):
    autotune_model.install("audit")
    call(kernel.tuned())
    assert len(kernel.tried()) == len(CONFIGS)
    assert [row["regret"] for row in saved()["problems"]] == [0]


def test_a_round_compiles_in_other_threads_even_past_a_failure(kernel, monkeypatch):
    threads, compile = [], triton.compiler.compile

    def noting(*args, **kwargs):
        threads.append(threading.current_thread())
        return compile(*args, **kwargs)

    monkeypatch.setattr(triton.compiler, "compile", noting)
    configs = [triton.Config({"ROWS": 1, "BLOCK": block}) for block in (64, 100, 128)]
    tuned = triton.autotune(configs, [], do_bench=lambda call, quantiles: 1.0)(add_one)
    with pytest.raises(AttributeError):  # The winner's launch needs a real driver.
        tuned[(1,)](torch.zeros(128), 1)
    assert len(set(threads[:3]) - {threading.current_thread()}) > 1
    assert triton.runtime._async_compile.active_mode.get() is None


def test_hosts_can_be_narrowed_and_uninstall_restores(kernel, monkeypatch):
    autotune_model.uninstall()
    assert Autotuner._bench.__module__ == Autotuner.__module__
    monkeypatch.setenv("AUTOTUNE_MODEL_HOSTS", "flashinfer")
    autotune_model.install()
    call(kernel.tuned())
    assert len(kernel.tried()) == len(CONFIGS)


def test_a_version_that_does_not_fit_gets_one_warning(kernel, monkeypatch, caplog):
    autotune_model.uninstall()
    monkeypatch.delattr(Autotuner, "check_disk_cache")
    autotune_model.install()
    autotune_model.install()
    call(kernel.tuned())
    assert len(kernel.tried()) == len(CONFIGS)
    assert caplog.text.count("Autotuner.check_disk_cache is missing") == 1


@pytest.mark.parametrize("switch", [None, "1"])
def test_importing_triton_loads_the_plugin_only_with_the_switch_on(switch):
    code = (
        "import sys, _autotune_model_startup as startup; startup.watch(); import triton; "
        "print(triton.runtime.Autotuner._bench.__module__, 'autotune_model' in sys.modules, "
        "'torch' in sys.modules)"
    )
    variables = {"AUTOTUNE_MODEL_HOSTS": "triton"} | (
        {"TLLM_AUTOTUNE_MODEL": "1"} if switch else {}
    )
    out = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | variables, text=True
    )
    owner = "autotune_model.hosts.triton.adapter" if switch else "triton.runtime.autotuner"
    assert out.split() == [owner, str(bool(switch)), "False"]
