"""One workload under one tuner, in a process with empty caches. It prints a JSON row a size.

Processes share the GPU, so each timing holds a lock. Waits for it are not counted.
"""

import importlib
import json
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable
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
        self.began_s = self.waited_s = 0.0
        self.timings = 0

    def spent(self) -> dict[str, Any]:
        seconds = time.perf_counter() - self.began_s - self.waited_s
        return {"seconds": seconds, "waited_s": self.waited_s, "timings": self.timings}

    def exclusive(self, timer: Callable[..., Any]) -> Callable[..., Any]:
        def locked(call: Callable[[], object], *args: Any, **kwargs: Any) -> Any:
            call()  # It may compile, which others need not wait for.
            began_s = time.perf_counter()
            with self.lock.acquire(poll_interval=POLL_S):
                self.waited_s += time.perf_counter() - began_s
                self.timings += 1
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
    if workload == "inductor_model":
        importlib.import_module("transformers.models.qwen2.modeling_qwen2")  # Before its turn.
    sys.stdin.read()  # Until it is our turn.
    for size, call, autotuner in WORKLOADS[workload]():
        row: dict[str, Any] = {"workload": workload, "tuner": tuner, "size": size}

        def cut_short(*_: object, row: dict[str, Any] = row) -> None:
            print(json.dumps({**row, **gpu.spent(), "is_cut_short": True}), flush=True)
            os._exit(1)

        gpu.began_s, gpu.waited_s, gpu.timings = time.perf_counter(), 0.0, 0
        signal.signal(signal.SIGTERM, cut_short)
        if tuner == "ours":
            autotune_model.install()
        result = call()
        torch.cuda.synchronize()
        row |= gpu.spent()
        last = result[-1] if isinstance(result, tuple) else result
        row["mean_magnitude"] = last.float().abs().mean().item()
        if autotuner:
            timings = autotuner.configs_timings
            row["chosen"] = str(autotuner.best_config)
            row["timed_us"] = {str(c): 1e3 * ms[0] for c, ms in timings.items() if ms[0] < 1e9}
        with gpu.lock.acquire(poll_interval=POLL_S):
            sample = timer.sampler([call])
            row["latency_us"] = statistics.median(sample() for _ in range(60))
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
