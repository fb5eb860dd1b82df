import subprocess
import sys
from itertools import product

import numpy as np
import pyarrow as pa
import pytest

from autotune_model.cost_models.tables import shipped_tables, table_of, write_rows, write_table
from autotune_model.cost_models.timing_store import TimingStore
from autotune_model.measure.replay import Recording
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.measurement import Measurement
from autotune_model.tactics.problem import Problem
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
    words = ("explain", "--sweep", saved(ONE_SHAPE.rows), *SIZES, "--max-timings", 1)
    assert text_of(*words, "--all").count("no timings were left") == 79
    assert len(text_of(*words).splitlines()) <= 24


def test_explain_lists_the_m_that_a_sweep_has(saved):
    line = error_of("explain", "--sweep", saved(ONE_SHAPE.rows), *SIZES, "--m", 7)
    assert "it has M = 1, 2" in line


def test_the_share_of_kernel_time_counts_every_timing(saved):
    result = json_of("evaluate", saved(ONE_SHAPE.rows), "--no-tables")
    timed_us = sum(sum(each["measured_us"]) for each in result["problems"])
    share = result["summary"]["kernel_time_percent"] / 100
    assert share == pytest.approx(timed_us / ONE_SHAPE.latency_us.sum())


def test_a_searchs_own_log_is_not_scored_as_a_sweep(saved, tmp_path):
    recording = Recording(ONE_SHAPE)
    log = [
        Measurement("GPU", problem, candidate, 1.0)
        for at, problem in enumerate(recording.problems())
        for candidate in recording.candidates(problem)[at:][: max(2, 9 - 2 * at)]
    ]
    assert "only the few timings" in error_of("evaluate", saved(table_of(log).rows))
    (store := TimingStore(tmp_path, "GPU")).append(log[:9])
    copy = next(store.folder.iterdir()).rename(tmp_path / "copy.parquet")
    assert "only the few timings" in error_of("evaluate", copy)


def test_a_sweep_whose_few_tactics_change_with_m_is_still_a_sweep():
    assert not any(Recording(table).is_search_log() for table in shipped_tables())


def test_an_op_that_is_no_gemm_is_evaluated_explained_and_drawn(tmp_path):
    rows = [
        Measurement(
            "NVIDIA H200",
            Problem(m, dtype="bfloat16", op="<b>norm", sizes=(("hidden", hidden),)),
            Candidate("triton", warps, parameters=(("num_warps", warps),)),
            m * hidden / 1000 / warps + warps,
        )
        for hidden, m, warps in product((1024, 4096), (1, 64), (1, 2, 4, 8))
    ]
    write_table(sweep := tmp_path / "sweep.parquet", rows)
    (tmp_path / "result.json").write_text(text_of("evaluate", sweep, "--json"))
    text_of("report", tmp_path / "result.json", "-o", tmp_path / "page.html")
    assert "<td>&lt;b&gt;norm bfloat16 hidden=4096</td>" in (tmp_path / "page.html").read_text()
    assert "give --size" in error_of("explain", "--sweep", sweep, "--m=64")
    tactics = json_of("explain", "--sweep", sweep, "--m=64", "--size=hidden=4096")["tactics"]
    assert {each["parameters"]["num_warps"] for each in tactics} == {1, 2, 4, 8}
