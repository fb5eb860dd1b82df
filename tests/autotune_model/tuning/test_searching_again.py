"""When a saved winner is searched again, on a pretend GPU."""

import pytest

from autotune_model import autotune
from autotune_model.tuning.tuner import Tuner
from tests.autotune_model.tuning.fake_gpu import TILES

SLOW, BEST = (128, 64), (8, 128)


def new_process_tunes(gpu, effort="default", **options):
    """The tactic that it then serves, and whether it searched."""
    gpu.restart()
    with autotune(effort, **options) as session:
        gpu.gemm(1)
    return gpu.served(1), not all(each.was_cached for each in session.results)


@pytest.mark.parametrize("cause", ["no compiler", "failures", "not yet written"])
def test_a_winner_among_few_is_searched_again_once_its_rivals_work(gpu, monkeypatch, cause):
    with monkeypatch.context() as patch:
        if cause == "no compiler":
            gpu.why_no_compiler, gpu.compiled = "there is no cc", {SLOW}
            patch.setattr(gpu, "can_compile", False)
        elif cause == "failures":
            patch.setattr(gpu, "faults", {tile: "raises" for tile in TILES if tile != SLOW})
        else:
            listing = gpu.candidates
            only_slow = lambda *it: [c for c in listing(*it) if c.sub_tactic == SLOW]  # noqa: E731
            patch.setattr(gpu, "candidates", only_slow)
        assert new_process_tunes(gpu, "exhaustive") == (SLOW, True)
        assert new_process_tunes(gpu, "exhaustive") == (SLOW, False)
    assert new_process_tunes(gpu, "exhaustive") == (BEST, True)
    assert new_process_tunes(gpu, "exhaustive") == (BEST, False)


def test_only_a_greater_effort_searches_again(gpu):
    efforts = ("default", "default", "thorough", "default", "predict", "thorough", "exhaustive")
    searched = [new_process_tunes(gpu, effort)[1] for effort in efforts]
    assert searched == [True, False, True, False, False, False, True]


def test_a_search_that_its_budget_cut_short_is_done_again(gpu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Tuner, "_is_late", lambda tuner: True)
        new_process_tunes(gpu)
    assert new_process_tunes(gpu)[1]


def test_with_no_time_to_search_again_the_saved_winner_stays(gpu):
    saved, _ = new_process_tunes(gpu)
    assert new_process_tunes(gpu, "exhaustive", budget_s=0) == (saved, False)


def test_a_second_search_times_the_first_ones_winner(gpu):
    gpu.faults = {SLOW: "is fast"}  # Which no model expects.
    assert new_process_tunes(gpu, "exhaustive")[0] == SLOW
    assert new_process_tunes(gpu, retune=True)[0] == SLOW


def test_a_tactic_that_was_wrong_is_never_served_on_a_prediction(gpu):
    gpu.compiled = set(TILES)
    predicted = gpu.served(5)
    gpu.faults = {predicted: "wrong"}
    new_process_tunes(gpu, "exhaustive")
    gpu.restart()
    assert gpu.served(5) != predicted
    gpu.faults = {}
    assert new_process_tunes(gpu, "exhaustive") == (BEST, True)
