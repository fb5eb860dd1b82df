"""Inductor's real lowering and templates, on the CPU. Timings are by formula, and ATen wins."""

import logging
from types import SimpleNamespace

import pytest
import torch

import autotune_model
from autotune_model.tactics.known_devices import known_device

triton = pytest.importorskip("triton")


@pytest.fixture
def host(monkeypatch, tmp_path):
    from torch._inductor import compile_fx, config, select_algorithm  # noqa: F401
    from torch._inductor.utils import fresh_cache

    host = SimpleNamespace(generated=[], timed=[], reports=[], module=select_algorithm)
    template, caller = select_algorithm.TritonTemplate, select_algorithm.TritonTemplateCaller
    generate = template.generate

    def noting(self, *args, **kwargs):
        host.generated.append(kwargs)
        return generate(self, *args, **kwargs)

    def time_ms(choice, *args, out):
        host.timed.append(choice.description)
        return 1 + 1 / choice.annotations["ktc"].params.to_kwargs()["BLOCK_N"]

    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    driver = SimpleNamespace(get_current_target=lambda: target)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(template, "generate", noting)
    monkeypatch.setattr(caller, "benchmark", time_ms)
    monkeypatch.setattr(caller, "precompile", lambda choice: None)
    monkeypatch.setattr(select_algorithm.ExternKernelCaller, "benchmark", lambda *_, out: 0.5)
    h100 = known_device("h100")
    monkeypatch.setattr("autotune_model.hosts.inductor.describe.gpu_or_cpu", lambda index: h100)
    monkeypatch.setenv("AUTOTUNE_MODEL_HOSTS", "inductor")
    options = {"cpu_backend": "triton", "max_autotune_gemm_backends": "ATEN,TRITON"}
    select_algorithm.add_feedback_saver(lambda timings, *_: host.reports.append(timings))
    with config.patch(max_autotune=True, compile_threads=1, **options), fresh_cache(dir=tmp_path):
        yield host
    select_algorithm.clear_feedback_savers()
    torch._dynamo.reset()


def compile_and_check(layers=1):
    def chain(x, weights):
        for weight in weights:
            x = x @ weight
        return x

    x, weights = torch.randn(512, 256), [torch.randn(256, 256) / 16 for _ in range(layers)]
    torch.testing.assert_close(torch.compile(chain, dynamic=False)(x, weights), chain(x, weights))


def test_only_a_shortlist_is_generated_and_the_host_sees_its_timings(host, saved):
    autotune_model.install()
    compile_and_check()
    (op,) = saved()["ops"]
    assert len(host.generated) == len(set(host.timed)) == op["tried"] < op["tactics"] / 2
    assert op["expected_regret_pct"] > 0  # From those that were never generated.
    (report,) = host.reports
    assert len(report) == op["tried"] + 1
    assert min(report.values()) == 0.5


def test_layers_that_repeat_are_timed_once(host, saved):
    autotune_model.install()
    compile_and_check(layers=3)
    assert sum(op["problems"] for op in saved()["ops"]) == 1
    assert len(host.reports) == 3


def test_a_long_shortlist_is_searched_in_rounds(host, monkeypatch):
    monkeypatch.setattr("autotune_model.hosts.inductor.selection.LEAST_SHORTLIST", 100)
    monkeypatch.setattr("autotune_model.search.rounds.MAX_ROUNDS", 1)
    autotune_model.install()
    compile_and_check()
    assert len(host.reports[0]) - 1 == len(set(host.timed)) < len(host.generated)


def test_an_audit_times_every_choice(host, saved):
    autotune_model.install("audit")
    compile_and_check()
    (row,) = saved()["problems"]
    assert row["candidates"] == len(host.generated) == len(host.reports[0]) - 1 > len(row["timed"])


def test_an_error_of_ours_costs_one_warning_and_the_stock_sweep(host, monkeypatch, caplog):
    monkeypatch.setattr("autotune_model.search.Search.run_trial", None)
    autotune_model.install()
    compile_and_check()
    assert len(host.timed) == len(host.generated)
    ours = [each for each in caplog.records if each.name.startswith("autotune_model")]
    assert [each.levelno for each in ours] == [logging.WARNING, logging.INFO]
    assert "left to the host, as we failed with TypeError" in ours[-1].getMessage()


def test_a_graph_from_the_hosts_cache_gets_one_line(host, caplog):
    autotune_model.install()
    compile_and_check()
    autotune_model.uninstall()
    autotune_model.install()
    host.timed.clear()
    caplog.clear()
    for _ in range(2):
        torch._dynamo.reset()
        compile_and_check()
    assert not host.timed
    assert caplog.text.count("autotune-model is on, and Inductor had nothing to tune") == 1


def test_uninstall_restores_the_host(host):
    before = dict(vars(host.module.AlgorithmSelectorCache))
    autotune_model.install()
    assert dict(vars(host.module.AlgorithmSelectorCache)) != before
    autotune_model.uninstall()
    assert dict(vars(host.module.AlgorithmSelectorCache)) == before
