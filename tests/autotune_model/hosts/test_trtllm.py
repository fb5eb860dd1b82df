"""The TensorRT-LLM adapter, against the stand-in on a simulated GPU."""

import logging
import os
import re
import statistics
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from autotune_model.cost_models.predictor import Predictor
from autotune_model.cost_models.timing_store import TimingStore
from autotune_model.hosts.plugin import install, uninstall
from autotune_model.tactics import settings
from tests.autotune_model.hosts.warm_up import ALL_BACKENDS, operands, trtllm_gemm, trtllm_winners


def warm_up(trtllm, m=64, **options):
    with trtllm.autotuner.autotune():
        trtllm_gemm(m, **options)
    return trtllm_winners(trtllm.tuner)


def best_us(gpu, shape):
    return min(gpu.latency_us(*shape, tactic) for tactic in gpu.trtllm_tactics(shape[0]))


def swept_everything(gpu):
    return all(set(ran) == set(gpu.trtllm_tactics(m)) for (m, _, _), ran in gpu.launched.items())


def our_warnings(caplog):
    return [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]


def test_few_tactics_run_and_the_winners_are_close_to_the_best(trtllm, gpu, caplog):
    install()
    winners = warm_up(trtllm, 2048)
    assert not our_warnings(caplog)
    assert len(winners) == 12
    assert gpu.launches < 12 * 160 * 14 / 6
    assert len(gpu.compiled) < 120 / 3
    regrets = [
        gpu.latency_us(*shape, won) / best_us(gpu, shape) - 1 for shape, (won, _) in winners.items()
    ]
    assert statistics.mean(regrets) < 0.03


@pytest.mark.parametrize("effort", ["predict", "default"])
def test_only_measured_times_reach_the_cache(trtllm, gpu, effort):
    install(effort)
    winners = warm_up(trtllm)
    assert len(winners) == 7
    for shape, (tactic, time_ms) in winners.items():
        assert 1e3 * time_ms == pytest.approx(gpu.latency_us(*shape, tactic))


def test_cache_file_has_the_same_keys_and_serves_without_the_plugin(trtllm, gpu, tmp_path):
    with trtllm.autotuner.autotune():
        trtllm_gemm(4)
    assert swept_everything(gpu)
    keys = set(trtllm.tuner.profiling_cache.cache)
    trtllm.tuner.clear_cache()
    install()
    with trtllm.autotuner.autotune(cache_path=tmp_path / "cache.json"):
        trtllm_gemm(4)
    winners = trtllm_winners(trtllm.tuner)
    uninstall()
    trtllm.tuner.clear_cache()
    with trtllm.autotuner.autotune(False, cache_path=tmp_path / "cache.json"):
        trtllm_gemm(3)
    assert set(trtllm.tuner.profiling_cache.cache) == keys
    assert gpu.last_tactic == winners[2, 7168, 2048][0]


def test_none_of_our_code_runs_at_inference(trtllm):
    install()
    warm_up(trtllm, 2)
    runner = trtllm.ops.NVFP4GemmUnifiedRunner(0, torch.bfloat16, ["cutlass"])
    inputs, modules = operands(2, 7168, 2048), set()
    sys.setprofile(lambda frame, *_: modules.add(frame.f_globals["__name__"]))
    trtllm.tuner.choose_one("trtllm::nvfp4_gemm::gemm", [runner], runner.tuning_config, inputs)
    sys.setprofile(None)
    assert "tensorrt_llm._torch.autotuner" in modules
    assert not [name for name in modules if name.startswith("autotune_model")]


def test_uninstall_leaves_the_host_as_it_was_even_while_tuning(trtllm, gpu):
    before = dict(vars(trtllm.autotuner.AutoTuner)), set(vars(trtllm.tuner))
    with trtllm.autotuner.autotune():
        install()
        install()
        trtllm_gemm(1)
        assert not swept_everything(gpu)
        uninstall()
        gpu.launched.clear()
        trtllm_gemm(1, n=256)
    assert swept_everything(gpu)
    assert (dict(vars(trtllm.autotuner.AutoTuner)), set(vars(trtllm.tuner))) == before


@pytest.mark.parametrize(("value", "is_on"), [("1", True), ("thorough", True), ("0", False)])
def test_the_variable_is_read_when_tuning_starts(trtllm, gpu, value, is_on):
    install()
    os.environ["TLLM_AUTOTUNE_MODEL"] = value
    warm_up(trtllm, 1)
    assert swept_everything(gpu) != is_on


