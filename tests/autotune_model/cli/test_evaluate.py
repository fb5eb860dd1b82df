import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from autotune_model.cost_models.tables import write_rows
from benchmarks.suites.mishaps import renamed, with_column
from tests.command_line import error_of, json_of, text_of
from tests.recorded import BF16, models

MODEL = models(BF16)[0]
SHAPE = MODEL.sweep.conditions[0].problem
ONE_SHAPE = MODEL.sweep.select(
    [(p.n, p.k) == (SHAPE.n, SHAPE.k) for _, _, p in MODEL.sweep.conditions]
)
SIZES = ("--m", 64, "--n", SHAPE.n, "--k", SHAPE.k)


@pytest.fixture
def saved(tmp_path):
    def save(rows, name="sweep"):
        write_rows(tmp_path / f"{name}.parquet", rows)
        return tmp_path / f"{name}.parquet"

    return save


def decisions(result):
    return [(each["m"], each["timed"], each["chosen"]) for each in result["problems"]]


def test_tactics_are_named_as_the_file_spells_them_and_regret_is_the_files(saved):
    spelled = [text.replace(" ", "") for text in ONE_SHAPE.rows["sub_tactic"].to_pylist()]
    sweep = with_column(ONE_SHAPE, "sub_tactic", spelled)
    result = json_of("evaluate", saved(sweep.rows), "--no-tables")
    assert [each["m"] for each in result["problems"]] == sorted(p.m for _, _, p in sweep.conditions)
    for problem in result["problems"]:
        rows = [row for row in sweep.rows.to_pylist() if row["m"] == problem["m"]]
        latency_us = {(row["backend"], row["sub_tactic"]): row["latency_us"] for row in rows}
        timed_us = [latency_us[tuple(tactic)] for tactic in problem["timed"]]
        assert latency_us[tuple(problem["chosen"])] == min(timed_us)
        assert problem["regret"] == pytest.approx(min(timed_us) / min(latency_us.values()) - 1)
    assert result["summary"]["timings"] == sum(len(each["timed"]) for each in result["problems"])


def test_the_search_sees_neither_untimed_latencies_nor_the_order_of_rows(saved):
    before = json_of("evaluate", saved(ONE_SHAPE.rows), "--no-tables")
    timed = {(each["m"], *tactic) for each in before["problems"] for tactic in each["timed"]}
    rows = ONE_SHAPE.rows.to_pylist()
    is_timed = [(row["m"], row["backend"], row["sub_tactic"]) in timed for row in rows]
    altered = with_column(ONE_SHAPE, "latency_us", np.where(is_timed, ONE_SHAPE.latency_us, 0.01))
    after = json_of("evaluate", saved(altered.rows.sort_by("latency_us")), "--no-tables")
    assert decisions(after) == decisions(before)


@pytest.mark.parametrize("count", [0, 2])
def test_max_timings_is_a_cap(saved, count):
    tables = saved(MODEL.tables[0].rows, "tables")
    result = json_of("evaluate", saved(ONE_SHAPE.rows), "--tables", tables, "--max-timings", count)
    assert max(len(each["timed"]) for each in result["problems"]) == count
    assert result["summary"]["regret_percent"]["mean"] < 5


def test_tables_that_hold_the_sweep_are_pointed_out(saved):
    path = saved(ONE_SHAPE.rows)
    assert "15 of these very problems" in text_of("evaluate", path, "--tables", path)
    assert "very problems" not in text_of("evaluate", path)


def test_an_unknown_gpu_is_tuned(saved):
    result = json_of("evaluate", saved(renamed(ONE_SHAPE, "device", "Next GPU").rows))
    assert result["device"] == "Next GPU"
    assert result["summary"]["regret_percent"]["mean"] < 2


def test_bad_sweeps_and_flags_give_one_line(saved, tmp_path):
    two_gpus = pa.concat_tables(renamed(ONE_SHAPE, "device", name).rows for name in "AB")
    assert "one GPU in one timing mode" in error_of("evaluate", saved(two_gpus))
    assert "no rows" in error_of("evaluate", saved(ONE_SHAPE.rows.slice(0, 0)))
    assert "No such file" in error_of("evaluate", tmp_path / "absent.parquet")
    assert "not allowed with" in error_of("evaluate", "x", "--no-tables", "--tables", "y")


def test_it_imports_neither_torch_nor_pandas(saved):
    code = (
        "import sys; from autotune_model.cli.main import main; main(sys.argv[1:]);"
        "sys.exit(' '.join({'torch', 'pandas'} & set(sys.modules)) or None)"
    )
    command = [sys.executable, "-c", code, "evaluate", saved(ONE_SHAPE.rows)]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (finished.returncode, finished.stderr) == (0, "")


def test_explain_accounts_for_every_tactic(saved):
    tactics = json_of("explain", "--sweep", saved(ONE_SHAPE.rows), *SIZES)["tactics"]
    timed = [each for each in tactics if each["measured_us"]]
    assert len(tactics) == 80 > len(timed)
    assert [each for each in tactics if each["chosen"]] == [
        min(timed, key=lambda t: t["measured_us"])
    ]
    assert timed[0]["why"].startswith("timing 1: the best prediction")
    assert all(each["measured_us"] == each["recorded_us"] for each in timed)
    assert all("too little for a" in each["why"] for each in tactics[len(timed) :])


def test_explain_says_when_the_timings_ran_out(saved):
    text = text_of("explain", "--sweep", saved(ONE_SHAPE.rows), *SIZES, "--max-timings", 1)
    assert text.count("no timings were left") == 79


def test_explain_lists_the_m_that_a_sweep_has(saved):
    line = error_of("explain", "--sweep", saved(ONE_SHAPE.rows), *SIZES, "--m", 7)
    assert "it has M = 1, 2" in line
