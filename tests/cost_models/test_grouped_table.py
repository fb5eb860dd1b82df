from pathlib import Path

from autotune_model.cost_models.predictor import Predictor
from autotune_model.cost_models.tables import shipped_tables
from autotune_model.measure.replay import read_recording, replay
from autotune_model.runners.backends.grouped_launch import HopperGroupedRunner
from autotune_model.search import Search

UNSEEN = read_recording(Path(__file__).parents[2] / "benchmarks/data/h100-grouped-unseen.parquet")


def test_five_timings_find_the_best_grouped_tactic_on_unseen_shapes():
    tabled = {(row.problem.n, row.problem.k) for row in grouped_rows()}
    assert tabled.isdisjoint((problem.n, problem.k) for problem in UNSEEN.problems())
    outcomes = replay(UNSEEN, Search(Predictor(UNSEEN.device, shipped_tables()), max_timings=5))
    regrets = [UNSEEN.regret(outcome.problem, outcome.chosen) for outcome in outcomes]
    assert sum(regrets) / len(regrets) <= 0.01


def test_the_table_describes_the_tactics_that_the_runner_lists():
    rows = grouped_rows()
    assert rows
    for row in rows:
        listed = HopperGroupedRunner().candidates(row.problem, UNSEEN.device)
        facts = {(each.sub_tactic, each.geometry, each.version) for each in listed}
        assert (row.candidate.sub_tactic, row.candidate.geometry, row.candidate.version) in facts


def grouped_rows():
    grouped = [t for t in shipped_tables() if t.conditions[0].problem.op == "grouped_gemm"]
    return [row for table in grouped for row in table]
