import math
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest

from autotune_model.cost_models.database import (
    EmpiricalNotImplementedError,
    MissError,
    MissingSystemFlopsError,
    PerfDataNotAvailableError,
    modes,
)
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.problem import Problem

MOE_SITE = (2048, 512, 8, 64, 1, 1, 3)
NEW_MOE_SITE = (3072, 512, 8, 64, 1, 1, 3)


@pytest.mark.parametrize(
    ("mode", "sizes", "provenance", "coverage"),
    [
        ("LEARNED", (16, 1024, 2048), "silicon", "measured"),
        ("LEARNED", (20, 1024, 2048), "learned", "interpolated"),
        ("LEARNED", (16, 2048, 2048), "learned", "interpolated"),
        ("LEARNED", (9000, 1024, 2048), "learned", "extrapolated"),
        ("SILICON", (16, 2048, 2048), "silicon", "interpolated"),
        ("SILICON", (16, 8192, 2048), "silicon", "extrapolated"),
        ("HYBRID", (16, 1024, 2048), "silicon", "measured"),
        ("HYBRID", (16, 16, 16), "empirical", "extrapolated"),
        ("SOL", (16, 1024, 2048), "sol", "extrapolated"),
    ],
)
def test_answers_say_where_they_came_from(systems, mode, sizes, provenance, coverage):
    systems.table(systems.gemm_grid())
    answer = systems.estimator(mode=mode).one(*sizes)
    assert (answer.provenance, answer.coverage) == (provenance, coverage)


@pytest.mark.parametrize("mode", modes.MODES)
@pytest.mark.parametrize("case", ["own", "borrowed", "moe", "moe from dense"])
def test_a_batch_answers_as_single_queries_do(systems, mode, case):
    random = np.random.default_rng(0)
    systems.table([row for row in systems.gemm_grid() if random.random() < 0.8])
    queries = (2 ** random.integers(0, 30, (300, 3)) ** 0.8).astype(int)
    queries[::2, 1:] = random.choice([512, 1024, 2048, 3000], (150, 2))
    queries[::7, 0] = 0
    if case == "moe":
        systems.table([systems.moe(tokens, latency=tokens) for tokens in (1, 8, 64)], "moe")
    if is_moe := "moe" in case:
        queries = np.column_stack([queries[:, :2], np.tile(MOE_SITE[1:], (300, 1))])
    dtype = "fp8" if case == "borrowed" else "nvfp4"
    estimator = systems.estimator(dtype, mode=mode, op="moe" if is_moe else "gemm")
    batch = estimator.many(queries)
    for index, query in enumerate(queries.tolist()):
        if math.isnan(batch.latency_ms[index]):
            with pytest.raises(MissError):
                estimator.one(*query)
        else:
            single = estimator.one(*query)
            assert batch[index] == (pytest.approx(single.latency_ms, rel=1e-4), *single[1:])


def test_learned_recovers_a_law_between_and_beyond_the_rows(systems):
    systems.table(systems.gemm_grid())
    for sizes in [(100, 3000, 5000), (20000, 8192, 16384), (1, 128, 128)]:
        expected_ms = systems.gemm(*sizes)["latency"]
        assert systems.estimator().one(*sizes).latency_ms == pytest.approx(expected_ms, rel=0.05)


@pytest.mark.parametrize("mode", ["LEARNED", "HYBRID", "EMPIRICAL"])
def test_a_table_of_one_row_is_enough(systems, mode):
    systems.table([systems.gemm(16, 4096, 4096, 0.01)])
    assert 0.01 < systems.estimator(mode=mode).one(4096, 8192, 4096).latency_ms < 1


def test_a_row_faster_than_light_is_raised_to_it(systems):
    systems.table([systems.gemm(4096, 4096, 4096, 1e-6)])
    assert systems.estimator().one(4096, 4096, 4096).latency_ms == 2 * 4096**3 / 4e12


def test_a_tie_between_sites_goes_to_the_earlier(systems):
    corners = [systems.gemm(8, n, k, 0.01) for n, k in [(512, 1024), (2048, 1024), (1024, 512)]]
    slow, fast = systems.gemm(8, 2048, 2048, 0.5), systems.gemm(8, 512, 512, 0.005)

    def answer(*rows):
        systems.table(rows)
        return systems.estimator(mode="SILICON").one(8, 1024, 1024).latency_ms

    assert answer(slow, fast, *corners) == pytest.approx(answer(slow, *corners))
    assert answer(fast, slow, *corners) == pytest.approx(answer(fast, *corners))
    assert answer(slow, *corners) != pytest.approx(answer(fast, *corners))


@pytest.mark.parametrize("mode", ["SILICON", "HYBRID", "LEARNED"])
def test_an_explicit_zero_stays_zero(systems, mode):
    systems.table([systems.moe(1, latency=0), systems.moe(8), systems.moe(64)], "moe")
    estimator = systems.estimator(op="moe", mode=mode)
    assert estimator.one(1, *MOE_SITE)[:3] == (0, "silicon", "measured")
    assert estimator.many([(1, *MOE_SITE)])[0].latency_ms == 0
    assert 0 < estimator.one(20, *MOE_SITE).latency_ms < 1


