import math
from dataclasses import replace
from itertools import product
from random import Random

import pytest

from autotune_model.cost_models.predictor import Predictor
from autotune_model.search import Search, loop
from autotune_model.search.prices import Prices
from autotune_model.search.trial import Request, Trial
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.errors import InputError, TacticFailedError
from autotune_model.tactics.problem import Problem
from tests.recorded import H100, TOYS, ToyBench, tiled

PROBLEM = Problem(64, 4096, 4096)
PREDICTIONS = dict(zip(TOYS, Predictor(H100).predict(PROBLEM, TOYS), strict=True))
FAVOURITE, *_, OUTSIDER = Predictor(H100).rank(PROBLEM, TOYS)


def as_predicted(candidate):
    return PREDICTIONS[candidate].latency_us


def tune(bench, candidates=TOYS, **options):
    return Search(Predictor(H100), **options).tune(PROBLEM, candidates, bench)


def test_the_fastest_timed_tactic_wins_and_is_the_only_one_checked():
    bench = ToyBench(as_predicted)
    outcome = tune(bench)
    assert outcome.chosen == min(TOYS, key=as_predicted)
    assert outcome.latency_us == as_predicted(outcome.chosen)
    assert bench.checked == [outcome.chosen]
    assert [each.candidate for each in outcome.measurements] == bench.timed


def test_a_pruned_tactic_is_never_compiled():
    bench = ToyBench(as_predicted)
    tune(bench)
    assert OUTSIDER not in {*bench.compiled, *bench.hinted}
    assert len(bench.compiled) < len(TOYS) / 2


def test_more_effort_times_more():
    efforts = ("predict", "default", "thorough", "exhaustive")
    counts = [len(tune(ToyBench(as_predicted), effort=each).measurements) for each in efforts]
    assert 0 == counts[0] < counts[1] < counts[2] < counts[3] == len(TOYS)


def test_a_prediction_is_checked_but_has_no_latency():
    bench = ToyBench(as_predicted, wrong=[FAVOURITE])
    outcome = tune(bench, effort="predict")
    assert (outcome.latency_us, bench.timed) == (None, [])
    assert bench.checked == [FAVOURITE, outcome.chosen]


@pytest.mark.parametrize("count", [0, 1, 5])
def test_the_shortlist_has_exactly_the_promised_size(count):
    bench = ToyBench(as_predicted)
    tune(bench, effort="exhaustive", max_timings=count)
    assert len(set(bench.timed)) == len(bench.timed) == count


def test_a_spent_budget_still_gives_every_problem_a_compiled_tactic(monkeypatch):
    bench = ToyBench(as_predicted)
    monkeypatch.setattr(loop.time, "monotonic", lambda: float(len(bench.timed)))
    search = Search(Predictor(H100), "exhaustive", budget_s=3)
    outcomes = [search.tune(replace(PROBLEM, m=m), TOYS, bench) for m in (64, 512, 4096)]
    assert [len(each.measurements) for each in outcomes] == [3, 0, 0]
    assert {each.chosen for each in outcomes} <= bench.compiled


def test_a_fast_but_wrong_tactic_never_wins_nor_is_kept():
    bench = ToyBench(lambda each: 1.0 if each == FAVOURITE else as_predicted(each), [FAVOURITE])
    search = Search(Predictor(H100))
    outcome = search.tune(PROBLEM, TOYS, bench)
    assert FAVOURITE not in {outcome.chosen, *(each.candidate for each in outcome.measurements)}
    assert [each.candidate for each in outcome.failures] == [FAVOURITE]
    assert outcome.latency_us < 1.05 * sorted(map(as_predicted, TOYS))[1]
    assert search.predictor.predict(PROBLEM, [FAVOURITE])[0].latency_us > 5


@pytest.mark.parametrize("bad_us", [None, math.nan, 0.0, math.inf])
def test_the_search_goes_on_to_the_last_tactic_that_works(bad_us):
    outcome = tune(ToyBench(lambda each: 99.0 if each == OUTSIDER else bad_us))
    assert (outcome.chosen, outcome.latency_us) == (OUTSIDER, 99.0)
    assert len(outcome.failures) == len(TOYS) - 1


def test_only_when_all_fail_is_it_an_error_and_it_says_why():
    with pytest.raises(TacticFailedError, match=r"M=64.*does not launch"):
        tune(ToyBench(lambda each: None))
    with pytest.raises(TacticFailedError, match="no tactic"):
        tune(ToyBench(as_predicted), [])


def test_an_undecodable_tactic_is_timed_on_every_problem():
    unknown = Candidate("new", "who knows", compile_key="new")
    search = Search(Predictor(H100))
    for m, unknown_us in ((16, 900.0), (32, 900.0), (64, 1.0)):
        bench = ToyBench(lambda each, us=unknown_us: us if each == unknown else as_predicted(each))
        outcome = search.tune(replace(PROBLEM, m=m), [*TOYS, unknown], bench)
        assert unknown in bench.timed
    assert outcome.chosen == unknown


