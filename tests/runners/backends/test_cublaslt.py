from dataclasses import replace

import pytest
import torch

from autotune_model.runners.backends import cublaslt
from autotune_model.runners.backends.cublaslt import CublasLtRunner
from autotune_model.runners.backends.cublaslt_matmul import Algorithm
from autotune_model.runners.base import UnsupportedError
from autotune_model.runners.live_device import live_device
from autotune_model.runners.nvfp4 import random_operands
from autotune_model.tactics.known_devices import known_device
from autotune_model.tactics.problem import Problem

H100, B200 = known_device("NVIDIA H100 80GB HBM3"), known_device("NVIDIA B200")
PROBLEM = Problem(16, 512, 7168)
# Tiles of 128 x 64 and 64 x 8, stages of 64 x auto, clusters of 2 x 1 and 4 x 1.
WIDE, SPLIT = Algorithm(66, 18, 1, 0, 0, 0, 35, 0, 3), Algorithm(66, 10, 5, 2, 0, 0, 35, 0, 4)


class FakeLibrary:
    """Suggests algorithms in an order that depends on M, and splits K only for a few tokens."""

    def __init__(self, plan, piece, gpu):
        self.rows = piece.rows

    def suggestions(self):
        return [WIDE, SPLIT] if self.rows % 2 else [SPLIT, WIDE]

    def configure(self, algorithm):
        if algorithm == SPLIT and self.rows > 20:
            raise UnsupportedError("refused")

    def bind(self, algorithm):
        self.configure(algorithm)
        return algorithm


@pytest.fixture
def runner(monkeypatch):
    monkeypatch.setattr(cublaslt, "_matmul", FakeLibrary)
    monkeypatch.setattr(cublaslt, "_current_gpu", lambda: 0)
    monkeypatch.setattr(cublaslt, "_version", lambda: "fake")
    for cached in "_candidates", "_candidate":
        monkeypatch.setattr(cublaslt, cached, getattr(cublaslt, cached).__wrapped__)
    monkeypatch.setattr(cublaslt, "bind_pieces", lambda plan, _, bind: bind(plan.pieces()[0]))
    return CublasLtRunner()


def test_a_stored_tactic_gives_the_same_algorithm_or_a_miss(runner):
    stored = runner.valid_tactics(PROBLEM, H100)[0]
    assert runner.valid_tactics(replace(PROBLEM, m=17), H100)[1] == stored
    assert runner.bind(replace(PROBLEM, m=17), H100, stored) == SPLIT
    assert stored not in runner.valid_tactics(replace(PROBLEM, m=24), H100)
    for problem, tactic in (
        (replace(PROBLEM, m=24), stored),
        (replace(PROBLEM, output_dtype="float16"), stored),
        (PROBLEM, ("nvfp4", *SPLIT)),
        (PROBLEM, 0),
    ):
        with pytest.raises(UnsupportedError):
            runner.bind(problem, H100, tactic)


def test_geometry_runs_along_tokens(runner):
    geometry = runner.candidates(PROBLEM, H100)[0].geometry
    assert (geometry.tile_m, geometry.tile_n, geometry.tile_k) == (8, 64, 64)
    assert (geometry.cluster_m, geometry.cluster_n, geometry.split_k) == (1, 4, 5)
    assert (geometry.list_position, geometry.predecode_weight) == (0, True)


def test_blackwell_decodes_only_what_its_fp4_kernels_cannot_take(runner):
    assert runner.valid_tactics(PROBLEM, B200)[0][0] == "nvfp4"
    assert runner.valid_tactics(replace(PROBLEM, k=3696), B200)[0][0] == "bfloat16"


@pytest.mark.gpu
def test_a_tactic_of_one_m_runs_at_its_neighbours_or_is_refused():
    runner, served = CublasLtRunner(), 0
    for tactic in runner.valid_tactics(PROBLEM, live_device(0)):
        for m in 9, 13, 24:
            inputs = random_operands(replace(PROBLEM, m=m), "cuda")[:5]
            try:
                out = runner(inputs, tactic=tactic)
            except UnsupportedError:
                continue
            served += 1
            torch.testing.assert_close(out, runner(inputs))
    assert served
