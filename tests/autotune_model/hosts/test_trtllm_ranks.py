"""The TensorRT-LLM adapter under tensor parallelism: real processes over gloo."""

import os
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from autotune_model.cost_models.predictor import Predictor
from autotune_model.hosts.plugin import install, uninstall
from autotune_model.tactics import settings
from tests.autotune_model.hosts.warm_up import on_ranks, trtllm_gemm, trtllm_winners

RANKS = 3
SHAPE = (8, 7168, 2048)


def all_gather(obj):
    gathered = [None] * RANKS
    dist.all_gather_object(gathered, obj)
    return gathered


@pytest.fixture
def tune_together(trtllm, gpu, tmp_path):
    """Gives the winners that all ranks agree on, and what each rank ran, by shape."""

    def run(prepare=lambda rank: None, sizes=None, **options):
        def work(rank):
            os.environ["AUTOTUNE_MODEL_CACHE_DIR"] = str(tmp_path / f"rank{rank}")
            gpu.reseed(noise=0.02, seed=rank)
            install()
            prepare(rank)
            gpu.launched.clear()
            trtllm.tuner.setup_distributed_state(
                SimpleNamespace(rank=rank, **(sizes or {"tp_rank": rank, "tp_size": RANKS})),
                SimpleNamespace(tp_cp_allgather=all_gather, barrier=dist.barrier),
            )
            with trtllm.autotuner.autotune():
                for n in (7168, 7168, 1024):
                    trtllm_gemm(8, n, **options)
            return trtllm_winners(trtllm.tuner), gpu.launched

        winners, launched = zip(*on_ranks(RANKS, work, tmp_path), strict=True)
        assert len(winners[0]) == 8
        assert all(each == winners[0] for each in winners)
        return winners[0], launched

    return run


def test_ranks_agree_under_noise_and_no_share_is_lost(tune_together, gpu, monkeypatch):
    # Only rank 2's share holds the one fast tactic, and nothing can predict it.
    listed = [*gpu.trtllm_tactics(8), ("cutedsl", "unheard of")]
    assert (len(listed) - 1) % RANKS == 2
    latency_us = gpu.latency_us
    monkeypatch.setattr(gpu, "trtllm_tactics", lambda m: listed)
    monkeypatch.setattr(
        gpu, "latency_us", lambda *a: latency_us(*a) / (2 if a[-1] == listed[-1] else 1)
    )
    winners, launched = tune_together()
    assert winners[SHAPE][0] == listed[-1]
    for rank, by_shape in enumerate(launched):
        # Or it would compile another rank's winner during the first request.
        compiled = [(shape, won) for shape, (won, _) in winners.items() if won[0] == "cutedsl"]
        assert all(tactic in by_shape[shape] for shape, tactic in compiled)
        ran = set(by_shape[SHAPE])
        assert 0 < sum(backend == "cutedsl" for backend, _ in ran) < 120 / RANKS / 2
        assert ran <= {*listed[rank::RANKS], listed[-1]}


def test_warm_cold_and_corrupt_ranks_finish_together(tune_together, trtllm, gpu):
    def prepare(rank):
        if rank == 0:  # Its host cache and its stored timings cover the first layer.
            with trtllm.autotuner.autotune():
                trtllm_gemm(8)
        if rank == 1:
            folder = settings.timings_dir() / "NVIDIA_B200"
            folder.mkdir(parents=True)
            (folder / "0-cut-off.parquet").write_bytes(b"PAR1")

    _, launched = tune_together(prepare)
    assert len(launched[0][SHAPE]) <= 2  # It only served.
    # Had it missed the first merge, the others would take its share's winners for the next layer.
    for rank, by_shape in enumerate(launched):
        assert set(by_shape[1, 1024, 2048]) & set(gpu.trtllm_tactics(1)[rank::RANKS])


def test_one_ranks_tactics_all_fail(tune_together, gpu):
    def prepare(rank):
        gpu.failing = set(gpu.trtllm_tactics(8)[1::RANKS] if rank == 1 else ())

    winners, _ = tune_together(prepare)
    assert winners[SHAPE][0] not in gpu.trtllm_tactics(8)[1::RANKS]


def test_under_context_parallelism_alone_every_rank_has_run_the_winners(tune_together, gpu):
    def prepare(rank):
        if rank:  # They then have other winners than rank 0, until the merge.
            gpu.reseed(noise=0.2, seed=rank)

    winners, launched = tune_together(prepare, {"tp_rank": 0, "tp_size": 1, "cp_size": RANKS})
    compiled = [(shape, won) for shape, (won, _) in winners.items() if won[0] == "cutedsl"]
    assert compiled
    assert all(won in by_shape[shape] for by_shape in launched for shape, won in compiled)


def test_more_ranks_than_tactics(tune_together):
    winners, _ = tune_together(backends="cuda_core")
    assert {tactic for tactic, _ in winners.values()} == {("cuda_core", 0)}


def test_ranks_without_a_working_plugin_sweep_their_share(tune_together, gpu, monkeypatch):
    def prepare(rank):
        if rank == 1:
            monkeypatch.setattr(Predictor, "__init__", lambda *_: 1 / 0)
        if rank == 2:
            uninstall()

    _, launched = tune_together(prepare)
    for rank in (1, 2):
        assert set(launched[rank][SHAPE]) >= set(gpu.trtllm_tactics(8)[rank::RANKS])
