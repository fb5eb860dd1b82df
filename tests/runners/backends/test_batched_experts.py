"""The grouped tactic for any GPU. On the CPU, float32 stands in for the library's wide sums."""

from dataclasses import replace

import pytest
import torch

from autotune_model.runners.backends import batched_experts
from autotune_model.runners.grouped.check import GroupedCheck, random_grouped_operands
from autotune_model.runners.live_device import live_device
from autotune_model.runners.nvfp4 import W4A16
from autotune_model.tactics.known_devices import known_device
from tests.grouped_problems import grouped


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "problem",
    [
        grouped(9, 3, 128, 64),
        grouped(5, 70, 192, 48, ["geglu", "prob"]),
        grouped(4, 300, 256, 64, ["swiglu"], "float16"),
        grouped(1, 41, 77, 32, ["no_offsets"]),
    ],
    ids=str,
)
def test_it_matches_the_reference_under_any_offsets_and_in_slabs(problem, device, monkeypatch):
    gpu = (
        live_device(0) if device == "cuda" else replace(known_device("NVIDIA H200"), sm_version=80)
    )
    if device == "cpu":
        monkeypatch.setattr(torch, "bmm", lambda a, b, out_dtype: a.float() @ b.float())
    monkeypatch.setattr(batched_experts, "MAX_SCRATCH_BYTES", 200_000)
    problem = replace(problem, dtype=W4A16)
    operands = random_grouped_operands(problem, device)
    tactic = ("bmm", batched_experts.default_tile_rows(problem))
    launch = batched_experts.bind_batched(problem, gpu, tactic)
    assert GroupedCheck(problem, operands).passes(launch)
    if operands.offsets is not None:
        operands.offsets[:3] = torch.tensor([-5, problem.m // 2, 1])
        operands.offsets[-1] = problem.m - 1
        plain = operands._replace(alpha=operands.alpha[:, 0].clone(), bias=None, tokens=None)
        assert GroupedCheck(problem, plain).passes(launch)