def test_misses_are_typed(systems):
    systems.table(systems.gemm_grid())
    with pytest.raises(PerfDataNotAvailableError, match="near enough"):
        systems.estimator(mode="SILICON").one(1, 16, 16)
    with pytest.raises(PerfDataNotAvailableError, match="no fp8 gemm rows"):
        systems.estimator("fp8", mode="SILICON").many([(1, 512, 512)])[0]
    with pytest.raises(MissingSystemFlopsError, match="int8_tc_flops"):
        systems.estimator("sq", mode="SOL")


@pytest.mark.parametrize("mode", ["HYBRID", "EMPIRICAL", "LEARNED"])
def test_one_database_keeps_policies_and_dtypes_apart(systems, mode):
    systems.table(systems.gemm_grid("fp8"))
    database = systems.database()

    def provenance(dtype, policy):
        estimator = database.estimator("card", dtype, mode=mode, transfer_policy=policy)
        try:
            return estimator.one(16, 1024, 2048).provenance
        except EmpiricalNotImplementedError:
            return None

    assert provenance("fp8", "off") in ("silicon", "empirical")
    assert provenance("fp8_block", None) == provenance("fp8_block", "balanced") == "xquant"
    assert provenance("fp8_block", "conservative") is provenance("fp8_block", []) is None
    assert provenance("nvfp4", None) == provenance("nvfp4", "off, XPROFILE") == "xprofile"
    assert provenance("nvfp4", "balanced") is None


@pytest.mark.parametrize("mode", ["HYBRID", "LEARNED"])
@pytest.mark.parametrize(
    ("dtype", "site", "policy", "provenance"),
    [
        ("fp8", NEW_MOE_SITE, "conservative", "xshape"),
        ("fp8", NEW_MOE_SITE, "xop", "xop"),
        ("fp8_block", MOE_SITE, "xquant", "xquant"),
        ("fp8_block", NEW_MOE_SITE, "balanced", "xquant"),
        ("nvfp4", MOE_SITE, None, "xprofile"),
        ("nvfp4", MOE_SITE, "xop,xprofile", "xprofile"),
    ],
)
def test_experts_climb_the_ladder(systems, mode, dtype, site, policy, provenance):
    systems.table(systems.gemm_grid("fp8"))
    systems.table([systems.moe(tokens, dtype="fp8") for tokens in (1, 64)], "moe")
    answer = systems.estimator(dtype, op="moe", mode=mode, transfer_policy=policy).one(64, *site)
    assert (answer.provenance, answer.coverage) == (provenance, "extrapolated")
    with pytest.raises(EmpiricalNotImplementedError):
        systems.estimator(dtype, op="moe", mode=mode, transfer_policy="off").one(64, *site)


def test_a_grouped_gemm_costs_at_least_its_experts_weights(systems):
    systems.table(systems.gemm_grid())
    problem = Problem(512, 2048, 2048, op="grouped_gemm", groups=64)
    answer = systems.database().estimate_problem("card", problem)
    assert answer.provenance == "xop"
    assert answer.latency_ms == pytest.approx(systems.gemm(8, 64 * 2048, 2048)["latency"], rel=0.1)


def test_only_learned_borrows_from_the_nearest_card(systems):
    systems.card("card", fp4_tc_flops=2e15)
    systems.card("another_generation", sm_version=120, fp4_tc_flops=2e15)
    for donor in ("another_generation", "sibling"):
        systems.table(systems.gemm_grid(), card=donor)
    answer = systems.estimator().one(4096, 4096, 8192)
    assert (answer.provenance, answer.table.split()[0]) == ("xgpu", "sibling")
    assert answer.latency_ms > 1.5 * systems.gemm(4096, 4096, 8192)["latency"]
    for options in ({"mode": "HYBRID"}, {"transfer_policy": "balanced"}):
        with pytest.raises(EmpiricalNotImplementedError):
            systems.estimator(**options).one(4096, 4096, 8192)


@pytest.mark.parametrize("sizes", [(-1, 8, 8), (8, 0, 8), (8, 8, 2**31), (8.5, 8, 8), (8, 8)])
def test_impossible_sizes_are_refused(systems, sizes):
    systems.card()
    estimator = systems.estimator(mode="SOL")
    with pytest.raises(InputError):
        estimator.one(*sizes)
    with pytest.raises(InputError):
        estimator.many([sizes])


def test_building_one_grid_does_not_block_another(systems, monkeypatch):
    systems.table(systems.gemm_grid() + systems.gemm_grid("fp8"))
    database, started, released, built = systems.database(), Event(), Event(), []
    real_grid = modes.Grid

    def held_grid(label, *rest):
        built.append(label.split()[-1])
        if label.endswith("fp8"):
            started.set()
            assert released.wait(30)
        return real_grid(label, *rest)

    monkeypatch.setattr(modes, "Grid", held_grid)
    with ThreadPoolExecutor() as pool:
        held = [pool.submit(database.estimator("card", "fp8").one, 1, 512, 512) for _ in range(3)]
        assert started.wait(30)
        assert database.estimator("card").one(1, 512, 512).coverage == "measured"
        assert not any(future.done() for future in held)
        released.set()
        assert {future.result().coverage for future in held} == {"measured"}
    assert built == ["fp8", "nvfp4"]
