import os
import signal
from contextlib import closing
from functools import partial
from threading import Timer

import pytest

from autotune_model.measure import worker
from autotune_model.measure.gpu import TacticCrashedError
from autotune_model.measure.guarded import GuardedBench
from autotune_model.measure.stopwatch import Stopwatch
from autotune_model.measure.worker import WorkerGpu
from autotune_model.store.gpu_store import Store
from autotune_model.tactics.errors import TacticFailedError
from autotune_model.tuning.tuner import Options, Tuner
from tests.autotune_model.tuning.faulty_recording import FaultyRecording, worker_pid

pytestmark = pytest.mark.usefixtures("cache_dir")


def test_a_crash_a_hang_and_a_ruined_context_each_cost_one_restart_and_are_remembered():
    recording = FaultyRecording({})
    problems = recording.problems()[:2]
    slowest = sorted(
        recording.candidates(problems[0]), key=lambda each: -recording.latency_us(problems[0], each)
    )
    faults = {slowest[0].tactic: "crashes", slowest[1].tactic: "hangs", slowest[2].tactic: "ruins"}
    for restarts in (3, 0):
        with closing(WorkerGpu(partial(FaultyRecording, faults), hang_s=1)) as gpu:
            tuner = Tuner(gpu, Store(gpu.setup), Options("exhaustive", retune=True, tables=[]))
            outcomes = [tuner.tune(problem).outcome for problem in problems]
        assert gpu.restarts == restarts
        assert sum(len(outcome.failures) for outcome in outcomes) == restarts
        for outcome in outcomes:
            everyone = {each.tactic for each in recording.candidates(outcome.problem)}
            timed = {each.candidate.tactic for each in outcome.measurements}
            assert timed == everyone - faults.keys()


def test_a_tactic_that_hangs_in_its_first_use_check_costs_one_restart(monkeypatch):
    recording = FaultyRecording({})
    problem = recording.problems()[0]
    hanging, sound, *_ = recording.candidates(problem)
    monkeypatch.setattr(worker, "PREPARE_S", 1)
    with closing(WorkerGpu(partial(FaultyRecording, {hanging.tactic: "hangs when bound"}))) as gpu:
        with pytest.raises(TacticCrashedError, match="hung"):
            gpu.bench(problem).prepare(hanging)
        gpu.bench(problem).prepare(sound)
    assert gpu.restarts == 1


def test_a_damaged_quarantine_file_keeps_its_sound_lines(cache_dir):
    gpu = FaultyRecording({})
    problem = gpu.problems()[0]
    first, second, *others = candidates = gpu.candidates(problem)
    Store(gpu.setup).quarantine.add(problem, first, "it crashed")
    with (cache_dir / "quarantine.jsonl").open("ab") as file:
        file.write(b'\n[1]\n\xff\n{"format": 1, "dev')
    Store(gpu.setup).quarantine.add(problem, second, "it hung")
    assert Store(gpu.setup).quarantine.admitted(problem, candidates) == others


@pytest.mark.parametrize("fault", ["is suspended", "is killed"])
def test_a_signal_from_outside_bans_no_tactic(cache_dir, fault):
    problem = FaultyRecording({}).problems()[0]
    with closing(WorkerGpu(partial(FaultyRecording, {problem: fault}), hang_s=0.5)) as gpu:
        bench = GuardedBench(gpu, problem, Store(gpu.setup).quarantine, Stopwatch())
        if fault == "is killed":
            with pytest.raises(TacticFailedError, match="SIGKILL"):
                bench.measure(bench.candidates[0], None)
        else:
            Timer(1.5, os.kill, (gpu.call(worker_pid), signal.SIGCONT)).start()
            assert bench.measure(bench.candidates[0], None)
    assert not cache_dir.exists()
