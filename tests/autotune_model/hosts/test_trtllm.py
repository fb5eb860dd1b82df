"""The TensorRT-LLM adapter, against the stand-in on a simulated GPU."""

import logging
import os
import re
import statistics
import sys
from dataclasses import replace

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
    assert statistics.mean(map(len, gpu.launched.values())) < 160 / 8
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


def test_unknown_forms_are_measured(trtllm, gpu, monkeypatch):
    strangers = [("cutedsl", ("new_kernel", index)) for index in range(5)]
    listed = [*gpu.trtllm_tactics(1), *strangers]
    monkeypatch.setattr(gpu, "trtllm_tactics", lambda m: listed)
    install()
    warm_up(trtllm, 2)
    for ran in gpu.launched.values():
        assert set(strangers) <= set(ran)
        assert len(ran) < len(listed) / 2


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
    assert len(caplog.messages) == len(our_warnings(caplog)) == 1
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


def test_one_line_says_what_was_saved_and_the_timings_are_kept(trtllm, gpu, caplog):
    install()
    with trtllm.autotuner.autotune():
        trtllm_gemm(2)
        trtllm_gemm(2, n=512)
    (line,) = caplog.messages
    problems, timings, compiles, saved, saved_compiles = map(int, re.findall(r"\d+", line))
    compiled = {each for ran in gpu.launched.values() for each in ran if each[0] == "cutedsl"}
    assert (problems, timings + saved) == (4, 4 * 161)
    assert (compiles, saved_compiles) == (len(compiled), 120 - len(compiled))
    (table,) = TimingStore(settings.timings_dir(), "NVIDIA B200").tables()
    assert len(list(table)) == timings
    assert {(row.timing_mode, row.problem.form) for row in table} == {("graph_warm", ())}


@pytest.mark.parametrize("trtllm", ["2026"], indirect=True)
def test_timings_with_a_bias_are_kept_apart(trtllm):
    install()
    with trtllm.autotuner.autotune():
        torch.ops.trtllm.nvfp4_gemm(*operands(1, 64, 64), torch.bfloat16, bias=torch.ones(64))
    (table,) = TimingStore(settings.timings_dir(), "NVIDIA B200").tables()
    assert {row.problem.form for row in table} == {("bias",)}


def runner_named(trtllm, name, gpu, tactics):
    def forward(self, inputs, tactic=-1):
        gpu.launch(tuple(inputs[0].shape), tactic, 10.0 + tactics.index(tactic))

    methods = {"get_valid_tactics": lambda *_: tactics, "forward": forward}
    return type(name, (trtllm.autotuner.TunableRunner,), methods)()


def test_grouped_runners_are_searched(trtllm, gpu, caplog):
    tactics = [((128, n), (1, cluster)) for n in (128, 256) for cluster in (1, 2)]
    runner = runner_named(trtllm, "Sm100BlockScaledContiguousGroupedGemmRunner", gpu, tactics)
    inputs = [torch.empty(1024, 512), [torch.empty(4, 256, 512)] * 2]
    install()
    with trtllm.autotuner.autotune():
        _, tactic = trtllm.tuner.choose_one(
            "moe", [runner], trtllm.autotuner.TuningConfig(), inputs
        )
    assert tactic in tactics
    (table,) = TimingStore(settings.timings_dir(), "NVIDIA B200").tables()
    assert {(row.problem.op, row.problem.groups) for row in table} == {("grouped_gemm", 8)}


@pytest.mark.parametrize(
    ("name", "strategy", "weight_columns"),
    [
        ("FP4GemmRunner", "MERGE", 512),
        ("AllReduceRunner", "PARALLEL", 512),
        ("FP4GemmRunner", "PARALLEL", 256),  # FP8 activations.
    ],
)
def test_other_ops_are_left_alone(trtllm, gpu, caplog, name, strategy, weight_columns):
    runner = runner_named(trtllm, name, gpu, list(range(32)))
    strategy = trtllm.autotuner.DistributedTuningStrategy[strategy]
    config = replace(trtllm.autotuner.TuningConfig(), distributed_tuning_strategy=strategy)
    install()
    with trtllm.autotuner.autotune():
        inputs = [torch.empty(16, 512), torch.empty(256, weight_columns)]
        trtllm.tuner.choose_one("other", [runner], config, inputs)
    assert list(gpu.launched[16, 512]) == list(range(32))
    assert not caplog.messages