def test_capture_and_replay_see_every_tactic(trtllm, gpu):
    install()
    with trtllm.autotuner.autotune():
        with trtllm.tuner.capture() as capture:
            trtllm_gemm(1)
        served = []
        for choice in capture:
            with trtllm.tuner.replay(choice):
                trtllm_gemm(1)
            served.append(gpu.last_tactic)
    assert served == gpu.trtllm_tactics(1)


def test_compiled_graph_is_the_same_and_serves_the_tuned_tactic(trtllm, gpu):
    def model(*inputs):
        gemm = torch.ops.trtllm.nvfp4_gemm
        return gemm(*inputs, torch.bfloat16, allowed_backends=ALL_BACKENDS).relu()

    def compiled_code():
        graphs = []
        torch.compiler.reset()
        compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
        with trtllm.autotuner.autotune():
            compiled(*operands(2, 7168, 2048))
        compiled(*operands(2, 7168, 2048))
        return [graph.code for graph in graphs]

    without = compiled_code()
    trtllm.tuner.clear_cache()
    gpu.launched.clear()
    install()
    assert compiled_code() == without
    assert "trtllm.nvfp4_gemm" in without[0]
    assert not swept_everything(gpu)
    assert gpu.last_tactic == trtllm_winners(trtllm.tuner)[2, 7168, 2048][0]


def test_a_failing_tactic_is_reported_to_the_host_and_another_wins(trtllm, gpu):
    gpu.failing = set(gpu.trtllm_tactics(1)) - {("cutlass", 31)}
    install()
    assert warm_up(trtllm, 1)[1, 7168, 2048][0] == ("cutlass", 31)
    assert trtllm.tuner.stats.failed_profiling_count["trtllm::nvfp4_gemm::gemm"]


def test_nothing_is_cached_when_every_tactic_fails(trtllm, gpu):
    gpu.failing = set(gpu.trtllm_tactics(1))
    install()
    assert warm_up(trtllm, 1) == {}
    assert gpu.last_tactic == -1


def test_a_form_that_no_decoder_knows_can_win(trtllm, gpu, monkeypatch):
    strangers = [("cutedsl", ("new_kernel", index)) for index in range(5)]
    listed, latency_us = [*gpu.trtllm_tactics(1), *strangers], gpu.latency_us
    monkeypatch.setattr(gpu, "trtllm_tactics", lambda m: listed)
    monkeypatch.setattr(gpu, "latency_us", lambda *a: latency_us(*a) / (1 + (a[-1] in strangers)))
    install()
    assert {tactic for tactic, _ in warm_up(trtllm, 2).values()} <= set(strangers)


@pytest.mark.parametrize("fault", ["predictor", "variable", "signature"])
def test_our_error_gives_one_warning_and_the_full_sweep(trtllm, gpu, monkeypatch, caplog, fault):
    install()
    if fault == "predictor":
        monkeypatch.setattr(Predictor, "__init__", lambda *_: 1 / 0)
    elif fault == "variable":
        os.environ["TLLM_AUTOTUNE_MODEL"] = "fastest"
    else:
        tuner_class = trtllm.autotuner.AutoTuner
        original = tuner_class._profile_runners
        monkeypatch.setattr(tuner_class, "_profile_runners", lambda *a, **k: original(*a, **k))
    warm_up(trtllm, 2)
    winners = warm_up(trtllm, 2, n=256)
    assert len(our_warnings(caplog)) == 1
    assert swept_everything(gpu)
    assert len(winners) == 4
    for shape, (tactic, _) in winners.items():
        assert gpu.latency_us(*shape, tactic) == best_us(gpu, shape)


