from itertools import product
from pathlib import Path
from random import Random

import numpy as np
import pytest

from autotune_model.cost_models.predictor import Predictor
from autotune_model.cost_models.tables import read_table
from autotune_model.hosts.configs import ConfigBench, candidate_of, problem_of
from autotune_model.measure.replay import Recording
from autotune_model.search import Search
from autotune_model.search.rounds import varied_best
from autotune_model.tactics.known_devices import known_device

FAMILIES = Path(__file__).parents[3] / "benchmarks/data/families"


@pytest.mark.parametrize("family", ["tma", "norm", "attention"])
def test_a_few_rounds_come_close_to_a_recorded_sweep_with_sizes_in_any_order(family):
    recording = Recording(read_table(FAMILIES / f"triton-{family}.parquet"))
    regrets = []
    for seed in range(4):
        search, compiled = Search(Predictor(recording.device)), set()
        for problem in Random(seed).sample(recording.problems(), 5):
            recorded, rounds = recording.candidates(problem), []
            latency_us = [recording.latency_us(problem, each) for each in recorded]
            candidates = [candidate_of(family, dict(each.parameters)) for each in recorded]
            bench = ConfigBench(candidates, rounds.append, latency_us.__getitem__, compiled)
            regrets.append(search.tune(problem, candidates, bench).latency_us / min(latency_us) - 1)
            assert len(rounds) <= 3
    assert np.mean(regrets) < 0.015


def test_a_shortlist_holds_no_tile_that_is_too_large_to_run():
    names = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_stages", "num_warps")
    space = list(product(*[(32, 64, 128, 256)] * 3, (2, 3, 5), (2, 4, 8)))
    candidates = [candidate_of("mm", dict(zip(names, each, strict=True))) for each in space]
    problem = problem_of("mm", "bfloat16", {"M": 2048, "N": 4096, "K": 4096})
    picks = varied_best(Predictor(known_device("h100")), problem, candidates, 24)
    assert len(set(picks)) == 24
    for m, n, k, stages, warps in map(space.__getitem__, picks):
        assert 2 * stages * k * (m + n) <= 228 * 1024
        assert m * n / (32 * warps) < 255
