"""Both hosts' own timing on a real GPU, over our runners."""

from contextlib import ExitStack

import pytest
import torch

from autotune_model.hosts.plugin import install
from autotune_model.runners.check import matches_reference
from autotune_model.runners.nvfp4 import random_operands
from autotune_model.tactics.problem import Problem
from benchmarks.harness.live_hosts import live_flashinfer, live_trtllm
from benchmarks.stand_in import LINES
from tests.autotune_model.hosts.warm_up import ALL_BACKENDS

pytestmark = pytest.mark.gpu

PROBLEM = Problem(4, 1024, 2048)


@pytest.mark.parametrize("name", [*LINES, "flashinfer"])
def test_the_winner_is_found_in_few_timings_and_is_right(name, caplog, saved):
    if name == "flashinfer":
        pytest.importorskip("flashinfer.autotuner")
    operands = random_operands(PROBLEM, "cuda")
    inputs = list(operands[:5])
    install()
    with ExitStack() as stack:
        host = stack.enter_context(live_trtllm(name) if name in LINES else live_flashinfer())
        timings = stack.enter_context(host.recording())
        host.tune([inputs])
        winner = host.choose(inputs)
        (summary,) = saved()["ops"]
    assert "standing aside" not in caplog.text
    assert not timings  # By the host's timer.
    assert summary["problems"] == 3
    assert summary["tried"] < summary["tactics"] / 3  # A GPU that is shared widens the search.
    assert matches_reference(operands, host.runner(inputs, tactic=winner))


def test_a_compiled_model_serves_the_tuned_tactic_from_a_cuda_graph(monkeypatch):
    operands = random_operands(PROBLEM, "cuda")
    inputs, served = list(operands[:5]), []
    install()
    with live_trtllm() as host:
        gemm = torch.ops.trtllm.nvfp4_gemm.default
        model = torch.compile(
            lambda *inputs: gemm(*inputs, torch.bfloat16, allowed_backends=ALL_BACKENDS),
            fullgraph=True,
            backend="aot_eager",
        )
        with host.autotune():
            model(*inputs)
        forward = type(host.runner).forward

        def noting(self, inputs, tactic, **kwargs):
            served.append(tactic)
            return forward(self, inputs, tactic=tactic, **kwargs)

        monkeypatch.setattr(type(host.runner), "forward", noting)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = model(*inputs)
        assert served == [host.choose(inputs)] != [-1]
    out.fill_(torch.nan)
    graph.replay()
    assert matches_reference(operands, out)