@pytest.mark.parametrize("change", ["merge takes more", "lists are copied", "split is bypassed"])
def test_a_change_in_the_host_that_no_signature_shows_still_gets_winners(trtllm, gpu, change):
    host = trtllm.autotuner.AutoTuner
    sweep, choose_one = host._sweep, host.choose_one
    if change == "merge takes more":

        def merging(self, custom_op, runners, tuning_config, inputs, **kwargs):
            self._maybe_sync_cache_data(tuning_config.distributed_tuning_strategy, custom_op, 30)
            return choose_one(self, custom_op, runners, tuning_config, inputs, **kwargs)

        host._maybe_sync_cache_data = lambda self, strategy, custom_op, timeout_s=None: None
        host.choose_one = merging
    elif change == "lists are copied":
        host._sweep = lambda *a: sweep(*a[:5], [(*each,) for each in a[5]], *a[6:])
    else:
        host._maybe_parallelize_tactics = lambda *_: []
        host._sweep = lambda *a: sweep(*a[:5], gpu.trtllm_tactics(1), *a[6:])
    install()
    assert list(warm_up(trtllm, 1)) == [(1, 7168, 2048)]


def test_the_summary_says_what_was_done_and_the_timings_are_kept(trtllm, gpu, caplog, saved):
    install()
    with trtllm.autotuner.autotune():
        trtllm_gemm(2)
        trtllm_gemm(2, n=512)
    (op,) = saved()["ops"]
    assert (op["problems"], op["tactics"], op["compiles"]) == (4, 4 * 161, len(gpu.compiled))
    assert 0 < (tried := op["tried"]) <= sum(map(len, gpu.launched.values()))
    (text,) = caplog.messages
    assert re.search(rf"trtllm::nvfp4_gemm::gemm: .* tried {tried} of 644 tactics", text)
    (table,) = TimingStore(settings.timings_dir(), "NVIDIA B200").tables()
    assert {row.timing_mode for row in table} == {"graph_warm"}
    assert all(row.candidate.kernels for row in table if row.candidate.backend == "cutlass")


def test_with_a_warm_cache_one_line_says_that_the_plugin_is_on(trtllm, caplog):
    warm_up(trtllm, 1)
    install()
    warm_up(trtllm, 1)
    warm_up(trtllm, 1)
    assert caplog.messages == ["autotune-model is on, and TensorRT-LLM had nothing to tune"]


@pytest.mark.parametrize("trtllm", ["2026"], indirect=True)
def test_timings_with_a_bias_are_kept_apart(trtllm, saved):
    install()
    with trtllm.autotuner.autotune():
        gemm = partial(torch.ops.trtllm.nvfp4_gemm, allowed_backends=ALL_BACKENDS)
        gemm(*operands(1, 64, 64), torch.bfloat16, bias=torch.ones(64))
        gemm(*operands(1, 128, 64), torch.bfloat16)
    saved()
    (table,) = TimingStore(settings.timings_dir(), "NVIDIA B200").tables()
    gemms = {(row.problem.n, row.problem.form) for row in table if row.problem.is_gemm}
    assert gemms == {(64, ("bias",)), (128, ())}
    assert len({row.problem.form for row in table if not row.problem.is_gemm}) == 2


def runner_named(trtllm, name, gpu, tactics):
    def forward(self, inputs, tactic=-1):
        gpu.launch(tuple(inputs[0].shape), tactic, 10.0 + tactics.index(tactic))

    methods = {"get_valid_tactics": lambda *_: tactics, "forward": forward}
    return type(name, (trtllm.autotuner.TunableRunner,), methods)()


@pytest.mark.parametrize(
    ("name", "strategy", "count", "reason"),
    [
        ("FP4GemmRunner", "MERGE", 32, "it is a collective"),
        ("Fp4GemmAllreduceRunner", "INDEPENDENT", 32, "it is a collective"),
        ("Sm100BlockScaledContiguousGroupedGemmRunner", "INDEPENDENT", 4, "it has only 4 tactics"),
        ("DeepGemmRunner", "PARALLEL", 1, "it has only 1 tactic"),
    ],
)
def test_an_op_that_is_left_alone_launches_as_without_us(
    trtllm, gpu, saved, name, strategy, count, reason
):
    runner = runner_named(trtllm, name, gpu, list(range(count)))
    strategy = trtllm.autotuner.DistributedTuningStrategy[strategy]
    config = replace(trtllm.autotuner.TuningConfig(), distributed_tuning_strategy=strategy)
    launches = []
    for switch in (uninstall, install):
        switch()
        trtllm.tuner.clear_cache()
        gpu.launches = 0
        with trtllm.autotuner.autotune():
            trtllm.tuner.choose_one("other", [runner], config, [torch.empty(16, 512)])
        launches.append(gpu.launches)
    assert launches[0] == launches[1] > 0
    assert [op["left_alone"] for op in saved()["ops"]] == [reason]
