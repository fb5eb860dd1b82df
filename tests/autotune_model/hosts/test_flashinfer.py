"""The FlashInfer adapter, against the real package's AutoTuner and recorded timings."""

import logging
import os
import statistics
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from autotune_model.cost_models.predictor import Predictor
from autotune_model.cost_models.tables import read_table
from autotune_model.hosts.flashinfer import adapter
from autotune_model.hosts.plugin import install
from autotune_model.measure.replay import Recording
from benchmarks.stand_in.flashinfer_on_cpu import bucketed
from benchmarks.stand_in.simulated_gpu import CUTEDSL_TACTICS, RecordedRunner
from tests.autotune_model.hosts.warm_up import on_ranks, operands

SWEEP = Path(__file__).parents[3] / "benchmarks/data/h100.parquet"
N, K = 7168, 2048


class MmFp4:
    """Calls the tuner as ``mm_fp4`` does, with two runners named and behaving like its own."""

    def __init__(self, host, gpu, op="fp4_gemm"):
        self.host, self.op, self.compiled = host, op, set()
        self.config = bucketed(host, (16, 128, 1024), use_cuda_graph=True)
        self.cutlass_count, self.shortlists = 32, []
        call = self

        class CutlassFp4GemmRunner(host.TunableRunner):
            def get_valid_tactics(self, inputs, profile):
                return list(range(call.cutlass_count))

            def forward(self, inputs, tactic=-1, do_preparation=False):
                if tactic != -1:
                    gpu.run(len(inputs[0]), N, K, ("cutlass", tactic))

        class CuteDSLFp4GemmRunner(host.TunableRunner):
            def get_valid_tactics(self, inputs, profile):
                return [(*tactic, "sm100", None) for tactic in CUTEDSL_TACTICS]

            def forward(self, inputs, tactic=-1, do_preparation=False):
                if do_preparation and (
                    new := set(self.get_valid_tactics(inputs, None)) - call.compiled
                ):
                    call.shortlists.append(len(new))
                    call.compiled |= new
                    gpu.compile([("cutedsl", each[:4]) for each in new], adapter.COMPILE_WORKERS)
                if tactic != -1:
                    call.compiled.add(tactic)
                    gpu.run(len(inputs[0]), N, K, ("cutedsl", tactic[:4]))

        self.runners = [CutlassFp4GemmRunner(), CuteDSLFp4GemmRunner()]

    def choose(self, m):
        act, weight, act_sf, weight_scale, alpha = operands(m, N, K)
        scales = [act_sf[:1], weight_scale[:1]]
        inputs = [act, weight.T, *scales, alpha, torch.bfloat16, None, 16, True, None]
        tuner = self.host.AutoTuner.get()
        runner, tactic = tuner.choose_one(self.op, self.runners, self.config, inputs)
        if tactic == -1:
            return None
        return ("cutlass", tactic) if runner is self.runners[0] else ("cutedsl", tactic[:4])

    def tune(self, **options):
        with self.host.autotune(**options):
            self.choose(1024)
        return {m: self.choose(m) for m in (16, 128, 1024)}


def our_warnings(caplog):
    ours = [record for record in caplog.records if record.name.startswith("autotune_model")]
    return [record.getMessage() for record in ours if record.levelno >= logging.WARNING]


def test_the_hooks_fit(host):
    assert adapter.misfits(host) == []


def test_recorded_sweep_takes_few_timings_for_nearly_the_best(host, gpu, caplog):
    recording = Recording(read_table(SWEEP))
    gpu.device = recording.device
    runner = type("Recorded", (RecordedRunner, host.TunableRunner), {})(recording, "bfloat16", gpu)
    first = next(each for each in recording.problems() if each.dtype == "bfloat16")
    buckets = tuple(1 << power for power in range(13))
    config, tuner = bucketed(host, buckets, use_cuda_graph=True), host.AutoTuner.get()
    install()
    with host.autotune():
        tuner.choose_one("fp4_gemm", [runner], config, operands(4096, first.n, first.k))
    regrets = []
    for m in buckets:
        act, *rest = operands(4096, first.n, first.k)
        _, tactic = tuner.choose_one("fp4_gemm", [runner], config, [act[:m], *rest])
        regrets.append(runner.regret((m, first.n, first.k), tactic))
    assert not our_warnings(caplog)
    assert gpu.launches < len(buckets) * 80 * 13 / 6
    assert statistics.mean(regrets) < 0.03


def test_backends_compete_and_skipped_tactics_are_not_compiled(host, gpu, caplog):
    mm_fp4 = MmFp4(host, gpu)
    install()
    winners = mm_fp4.tune()
    assert not our_warnings(caplog)
    ran = {tactic for tactics in gpu.launched.values() for tactic in tactics}
    assert {tactic[:4] for tactic in mm_fp4.compiled} == {t for b, t in ran if b == "cutedsl"}
    assert len(mm_fp4.compiled) < 120 / 2
    for m, winner in winners.items():
        timed_us = [gpu.latency_us(m, N, K, tactic) for tactic in gpu.launched[m, N, K]]
        assert gpu.latency_us(m, N, K, winner) <= 1.03 * min(timed_us)