def test_tactics_of_equal_geometry_are_not_taken_for_one():
    duplicate = replace(FAVOURITE, sub_tactic="duplicate", compile_key="duplicate")
    bench = ToyBench(
        lambda each: 0.8 * as_predicted(FAVOURITE) if each == duplicate else as_predicted(each)
    )
    assert tune(bench, [*TOYS, duplicate]).chosen == duplicate


def test_a_compiled_tactic_is_preferred_to_its_near_equal():
    plain, swizzled = tiled(64, 128, swizzle=1), tiled(64, 128, swizzle=2)
    for ready in (plain, swizzled):
        bench = ToyBench(lambda each: 20.0, compiled=[ready])
        assert tune(bench, [plain, swizzled], max_timings=1).chosen == ready


def test_what_a_pool_compiles_unasked_raises_the_price_of_the_next_round():
    bench = ToyBench(as_predicted)
    bench.compile_ahead = bench.compiled.update
    trial = Trial(Predictor(H100).belief(PROBLEM, TOYS), TOYS, bench, Prices("default"))
    first_price = trial.compile_price[-1]
    trial.compile_ahead(trial.untimed[:4])
    trial.measure([Request(0, "")])
    assert trial.prices.compiles == 4
    assert trial.compile_price[-1] > first_price


def test_a_tie_within_the_noise_goes_to_the_runners_default():
    default, other = tiled(64, 128, prefetch=False), tiled(64, 128, prefetch=True)
    picks = []
    for seed in range(10):
        random = Random(seed)
        bench = ToyBench(lambda each, r=random: r.gauss(20, 0.1), compiled=[default, other])
        search = Search(Predictor(H100), "thorough")
        picks += [
            search.tune(replace(PROBLEM, m=m), [default, other], bench) for m in range(50, 60)
        ]
    timed_both = [each for each in picks if len({m.candidate for m in each.measurements}) == 2]
    assert sum(each.chosen == default for each in timed_both) > 0.58 * len(timed_both) > 20


@pytest.mark.parametrize(
    "options", [{"effort": "max"}, {"budget_s": -1}, {"budget_s": math.nan}, {"max_timings": -1}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match="must be"):
        Search(Predictor(H100), **options)


@pytest.mark.parametrize("disturbed", [1, 2])
def test_one_disturbed_timing_does_not_lose_the_winner(disturbed):
    search, best = Search(Predictor(H100)), min(TOYS, key=as_predicted)
    search.tune(replace(PROBLEM, m=63), TOYS, ToyBench(as_predicted))
    bench = ToyBench(
        lambda each: (
            as_predicted(each)
            * (3 if bench.timed.count(best) == disturbed else 1) ** (each == best)
        )
    )
    outcome = search.tune(PROBLEM, TOYS, bench)
    assert (outcome.chosen, outcome.latency_us) == (best, as_predicted(best))


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
def test_timings_from_before_a_change_of_pace_are_compared_at_the_new_one(before, after):
    predictor, tactics = Predictor(H100), sorted(TOYS, key=as_predicted)[:3]
    for each in tactics:
        predictor.observe(PROBLEM, each, before * as_predicted(each))
    bench = ToyBench(lambda each: as_predicted(each) * (after if bench.timed[2:] else before))
    trial = Trial(predictor.belief(PROBLEM, tactics), tactics, bench, Prices("default"))
    for number in range(3):
        trial.measure([Request(number, "")])
    while trial.belief.unconfirmed:
        trial.measure([Request(min(trial.belief.unconfirmed), "")])
    assert trial.latency_us == pytest.approx([after * as_predicted(each) for each in tactics])
    assert len(bench.timed) <= 5


def test_a_large_space_is_searched_in_about_a_hundred_timings():
    names = ("x", "y", "unroll", "vector")
    configs = [
        Candidate("mine", each, parameters=tuple(zip(names, each, strict=True)))
        for each in product(range(12), range(12), range(4), (1, 2, 4))
    ]

    def latency_us(candidate):
        x, y, unroll, vector = candidate.sub_tactic
        return None if x + y > 18 else 100 + (x - 7) ** 2 + 3 * (y - 2) ** 2 + 20 / vector + unroll

    bench = ToyBench(latency_us, compiled=configs)
    outcome = Search(Predictor(H100)).tune(Problem(1, op="mine"), configs, bench)
    assert outcome.chosen.sub_tactic == (7, 2, 0, 4)
    assert len(set(bench.timed)) == 100


def test_thousands_of_undescribed_tactics_are_timed_in_one_batch(monkeypatch):
    batches, measure = [], Trial.measure
    monkeypatch.setattr(Trial, "measure", lambda *each: (batches.append(each[1]), measure(*each)))
    unknown = [Candidate("new", number) for number in range(1000)]
    outcome = tune(
        ToyBench(lambda each: 10.0 + abs(each.sub_tactic - 700), compiled=unknown), unknown
    )
    assert outcome.chosen == unknown[700]
    assert len(batches[0]) == len(unknown) > 100 * len(batches)
