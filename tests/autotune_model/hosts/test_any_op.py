"""Ops that the plugin has never heard of, under FlashInfer's real tuner, on recorded timings."""

import gc
import itertools
import json
import logging
import statistics
import weakref
from collections import Counter
from pathlib import Path

import pytest
import torch

from autotune_model.cost_models.tables import read_table
from autotune_model.hosts import capture, describe
from autotune_model.hosts.plugin import install, uninstall
from autotune_model.measure.replay import Recording
from autotune_model.tactics import settings
from autotune_model.tactics.kernel_launch import KernelLaunch
from benchmarks.stand_in.flashinfer_on_cpu import bucketed
from benchmarks.suites import products
from tests.command_line import text_of

SWEEP = Path(__file__).parents[3] / "benchmarks/data/h100-fused-moe.parquet"
BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)


@pytest.fixture(scope="module")
def experts():
    """The first GEMM of one layer: latencies by (tokens, tactic), and each tactic's kernels."""
    recording = Recording(read_table(SWEEP))
    problems = recording.problems()[:16]
    listed = recording.candidates(problems[0])
    latencies = {(p.m, c.sub_tactic): recording.latency_us(p, c) for p in problems for c in listed}
    return latencies, {each.sub_tactic: each.kernels for each in listed}


class Op:
    def __init__(self, host, gpu, experts, name="unheard_of", **options):
        self.host, self.name = host, name
        self.latencies_us, self.kernels = map(dict, experts)
        self.tactics, self.prepared = sorted(self.kernels), []
        self.before_launch = lambda tokens, tactic: 1.0  # Gives a factor on its latency.
        self.config = bucketed(host, BUCKETS, **options)
        op = self

        class Runner(host.TunableRunner):
            def get_valid_tactics(self, inputs, profile):
                return list(op.tactics)

            def forward(self, inputs, tactic=-1, do_preparation=False, stage=0):
                tokens = len(inputs[0])
                if do_preparation:
                    return op.prepared.append((tokens, stage))
                assert op.prepared[-1] == (tokens, stage)
                latency_us = op.latencies_us[tokens, tactic] * op.before_launch(tokens, tactic)
                return gpu.launch(tokens, tactic, latency_us, op.kernels.get(tactic, ()))

        self.runner = Runner()

    def choose(self, tokens):
        inputs = [torch.empty(tokens, 8), None]
        tuner = self.host.AutoTuner.get()
        return tuner.choose_one(self.name, [self.runner], self.config, inputs, stage=2)[1]

    def tune(self):
        self.host.AutoTuner.get().clear_cache()
        with self.host.autotune():
            self.choose(2048)
        return {tokens: self.choose(tokens) for tokens in BUCKETS}

    def regrets(self, winners):
        return [
            self.latencies_us[m, won] / min(self.latencies_us[m, each] for each in self.tactics) - 1
            for m, won in winners.items()
        ]


@pytest.fixture
def op(host, gpu, experts):
    return Op(host, gpu, experts)


def warnings_of(caplog):
    ours = [each for each in caplog.records if each.name.startswith("autotune_model")]
    return [each.getMessage() for each in ours if each.levelno >= logging.WARNING]


def gpu_us(gpu, work):
    began_us, result = gpu.now_us, work()
    return gpu.now_us - began_us, result


@pytest.mark.parametrize("can_capture", [True, False])
@pytest.mark.parametrize("is_graph", [True, False])
def test_it_takes_a_fraction_of_the_gpus_time_for_nearly_the_best(
    host, gpu, experts, caplog, is_graph, can_capture
):
    op, gpu.can_capture = Op(host, gpu, experts, use_cuda_graph=is_graph), can_capture
    sweep_us, _ = gpu_us(gpu, op.tune)
    op.prepared.clear()
    install()
    search_us, winners = gpu_us(gpu, op.tune)
    assert not warnings_of(caplog)
    assert search_us < sweep_us / (6 if is_graph else 15)
    assert statistics.mean(op.regrets(winners)) < 0.01
    assert op.prepared == [(tokens, 2) for tokens in BUCKETS]


def test_a_few_tactics_are_all_timed_and_none_is_captured(op, gpu, monkeypatch):
    monkeypatch.setattr(capture, "signature_of", lambda launch: 1 / 0)
    op.tactics = op.tactics[::8]
    sweep_us, _ = gpu_us(gpu, op.tune)
    install()
    search_us, winners = gpu_us(gpu, op.tune)
    assert max(op.regrets(winners)) == 0
    assert search_us < sweep_us / 5


def test_a_long_call_is_launched_once_or_twice_also_where_the_host_uses_graphs(host, gpu, experts):
    op, launches = Op(host, gpu, experts, use_cuda_graph=True), Counter()
    op.tactics = op.tactics[::8]
    op.before_launch = lambda tokens, tactic: launches.update([(tokens, tactic)]) or 10.0
    install()
    assert max(op.regrets(op.tune())) == 0
    assert {launches[2048, tactic] for tactic in op.tactics} <= {1, 2}


def test_the_hosts_cache_holds_a_measured_time(op, tmp_path):
    install()
    op.tune()
    op.host.AutoTuner.get().save_configs(str(tmp_path / "configs.json"))
    selections = op.host.AutoTuner.get()._profiling_cache_selections.values()
    winners = {tokens: op.choose(tokens) for tokens in BUCKETS}
    expected_ms = [op.latencies_us[each] / 1e3 for each in winners.items()]
    assert [each["time_ms"] for each in selections] == pytest.approx(expected_ms, rel=0.01)


