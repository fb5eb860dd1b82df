"""What a server does to a host, and how a test reads the result."""

import multiprocessing
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from benchmarks.stand_in.operands import operands

ALL_BACKENDS = "cutlass,cublaslt,cutedsl,cuda_core"
RANK_TIMEOUT_S = 60


def trtllm_gemm(m, n=7168, k=2048, backends=ALL_BACKENDS):
    return torch.ops.trtllm.nvfp4_gemm(
        *operands(m, n, k), torch.bfloat16, allowed_backends=backends
    )


def trtllm_winners(tuner):
    """(tactic, ms) by (M, N, K)."""
    return {
        (act[0], weight[0], 2 * act[1]): tuple(entry[1:])
        for (_, _, _, (act, weight, *_)), entry in tuner.profiling_cache.cache.items()
    }


def on_ranks(count, work, folder):
    """The results of ``work(rank)`` in real processes joined over gloo. A hang is a failure."""
    context = multiprocessing.get_context("fork")
    results = context.Queue()

    def main(rank):
        torch.set_num_threads(1)
        timeout = timedelta(seconds=RANK_TIMEOUT_S)
        dist.init_process_group("gloo", f"file://{folder}/ranks", timeout, count, rank)
        try:
            result = work(rank)
            dist.barrier()
            results.put((rank, result, None))
        except Exception:
            results.put((rank, None, traceback.format_exc()))

    processes = [context.Process(target=main, args=(rank,)) for rank in range(count)]
    for process in processes:
        process.start()
    try:
        finished = {}
        for _ in processes:
            rank, finished[rank], error = results.get(timeout=RANK_TIMEOUT_S)
            assert error is None, f"rank {rank}: {error}"
        return [finished[rank] for rank in range(count)]
    finally:
        for process in processes:
            process.kill()
            process.join()
