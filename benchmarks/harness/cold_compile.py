"""One workload under one tuner, in a process with empty caches. It prints a JSON row a size.

Processes share the GPU, so each timing holds a lock. Waits for it are not counted.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import triton.testing
from filelock import FileLock

import autotune_model
from autotune_model.timing import Timer
from benchmarks.harness.compiler_workloads import WORKLOADS

POLL_S = 0.002


class SharedGpu:
    def __init__(self, folder: Path) -> None:
        self.lock = FileLock(folder / "gpu.lock")
        self.waited_s = 0.0

    def exclusive(self, timer: Callable[..., Any]) -> Callable[..., Any]:
        def locked(call: Callable[[], object], *args: Any, **kwargs: Any) -> Any:
            call()  # It may compile, which others need not wait for.
            began_s = time.perf_counter()
            with self.lock.acquire(poll_interval=POLL_S):
                self.waited_s += time.perf_counter() - began_s
                return timer(call, *args, **kwargs)

        return locked


def main(workload: str, tuner: str, folder: str) -> None:
    gpu = SharedGpu(Path(folder))
    if workload.startswith("inductor"):
        from torch._inductor.runtime.benchmarking import benchmarker

        benchmarker.benchmark_gpu = gpu.exclusive(benchmarker.benchmark_gpu)
    else:
        triton.testing.do_bench = gpu.exclusive(triton.testing.do_bench)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    timer = Timer()
    # The stock tuners use about one core each. Ours use many, so they take turns.
    with FileLock(Path(folder) / "turn.lock") if tuner == "ours" else nullcontext():
        for size, call, autotuner in WORKLOADS[workload]():
            began_s, gpu.waited_s = time.perf_counter(), 0.0
            if tuner == "ours":
                autotune_model.install()
            result = call()
            torch.cuda.synchronize()
            seconds = time.perf_counter() - began_s - gpu.waited_s
            row = {"size": size, "seconds": seconds, "waited_s": gpu.waited_s}
            last = result[-1] if isinstance(result, tuple) else result
            row["mean_magnitude"] = last.float().abs().mean().item()
            if autotuner:
                timings = autotuner.configs_timings
                row["chosen"] = str(autotuner.best_config)
                row["timed_us"] = {str(c): 1e3 * ms[0] for c, ms in timings.items() if ms[0] < 1e9}
            with gpu.lock.acquire(poll_interval=POLL_S):
                sample = timer.sampler([call])
                row["latency_us"] = statistics.median(sample() for _ in range(60))
            print(json.dumps({"workload": workload, "tuner": tuner, **row}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
