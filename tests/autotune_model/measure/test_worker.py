from contextlib import closing
from functools import partial

import pytest

from autotune_model.measure import worker as isolated_rig
from autotune_model.measure.rig import TacticCrashedError
from autotune_model.measure.worker import IsolatedRig
from autotune_model.store.gpu_store import Store
from autotune_model.tuning.tuner import Options, Tuner
from tests.autotune_model.tuning.toy_rigs import FaultyRig


pytestmark = pytest.mark.usefixtures("cache_dir")


def test_a_crash_a_hang_and_a_ruined_context_each_cost_one_restart_and_are_remembered():
    recording = FaultyRig({}).recording
    problems = recording.problems()[:2]
    slowest = sorted(
        recording.candidates(problems[0]), key=lambda each: -recording.latency_us(problems[0], each)
    )
    faults = {slowest[0].tactic: "crashes", slowest[1].tactic: "hangs", slowest[2].tactic: "ruins"}
    for restarts in (3, 0):
        with closing(IsolatedRig(partial(FaultyRig, faults), hang_s=1)) as rig:
            tuner = Tuner(rig, Store(rig.facts()), Options("exhaustive", retune=True, tables=[]))
            outcomes = [tuner.tune(problem).outcome for problem in problems]
        assert rig.restarts == restarts
        assert sum(len(outcome.failures) for outcome in outcomes) == restarts
        for outcome in outcomes:
            everyone = {each.tactic for each in recording.candidates(outcome.problem)}
            timed = {each.candidate.tactic for each in outcome.measurements}
            assert timed == everyone - faults.keys()


def test_a_tactic_that_hangs_in_its_first_use_check_costs_one_restart(monkeypatch):
    recording = FaultyRig({}).recording
    problem = recording.problems()[0]
    hanging, sound, *_ = (each.tactic for each in recording.candidates(problem))
    monkeypatch.setattr(isolated_rig, "PREPARE_S", 1)
    with closing(IsolatedRig(partial(FaultyRig, {hanging: "hangs when bound"}))) as rig:
        with pytest.raises(TacticCrashedError, match="hung"):
            rig.prepare(problem, hanging)
        rig.prepare(problem, sound)
    assert rig.restarts == 1


def test_a_damaged_quarantine_file_keeps_its_sound_lines(cache_dir):
    rig = FaultyRig({})
    problem = rig.recording.problems()[0]
    first, second, *others = candidates = rig.recording.candidates(problem)
    Store(rig.facts()).quarantine.add(problem, first, "it crashed")
    with (cache_dir / "quarantine.jsonl").open("ab") as file:
        file.write(b'\n[1]\n\xff\n{"format": 1, "dev')
    Store(rig.facts()).quarantine.add(problem, second, "it hung")
    assert Store(rig.facts()).quarantine.admitted(problem, candidates) == others
