"""The search on recorded sweeps, on shapes that its tables have not seen."""

from dataclasses import replace
from functools import cache

import pytest

from autotune_model.cost_models.timing_store import TimingStore
from autotune_model.measure.scoring import regret_by_tokens
from benchmarks.harness import held_out
from benchmarks.harness.held_out import score, warm_up
from benchmarks.suites.mishaps import MISHAPS
from tests.recorded import BF16, OURS, TRITON, models


@cache
def warm_ups(family, gpu="h100", tables="h100", effort="default"):
    return [warm_up(model, effort=effort) for model in models(family, gpu, tables)]


# Above the aims of 24 compiles with tables, and a p95 of 4% in 40 without: Triton misses those.
@pytest.mark.parametrize("family", [BF16, TRITON, OURS])
@pytest.mark.parametrize(
    ("case", "limits"),
    [
        ({}, (3, 0.4, 3, 10, 25)),
        ({"effort": "predict"}, (0, 2.0, 10, 25, 24)),
        ({"tables": None}, (8, 0.75, 5, 15, 42)),
    ],
    ids=["tables", "no timing", "no tables"],
)
def test_the_tail_is_held_as_well_as_the_mean(family, case, limits):
    figures = score(warm_ups(family, **case))
    names = ("timings", "mean_regret_pct", "p95_regret_pct", "worst_regret_pct", "compiles")
    over = {
        name: figures[name] for name, top in zip(names, limits, strict=True) if figures[name] > top
    }
    assert not over


def test_tables_of_another_gpu_save_half_of_the_timings():
    figures = score(warm_ups(TRITON, gpu="h200"))
    assert figures["timings"] <= 4
    assert figures["mean_regret_pct"] <= 0.5


def test_decode_sizes_are_served_as_well_as_prefill():
    regrets = {
        outcome.problem: regret
        for each in warm_ups(OURS)
        for outcome, regret in zip(each.outcomes, each.regrets, strict=True)
    }
    by_tokens = regret_by_tokens(regrets)
    assert list(by_tokens) == ["decode", "middle", "prefill"]
    assert all(percent["mean"] < 0.6 for percent in by_tokens.values())


@pytest.mark.parametrize(
    ("mishap", "spends_more_than"),
    [
        ("inverted tables", 5),
        ("poisoned tables", 5),
        ("tables of an unlike GPU", 3),
        ("inverted tables of an older version", 5),
        ("failing tactics", 0),
        ("5% noise", 3),
        ("inverted roofline", 10),
        ("unknown GPU", 5),
        ("undecodable tactics", 15),
    ],
)
def test_being_wrong_costs_timings_and_little_regret(mishap, spends_more_than):
    figures = score([MISHAPS[mishap](models(family)[0]) for family in (BF16, TRITON)])
    assert figures["mean_regret_pct"] < 2
    assert figures["timings"] > spends_more_than


@pytest.mark.parametrize("family", ["Triton FP8", "Triton TMA", "Triton experts"])
def test_a_family_that_had_no_say_in_the_constants_is_tuned_well(family):
    sweep, constants = held_out.family_sweep(family), held_out.left_out_constants(family)
    figures = score([warm_up(each) for each in held_out.models(sweep, None, constants=constants)])
    assert figures["mean_regret_pct"] < 1
    assert figures["p95_regret_pct"] < 5
    assert figures["timings"] < 9
    assert figures["compiles"] <= 45


@pytest.mark.parametrize(
    "mishap",
    [
        "one timing in 20 three times slow",
        "a clock that falls by 0.2% a timing",
        "a GPU shared for 40 timings in 80",
        "after a run at half the speed",
        "after a run at half the speed, no tables",
    ],
)
def test_a_timer_that_lies_leaves_the_regret_low(mishap):
    assert score([MISHAPS[mishap](models(OURS)[0])])["mean_regret_pct"] < 0.75


def test_the_same_timings_give_the_same_choices():
    assert warm_up(models(TRITON)[0]).outcomes == warm_ups(TRITON)[0].outcomes


def test_the_second_model_needs_fewer_timings(tmp_path):
    first, alone = warm_ups(OURS, tables=None)[:2]
    store = TimingStore(tmp_path, first.recording.device.name)
    store.append([timing for outcome in first.outcomes for timing in outcome.measurements])
    second = score([warm_up(replace(models(OURS, tables=None)[1], tables=store.tables()))])
    assert second["timings"] < 0.8 * score([alone])["timings"]
    assert second["mean_regret_pct"] < 1
