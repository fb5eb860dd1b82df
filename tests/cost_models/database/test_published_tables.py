"""Against the real tables, with aiconfigurator itself as the oracle."""

import csv
from pathlib import Path

import numpy as np
import pytest

from autotune_model.cost_models.database import PerfDatabase
from autotune_model.cost_models.database.operators import MOE
from autotune_model.cost_models.database.rows import NONGATED_SHAPES
from autotune_model.cost_models.gemm.card_constants import card_constants
from autotune_model.cost_models.gemm.kernels import operands_of
from autotune_model.tactics.known_devices import known_device
from autotune_model.tactics.problem import Problem
from benchmarks.fitting.cards import fit
from benchmarks.harness.published_tables import VERSIONS, Aiconfigurator, measured, systems_folder
from benchmarks.suites.database_accuracy import held_out
from benchmarks.suites.database_parity import compare
from tests.command_line import json_of

pytest.importorskip("aiconfigurator_core")

ORACLE = Path(__file__).parents[3] / "benchmarks" / "data" / "aic-oracle.csv"


def test_the_recorded_answers_are_reproduced():
    rows = csv.DictReader(ORACLE.read_text().splitlines())
    for row, answer in zip(rows, json_of("estimate", ORACLE), strict=True):
        assert answer.get("error", "") == row["error_class"], row
        if not row["error_class"]:
            assert answer["latency_ms"] == pytest.approx(float(row["latency_ms"]), rel=1e-9, abs=0)
            assert answer["provenance"] == (row["provenance"] or "sol")
            assert answer["source"] == row["source"]


@pytest.mark.parametrize(
    ("system", "backend", "dtype", "mode", "count"),
    [
        ("b200_sxm", "trtllm", "nvfp4", "SILICON", 3000),
        ("b200_sxm", "trtllm", "nvfp4", "EMPIRICAL", 200),
        ("h100_sxm", "vllm", "fp8_block", "HYBRID", 600),
        ("gb300", "sglang", "int8_wo", "HYBRID", 100),
    ],
)
def test_random_queries_agree_with_the_package(system, backend, dtype, mode, count):
    random = np.random.default_rng(0)
    # Round sizes fall at equal distances from several rows, which tries the tie rules.
    round_sizes = 2 ** random.integers(2, 18, (count, 3)) * random.choice([2, 3, 5], (count, 3))
    any_sizes = 2 ** random.uniform(0, 20, (count, 3))
    queries = np.where(random.random((count, 3)) < 0.6, round_sizes, any_sizes).astype(int)
    theirs = Aiconfigurator(systems_folder(), system, mode, backend, dtype)
    ours = PerfDatabase().estimator(system, dtype, backend=backend, mode=mode)
    expected_ms = [theirs.one(*query) for query in queries.tolist()]
    np.testing.assert_allclose(ours.many(queries).latency_ms, expected_ms, rtol=1e-9)


@pytest.mark.parametrize(
    ("system", "backend"), [("b200_sxm", "trtllm"), ("gb300", "sglang"), ("h100_sxm", "vllm")]
)
def test_expert_queries_of_every_dtype_agree_with_the_package(system, backend):
    rows = list(compare(system, backend, VERSIONS[backend], MOE, 25, ["power_law_1.2"]))
    assert [row for row in rows if row["differ"]] == []
    assert sum(row["answered"] for row in rows) > 500


@pytest.mark.parametrize("backend", VERSIONS)
def test_the_default_mode_gives_the_packages_row_for_every_kind_of_expert(backend):
    sizes, _ = measured("b200_sxm", backend, "moe", distribution="balanced")
    queries = np.random.default_rng(0).choice(sizes, 400)
    theirs = Aiconfigurator(systems_folder(), "b200_sxm", "SILICON", backend)
    ours = PerfDatabase().estimator("b200", op="moe", backend=backend)
    assert set(queries[:, -1]) == {2, 3}
    assert ours.many(queries).latency_ms.tolist() == [theirs.one(*q) for q in queries.tolist()]


def test_the_list_of_shapes_with_no_gate_is_what_tensorrt_llms_rows_say():
    labels = {"op": "moe", "kernel_source": "moe_torch_flow_nongated"}
    sizes = np.vstack([measured("b200_sxm", dtype=d, **labels)[0] for d in ("bfloat16", "nvfp4")])
    assert set(map(tuple, sizes[:, 1:5].tolist())) == set(NONGATED_SHAPES)


@pytest.mark.parametrize("mode", ["LEARNED", "SILICON"])
def test_static_fp8_leaves_out_the_time_to_find_a_scale(mode):
    queries = np.random.default_rng(0).choice(measured("b200_sxm", dtype="fp8")[0], 300)
    theirs = Aiconfigurator(systems_folder(), "b200_sxm", "SILICON", dtype="fp8_static")
    ours = PerfDatabase().estimator("b200", "fp8_static", mode=mode)
    expected_ms = [theirs.one(*query) for query in queries.tolist()]
    np.testing.assert_allclose(ours.many(queries).latency_ms, expected_ms, rtol=1e-9)


def test_learned_meets_its_target_on_unseen_sites():
    error = held_out("b200_sxm", "trtllm", "site")["learned"]
    assert error["median"] <= 1.5
    assert error["p90"] <= 4.5


def test_the_shipped_constants_fit_the_roofline_as_it_is():
    """After a change to the roofline, run ``python -m benchmarks.fitting cards``."""
    device = known_device("b200")
    shipped = card_constants(device, operands_of(Problem(1, 1, 1))).factors
    assert shipped == pytest.approx(fit("b200_sxm", {}).factors, rel=0.1)