def test_saved_file_serves_the_same_winners_and_needs_no_new_timing(host, gpu, tmp_path):
    mm_fp4, path = MmFp4(host, gpu), str(tmp_path / "configs.json")
    classes = [dict(vars(type(runner))) for runner in mm_fp4.runners]
    install()
    winners = mm_fp4.tune(cache=path)
    assert [dict(vars(type(runner))) for runner in mm_fp4.runners] == classes
    assert "choose_one" not in vars(host.AutoTuner.get())
    host.AutoTuner.get().clear_cache()
    gpu.launched.clear()
    assert mm_fp4.tune(cache=path) == winners
    assert None not in winners.values()
    assert not gpu.launched


def test_a_winner_is_cached_although_the_other_backend_mostly_fails(host, gpu):
    gpu.failing = {("cutedsl", tactic) for tactic in CUTEDSL_TACTICS[1:]}
    install()
    assert not {None, *gpu.failing} & set(MmFp4(host, gpu).tune().values())
    assert host.AutoTuner.get().stats.failed_tactics


def test_a_blocklisted_tactic_is_never_run(host, gpu, monkeypatch):
    def without_cutlass(op, runner, tactics):
        return [tactic for tactic in tactics if not isinstance(tactic, int)]

    monkeypatch.setattr(host.AutoTuner.get()._blocklist, "filter", without_cutlass)
    install()
    assert None not in MmFp4(host, gpu).tune().values()
    assert {backend for ran in gpu.launched.values() for backend, _ in ran} == {"cutedsl"}


def test_a_winner_is_cached_beside_a_runner_that_must_never_list_nothing(host, gpu):
    mm_fp4 = MmFp4(host, gpu)
    for runner in mm_fp4.runners:
        type(runner)._retry_empty_tactics = True
    install("predict")  # One timing, so one runner has nothing to show.
    assert None not in mm_fp4.tune().values()


def test_our_error_gives_one_warning_and_the_full_sweep(host, gpu, monkeypatch, caplog):
    monkeypatch.setattr(Predictor, "__init__", lambda *_: 1 / 0)
    install()
    assert None not in MmFp4(host, gpu).tune().values()
    assert len(our_warnings(caplog)) == 1
    assert [len(ran) for ran in gpu.launched.values()] == [152] * 3


def test_a_shortlist_is_compiled_in_the_runners_own_pool(host, gpu):
    mm_fp4 = MmFp4(host, gpu)
    install()
    mm_fp4.tune()
    assert mm_fp4.shortlists
    assert max(mm_fp4.shortlists) == adapter.COMPILE_WORKERS == mm_fp4.shortlists[0]


@pytest.mark.parametrize("fault", ["none", "one is warm", "one fails tactics", "rank 0 breaks"])
def test_ranks_time_the_same_tactics_and_agree(host, gpu, tmp_path, monkeypatch, fault):
    def work(rank):
        os.environ["AUTOTUNE_MODEL_CACHE_DIR"] = str(tmp_path / f"rank{rank}")
        gpu.reseed(noise=0.03, seed=rank)
        mm_fp4 = MmFp4(host, gpu)
        install()
        if fault == "one is warm" and rank == 1:
            mm_fp4.tune()
            gpu.launched.clear()
        if fault == "one fails tactics" and rank == 1:
            gpu.failing = {("cutedsl", tactic) for tactic in CUTEDSL_TACTICS[1:]}
        if fault == "rank 0 breaks" and rank == 0:
            monkeypatch.setattr(Predictor, "__init__", lambda *_: 1 / 0)
        host.set_autotune_process_group(dist.group.WORLD)
        return mm_fp4.tune(), {shape: list(ran) for shape, ran in gpu.launched.items()}, gpu.failing

    (winners, ran, _), (other_winners, other_ran, failing) = on_ranks(2, work, tmp_path)
    assert (winners, ran) == (other_winners, other_ran)
    assert not {None, *failing} & set(winners.values())
    if fault == "none":
        assert sum(map(len, ran.values())) < 3 * 152 / 2


def test_ranks_with_different_lists_raise_as_they_do_without_us(host, gpu, tmp_path):
    def work(rank):
        mm_fp4 = MmFp4(host, gpu)
        mm_fp4.cutlass_count = 32 - rank
        install()
        host.set_autotune_process_group(dist.group.WORLD)
        with pytest.raises(RuntimeError, match="plan mismatch"):
            mm_fp4.tune()
        return gpu.launched

    assert on_ranks(2, work, tmp_path) == [{}, {}]
