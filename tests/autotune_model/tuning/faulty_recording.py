"""A small slice of the recorded H100 sweep, for tests that start real processes."""

import os
import random
import signal
import sys
import time
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path

from autotune_model.cli import main as cli
from autotune_model.cli.commands import gpu_job
from autotune_model.cost_models.tables import read_table, table_of
from autotune_model.measure.gpu import GpuLostError
from autotune_model.measure.replay import Recording, ReplayBench
from autotune_model.tactics.errors import TacticFailedError

SWEEP = Path(__file__).parents[3] / "benchmarks" / "data" / "h100.parquet"
MAX_TOKENS = 8


@cache
def small_sweep(shape_count=3, max_tokens=MAX_TOKENS):
    """The 4-bit family, relabelled as the op's own dtype."""
    table = read_table(SWEEP)
    shapes = list(dict.fromkeys((c.problem.n, c.problem.k) for c in table.conditions))[:shape_count]
    wanted = [
        (problem.n, problem.k) in shapes and problem.m <= max_tokens and "nvfp4" in problem.dtype
        for problem in (each.problem for each in table.conditions)
    ]
    rows = table.select(wanted)
    return table_of([replace(row, problem=replace(row.problem, dtype="nvfp4")) for row in rows])


def write_shapes(path, table):
    shapes = dict.fromkeys((each.problem.n, each.problem.k) for each in table.conditions)
    path.write_text("n,k\n" + "".join(f"{n},{k}\n" for n, k in shapes))
    return str(path)


def worker_pid(gpu):
    return os.getpid()


class FaultyRecording(Recording):
    """``faults`` maps a tactic, or a problem, to what timing it does."""

    def __init__(self, faults, noise=0.0):
        super().__init__(small_sweep())
        self.faults, self.noise, self.timed = faults, noise, []

    def bench(self, problem):
        return FaultyBench(self, problem)


class FaultyBench(ReplayBench):
    def prepare(self, candidate):
        if self.recording.faults.get(candidate.tactic) == "hangs when bound":
            time.sleep(600)
        super().prepare(candidate)

    def measure(self, candidate, best_us):
        faults, tactic = self.recording.faults, candidate.tactic
        match faults.get(tactic) or faults.get(self.problem):
            case "crashes":
                os._exit(11)
            case "hangs":
                time.sleep(600)
            case "is suspended":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "is killed":
                os.kill(os.getpid(), signal.SIGKILL)
            case "ruins":
                raise GpuLostError(f"{tactic} ruined the CUDA context")
            case "fails":
                raise TacticFailedError("it fails")
            case "interrupts":
                raise KeyboardInterrupt
        self.recording.timed.append((self.problem, tactic))
        factor = 1 + self.recording.noise * random.random()
        return [factor * us for us in super().measure(candidate, best_us)]


if __name__ == "__main__":
    # One rank of the real command line, on a noisy recording. FAULT applies to its last bucket.
    last_buckets = [c.problem for c in small_sweep().conditions if c.problem.m == MAX_TOKENS]
    gpu = FaultyRecording(dict.fromkeys(last_buckets, os.environ.get("FAULT")), noise=0.1)
    gpu_job.WorkerGpu = lambda open_gpu: gpu
    with closing(gpu):
        sys.exit(cli.main(sys.argv[1:]))
