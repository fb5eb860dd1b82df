import math

import pytest

from autotune_model.cost_models.database import CorruptTableError, PerfDatabase
from autotune_model.cost_models.tables import write_table
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.measurement import Measurement
from autotune_model.tactics.problem import Problem


@pytest.mark.parametrize("mode", ["SILICON", "HYBRID", "EMPIRICAL", "LEARNED"])
def test_a_corrupt_table_is_an_error_every_time(systems, mode):
    systems.table(systems.gemm_grid(), card="donor")
    path = systems.table(systems.gemm_grid())
    path.write_bytes(path.read_bytes()[:200])
    estimator = systems.estimator(mode=mode)
    for _ in range(2):
        with pytest.raises(CorruptTableError, match=r"gemm_perf\.parquet"):
            estimator.one(1, 512, 512)
    systems.table(systems.gemm_grid())
    assert estimator.one(1, 512, 512).coverage == "measured"


@pytest.mark.parametrize(
    "fault",
    [{"latency": math.nan}, {"latency": -1.0}, {"latency": None}, {"n": 0}, {"gemm_dtype": None}],
)
def test_a_bad_value_is_named_with_its_row(systems, fault):
    systems.table([systems.gemm(1, 512, 512), systems.gemm(2, 512, 512) | fault])
    with pytest.raises(CorruptTableError, match=f"row 2: {next(iter(fault))}"):
        systems.estimator().one(1, 512, 512)


@pytest.mark.parametrize("text", ["", "gpu: [", "gpu: {mem_bw: fast}", "gpu: {mem_bw: 0}"])
def test_a_bad_system_file_is_an_error(systems, text):
    systems.table(systems.gemm_grid())
    (systems.root / "card.yaml").write_text(text)
    with pytest.raises(CorruptTableError, match=r"card\.yaml"):
        systems.estimator()


def test_the_newest_version_is_the_default(systems):
    for version, latency in [("1.3.0rc9", 1.0), ("1.3.0rc20", 2.0), ("1.2.0", 3.0)]:
        systems.table([systems.gemm(1, 512, 512, latency)], version=version)
    assert systems.estimator().one(1, 512, 512).latency_ms == 2
    assert systems.estimator(version="1.2.0").one(1, 512, 512).latency_ms == 3


@pytest.mark.parametrize(
    "name", ["system", "dtype", "op", "backend", "version", "mode", "transfer_policy"]
)
def test_a_mistyped_name_is_refused_with_the_choices(systems, name):
    systems.table(systems.gemm_grid())
    with pytest.raises(InputError, match=r"(?i)unknown .*'oops'; (choose from|the tables have) \w"):
        systems.database().estimator(**{"system": "card", name: "oops"})


def test_a_published_file_is_read_outside_its_folder(systems):
    path = systems.table(systems.gemm_grid(), card="NVIDIA B200")
    for given in (path, path.parent):
        answer = PerfDatabase([given]).estimator("b200_sxm").one(16, 512, 512)
        assert answer.latency_ms == systems.gemm(16, 512, 512)["latency"]


def test_our_tables_give_the_fastest_tactic_as_it_is_served(tmp_path):
    dense, grouped = Problem(8, 4096, 4096), Problem(8, 512, 512, op="grouped_gemm", groups=4)
    timings = [
        (dense, "cutlass", 30.0, "graph_cold"),
        (dense, "cutedsl", 12.0, "graph_cold"),
        (dense, "cutlass", 9.0, "graph_cold"),
        (dense, "cublaslt", 5.0, "graph_warm"),
        (grouped, "cutedsl", 20.0, "graph_cold"),
    ]
    write_table(
        tmp_path / "ours.parquet",
        [
            Measurement("NVIDIA H200", problem, Candidate(backend, 0), us, timing_mode=mode)
            for problem, backend, us, mode in timings
        ],
    )
    database = PerfDatabase([tmp_path])
    answer = database.estimate_problem("h200", dense)
    assert (answer.latency_ms, answer.winning_backend) == (0.012, "cutedsl")
    assert database.estimate_problem("h200", grouped)[:3] == (0.02, "silicon", "measured")


def test_a_table_with_no_row_timed_as_it_is_served_is_named(tmp_path, caplog):
    warm = Measurement("NVIDIA B200", Problem(8, 64, 64), Candidate("a", 0), 5.0, (), "graph_warm")
    write_table(tmp_path / "imported.parquet", [warm])
    PerfDatabase([tmp_path]).estimator("b200")
    assert "imported.parquet is not used" in caplog.text
