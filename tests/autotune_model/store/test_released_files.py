"""A cache folder that version 0.1.0 wrote, on the recording in ``faulty_recording``."""

import shutil
from pathlib import Path

from autotune_model.cost_models.timing_store import TimingStore
from autotune_model.store.gpu_store import Store
from autotune_model.tuning.tuner import Options, Tuner
from tests.autotune_model.tuning.faulty_recording import FaultyRecording
from tests.command_line import json_of

RELEASED = Path(__file__).parent / "data" / "written-by-0.1.0"


def test_its_winners_timings_and_quarantine_all_hold(cache_dir, caplog):
    shutil.copytree(RELEASED, cache_dir)
    recording = FaultyRecording({})
    store = Store(recording.setup)
    problems = [winner.problem for winner in store.winners()]
    assert [problem.m for problem in problems] == [1, 2, 4, 8]
    tuner = Tuner(recording, store, Options())
    assert all(tuner.tune(problem).was_cached for problem in problems)
    candidates = recording.candidates(problems[0])
    assert store.quarantine.admitted(problems[0], candidates) == candidates[1:]
    (timings,) = TimingStore(cache_dir / "timings", recording.device.name).tables()
    assert {row.problem for row in timings} == set(problems)
    assert not caplog.records


def test_it_merges_into_another_cache_whole(cache_dir):
    assert json_of("cache", "merge", RELEASED)["timings"] > 4
    assert json_of("cache", "list")["entries"] == json_of("cache", "list", RELEASED)["entries"]
