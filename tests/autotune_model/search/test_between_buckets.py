import statistics
from dataclasses import replace

import numpy as np

from autotune_model.cost_models.predictor import Predictor
from autotune_model.search.between_buckets import choose_between_buckets, extra_buckets
from autotune_model.tactics.problem import Problem
from benchmarks.suites.off_bucket import off_bucket_rows
from tests.recorded import H100, TRITON, models, tiled

LAYER = Problem(0, 16896, 4096, "bfloat16")  # 132 tiles of 128 columns: one wave.
BY_ROWS = {rows: tiled(rows, 128) for rows in (16, 32, 64, 256, 384, 512)}


def test_regret_off_the_buckets_is_under_4_percent_and_far_below_rounding_down():
    rows = [row for model in models(TRITON) for row in off_bucket_rows(model)]
    ours = statistics.fmean(row["ours_pct"] for row in rows)
    down = statistics.fmean(
        filter(lambda pct: pct is not None, (r["rounding_down_pct"] for r in rows))
    )
    assert ours < 4 < down / 3


def test_every_m_gets_a_tactic_that_is_valid_there_whatever_came_before():
    predictor = Predictor(H100)
    winners = {m: (BY_ROWS[m].tactic, 30.0) for m in (16, 32, 64)}

    def served(m):
        valid = [each for rows, each in BY_ROWS.items() if rows >= m]
        return choose_between_buckets(predictor, replace(LAYER, m=m), valid, winners)

    rising = [served(m) for m in range(100)]
    assert all(each.geometry.tile_m >= m for m, each in enumerate(rising))
    assert rising == [served(m) for m in reversed(range(100))][::-1]


def test_a_bucket_is_added_only_where_a_new_tactic_should_win():
    winners = {replace(LAYER, m=m): BY_ROWS[m].tactic for m in (256, 512)}

    def added(rows):
        listed = [BY_ROWS[each] for each in rows]
        return [each.m for each in extra_buckets(Predictor(H100), winners, lambda _: listed, {})]

    assert added([256, 384, 512]) == [320]
    assert added([256, 512]) == added([]) == []


def test_a_tactic_is_left_out_of_a_gap_only_if_hopeless_on_both_sides():
    below, above = (replace(LAYER, m=m) for m in (256, 512))
    winners = {each: BY_ROWS[each.m].tactic for each in (below, above)}
    listed = [BY_ROWS[rows] for rows in (256, 384, 512)]

    def added(*sides):
        hopeless = {side: [BY_ROWS[384]] for side in sides}
        return [p.m for p in extra_buckets(Predictor(H100), winners, lambda _: listed, hopeless)]

    assert added(below) == added(above) == [320]
    assert added(below, above) == []


def test_token_counts_compared_together_are_predicted_as_if_alone():
    model = next(iter(models(TRITON)))
    predictor = Predictor(H100, model.tables)
    problems = [replace(model.sweep.conditions[0].problem, m=m) for m in (160, 192, 224)]
    candidates = model.sweep.candidates
    alone = [predictor.belief(each, candidates).cautious_mean for each in problems]
    np.testing.assert_allclose(predictor.compare(problems, candidates), alone, atol=1e-6)
