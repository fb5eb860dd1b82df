"""Tuning and serving on a real card."""

import gc
import subprocess
import sys
from contextlib import closing

import pytest
import torch

import autotune_model
from autotune_model import autotune, ops
from autotune_model.measure.live import numbered_gpu
from autotune_model.measure.worker import WorkerGpu
from autotune_model.runners import nvfp4
from autotune_model.runners.base import Runner
from autotune_model.runners.check import matches_reference
from autotune_model.runners.unified import register_runner
from autotune_model.store.gpu_store import Store
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.problem import Problem
from autotune_model.tuning.tuner import Options, Tuner

pytestmark = pytest.mark.gpu


def operands_of(m, n=2048, k=1024):
    return nvfp4.random_operands(Problem(m, n, k), "cuda", seed=3)[:5]


def gemm(operands, backends=None):
    return ops.nvfp4_gemm(*operands, torch.bfloat16, backends)


def test_loaded_winners_give_the_tuning_runs_results_bit_for_bit():
    autotune_model.load_winners()
    calls = [operands_of(m) for m in (1, 5, 24, 100, 256)]
    with autotune():
        gemm(calls[-1])
    tuned = [gemm(each) for each in calls]
    assert all(map(matches_reference, calls, tuned))
    assert autotune_model.load_winners() >= 9
    assert all(map(torch.equal, tuned, map(gemm, calls)))
    assert autotune_model.misses() == []


def test_a_miss_during_capture_is_not_tuned_and_the_graph_reads_alpha_anew():
    autotune_model.load_winners()
    operands, graph = operands_of(24), torch.cuda.CUDAGraph()
    with autotune() as session, torch.cuda.graph(graph):
        out = gemm(operands)
    assert not session.results
    assert len(autotune_model.misses()) == 1
    for factor in (1, 0.5):
        operands[4].mul_(factor)
        graph.replay()
        assert matches_reference(operands, out)


@pytest.mark.parametrize("backends", [None, "cublaslt"])
def test_a_process_may_make_its_very_first_call_during_a_capture(backends):
    program = (
        "from tests.autotune_model.tuning.test_on_gpu import *\n"
        "operands, graph = operands_of(24), torch.cuda.CUDAGraph()\n"
        f"with torch.cuda.graph(graph): out = gemm(operands, {backends!r})\n"
        "graph.replay()\n"
        "assert matches_reference(operands, out)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_tuning_leaves_memory_and_random_state_as_it_found_them():
    operands = operands_of(64)
    matches_reference(operands, gemm(operands))  # torch keeps a workspace from its first matmul.
    gc.collect()
    torch.cuda.empty_cache()
    before = (torch.cuda.memory_allocated(), torch.cuda.memory_reserved())
    random_state = torch.cuda.get_rng_state()
    with autotune(retune=True) as session:
        gemm(operands)
    assert all(each.outcome.measurements for each in session.results)
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == before
    assert torch.equal(torch.cuda.get_rng_state(), random_state)


@pytest.mark.parametrize(("free_mib", "is_timed"), [(400, True), (60, False)])
def test_tuning_with_little_free_memory(free_mib, is_timed):
    operands = operands_of(4, 4096, 4096)
    torch.cuda.empty_cache()
    cap_bytes = torch.cuda.memory_reserved() + (free_mib << 20)
    torch.cuda.set_per_process_memory_fraction(cap_bytes / torch.cuda.mem_get_info()[1])
    try:
        with autotune(retune=True) as session:
            out = gemm(operands)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert matches_reference(operands, out)
    assert {each.outcome.latency_us is not None for each in session.results} == {is_timed}


class PlantedRunner(Runner):
    backend = "planted"

    def candidates(self, problem, device):
        return [Candidate(self.backend, fault) for fault in ("faults", "hangs", "does nothing")]

    def bind(self, problem, device, sub_tactic):
        def launch(*arguments):
            out = arguments[-1]
            if sub_tactic == "faults":  # A device-side assertion, which ruins the context.
                out.index_select(0, torch.full((1,), 1 << 20, device=out.device))
            if sub_tactic == "hangs":
                torch.cuda._sleep(10_000_000_000)

        return launch


def gpu_with_planted_faults():
    register_runner(PlantedRunner())
    return numbered_gpu(0, "planted,cublaslt")


def test_a_faulting_and_a_hanging_kernel_each_cost_one_restart():
    with closing(WorkerGpu(gpu_with_planted_faults, hang_s=4)) as gpu:
        tuner = Tuner(gpu, Store(gpu.setup), Options("exhaustive"))
        first, second = (tuner.tune(Problem(m, 1024, 1024)).outcome for m in (16, 32))
    assert gpu.restarts == 2
    assert first.chosen.backend == second.chosen.backend == "cublaslt"
    assert [failure.candidate.backend for failure in first.failures] == ["planted"] * 3
    assert not second.failures