def test_where_our_timer_cannot_run_the_hosts_does(op, gpu, caplog):
    gpu.keeps_up = True
    install()
    winners = op.tune()
    assert not warnings_of(caplog)
    assert sum(map(len, gpu.launched.values())) < len(BUCKETS) * len(op.tactics) * 0.7
    assert statistics.mean(op.regrets(winners)) < 0.01


def test_a_cycle_of_dummy_routings_does_not_pick_the_winner(op):
    factors = itertools.cycle([0.5, 1.4, 0.8, 1.5, 1, 0.6, 1.2, 1] * 2)
    op.before_launch = lambda tokens, tactic: next(factors)
    install()
    assert statistics.mean(op.regrets(op.tune())) < 0.01


def test_a_tactic_that_raises_is_skipped_as_the_host_skips_it(op, gpu):
    gpu.failing = set(op.tune().values())
    op.tactics, listed = [each for each in op.tactics if each not in gpu.failing], op.tactics
    expected = op.tune()
    op.tactics = listed
    install()
    winners = op.tune()
    assert gpu.failing.isdisjoint(winners.values())
    assert all(
        op.latencies_us[m, winners[m]] < 1.05 * op.latencies_us[m, expected[m]] for m in winners
    )
    assert op.host.AutoTuner.get().stats.failed_tactics["unheard_of::Runner"] == gpu.failing


def test_the_hosts_default_stays_in_the_race(op):
    op.tactics.append(-1)
    op.latencies_us |= {(tokens, -1): 1.0 if tokens == 512 else 9e3 for tokens in BUCKETS}
    install()
    assert [tokens for tokens, won in op.tune().items() if won == -1] == [512]


def test_a_list_whose_kernels_change_with_the_bucket_is_never_trusted(op):
    def change_kernels(tokens, tactic):
        op.kernels[tactic] = (KernelLaunch(f"library_{tokens}_{tactic}"),)
        return 1.0

    op.before_launch, op.latencies_us[1024, 1] = change_kernels, 1.0
    install()
    assert op.tune()[1024] == 1


def test_an_op_that_tunes_another_is_swept_by_the_host(host, gpu, experts, saved):
    outer, inner = Op(host, gpu, experts, "outer"), Op(host, gpu, experts, "inner")
    outer.tactics, launched = outer.tactics[:6], set()

    def tune_inner(tokens, tactic):
        launched.add((tokens, tactic))
        inner.choose(tokens)
        return 1.0

    outer.before_launch = tune_inner
    install()
    assert max(outer.regrets(outer.tune())) == 0
    assert len(launched) == 6 * len(BUCKETS)
    ops = {each["op"]: each for each in saved()["ops"]}
    assert ops["outer"]["left_alone"] == "it tunes other ops inside it"
    assert ops["inner"]["problems"] == len(BUCKETS)


def test_our_error_costs_only_that_ops_saving(host, gpu, experts, monkeypatch, caplog, saved):
    problem_of = describe.problem_of
    monkeypatch.setattr(
        describe, "problem_of", lambda it: problem_of(it) if it.op == "b" else 1 / 0
    )
    first, second = Op(host, gpu, experts, "a"), Op(host, gpu, experts, "b")
    install()
    assert max(first.regrets(first.tune())) == 0
    second.tune()
    assert len(warnings_of(caplog)) == 1
    assert [each.get("problems") for each in saved()["ops"]] == [None, len(BUCKETS)]


def test_another_versions_order_inherits_no_wrong_index(host, gpu, experts):
    install()
    Op(host, gpu, experts).tune()
    uninstall()
    latencies_us, kernels = experts
    last = max(kernels)
    reordered = {(m, last - tactic): us for (m, tactic), us in latencies_us.items()}
    op = Op(host, gpu, (reordered, {last - tactic: each for tactic, each in kernels.items()}))
    gpu.launched.clear()
    install()
    assert statistics.mean(op.regrets(op.tune())) < 0.01


def test_an_audit_serves_the_sweeps_pick_and_reports_ours(op, saved, tmp_path):
    install("audit")
    assert max(op.regrets(op.tune())) == 0
    summary = saved()
    ours = {each["m"]: int(each["chosen"][1]) for each in summary["problems"]}
    audit = summary["ops"][0]["audit"]
    assert audit["worst_regret_pct"] == pytest.approx(100 * max(op.regrets(ours)), abs=1e-6)
    path = settings.summaries_dir() / "flashinfer-rank0.json"
    assert len(read_table(path.with_suffix(".parquet"))) == len(BUCKETS) * len(op.tactics)
    text_of("report", path, "--output", tmp_path / "audit.html")
    assert "unheard_of" in (tmp_path / "audit.html").read_text()
    assert json.loads(path.read_text())["rank"] == 0


def test_a_product_of_two_kernels_costs_no_more_than_their_sum(host, gpu):
    rows = products.compare(host, gpu, *products.recorded_layers()[0])
    ours = [row for row in rows if row["search"] == "autotune-model"]
    assert (
        statistics.mean(row["timed"] for row in ours) < ours[0]["a_plus_b"] < ours[0]["tactics"] / 5
    )
    assert statistics.mean(row["regret"] for row in ours) < 0.01


def test_a_buckets_inputs_are_let_go_before_the_next_are_made(host, gpu, experts):
    made, alive = [], []

    def make(shape, dtype, device):
        alive.append(sum(each() is not None for each in made))
        made.append(weakref.ref(tensor := torch.empty(shape)))
        return tensor

    op, gpu.failing = Op(host, gpu, experts, tensor_initializers=((0, make),)), {3}
    install()
    op.tune()
    assert alive == [0] * len(BUCKETS)
    assert gc.isenabled()
