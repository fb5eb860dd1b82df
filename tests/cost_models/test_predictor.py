import math
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune_model.cost_models.predictor import Predictor
from autotune_model.cost_models.tables import read_table, shipped_tables, table_of
from autotune_model.measure.replay import Recording
from autotune_model.measure.scoring import prediction_quality
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.geometry import Geometry
from autotune_model.tactics.known_devices import KNOWN_DEVICES, known_device
from autotune_model.tactics.measurement import Measurement
from autotune_model.tactics.problem import Problem
from benchmarks.suites.calibration import predictions
from benchmarks.suites.mishaps import renamed
from tests.recorded import H100, OURS, TOYS, TRITON, models, tiled

B200 = known_device("b200")
LARGE = Problem(8192, 8192, 8192)


def predict(problem, candidate, device=H100):
    return Predictor(device).predict(problem, [candidate])[0]


def test_the_limit_is_memory_for_few_tokens_and_math_for_many():
    assert predict(Problem(1, 28672, 4096, "bfloat16"), tiled(16, 128)).limit == "memory"
    assert predict(replace(LARGE, dtype="bfloat16"), tiled(128, 256, cluster_m=2)).limit == "math"


def test_one_tile_past_a_wave_costs_a_whole_wave():
    full, over = (predict(Problem(128, 256 * n, 8192), tiled(128, 256)) for n in (132, 133))
    assert over.latency_us > 1.7 * full.latency_us


def test_large_clusters_cannot_use_every_sm():
    problem = Problem(128, 128 * 16, 16384)  # 16 tiles, split 8 ways: 128 CTAs.
    loose, clustered = (predict(problem, tiled(128, 128, 8, cluster_k=k)) for k in (1, 8))
    assert clustered.latency_us > 1.3 * loose.latency_us


def test_a_swizzle_pads_its_last_group_into_another_wave():
    problem = Problem(128, 256 * 130, 8192)
    plain, swizzled = (predict(problem, tiled(128, 256, swizzle=width)) for width in (1, 8))
    assert swizzled.latency_us > 1.7 * plain.latency_us


def test_ctas_that_share_an_sm_hide_each_others_latency():
    problem = Problem(1, 16 * 132 * 4, 1024)
    alone, shared = (predict(problem, tiled(8, 16, resident_ctas=count)) for count in (1, 4))
    assert alone.latency_us > 1.5 * shared.latency_us


def test_fp4_tensor_cores_count_unless_the_operands_are_predecoded():
    native = predict(LARGE, tiled(128, 256), B200)
    decoded = predict(LARGE, tiled(128, 256, predecode_act=True, predecode_weight=True), B200)
    assert 2 * 8192**3 / B200.fp4_flops * 1e6 < native.latency_us < decoded.latency_us / 2


def test_a_pair_of_ctas_loads_less():
    alone, paired = (predict(LARGE, tiled(128, 64, two_cta=flag), B200) for flag in (False, True))
    assert paired.latency_us < alone.latency_us


def test_a_grouped_gemm_pays_for_active_experts_and_padding():
    def latency_us(m, tile_m):
        problem = Problem(m, 4096, 4096, op="grouped_gemm", groups=128)
        return predict(problem, tiled(tile_m, 128, swap_ab=True))

    assert 3 < latency_us(64, 16).latency_us / latency_us(8, 16).latency_us < 8
    assert latency_us(512, 16).latency_us < latency_us(512, 128).latency_us / 1.5


sizes = st.integers(0, 2**31 - 1)
geometries = st.builds(
    Geometry,
    **dict.fromkeys(
        ("tile_m", "tile_n", "tile_k", "cluster_m", "split_k", "stages", "list_position"),
        st.none() | st.integers(0, 4096),
    ),
    swizzle=st.none() | st.integers(0, 64),
    resident_ctas=st.none() | st.integers(0, 64),
    tensor_cores=st.none() | st.booleans(),
)
problems = st.builds(
    Problem,
    sizes,
    sizes,
    sizes,
    op=st.sampled_from(["gemm", "grouped_gemm"]),
    groups=st.integers(1, 512),
)


@given(problems, geometries, st.sampled_from(KNOWN_DEVICES))
def test_any_tactic_on_any_problem_gets_a_finite_prediction(problem, geometry, device):
    low, high = predict(problem, Candidate("new", 0, geometry), device).interval_us
    assert 0 < low < high < math.inf


def test_a_timing_corrects_its_own_prediction_most_and_its_neighbours_too():
    predictor, problem = Predictor(H100), Problem(64, 4096, 4096)
    before = predictor.predict(problem, TOYS[:2])
    predictor.observe(problem, TOYS[0], 2 * before[0].latency_us)
    timed, neighbour = predictor.predict(problem, TOYS[:2])
    assert timed.latency_us == pytest.approx(2 * before[0].latency_us, rel=0.01)
    assert neighbour.latency_us > 1.5 * before[1].latency_us
    assert timed.uncertainty < 0.02 < neighbour.uncertainty < before[1].uncertainty
    assert [each.provenance for each in (before[0], timed, neighbour)] == [
        "roofline",
        "measured",
        "timings",
    ]


@pytest.mark.parametrize(
    ("column", "value", "provenance"),
    [
        ("device", "NVIDIA H200", "other GPU"),
        ("timing_mode", "graph_warm", "other timing mode"),
        ("version", "older", "other version"),
        ("family", "someone else's", "roofline"),
    ],
)
def test_rows_from_elsewhere_are_labelled_and_trusted_less(column, value, provenance):
    model = models(TRITON)[0]
    recording = Recording(model.sweep)
    problem = recording.problems()[0]

    def best(tables):
        predicted = Predictor(H100, tables).predict(problem, recording.candidates(problem))
        return min(predicted, key=lambda each: each.latency_us)

    exact, weak = best(model.tables), best([renamed(model.tables[0], column, value)])
    assert (exact.provenance, weak.provenance) == ("table", provenance)
    assert weak.uncertainty > 1.2 * exact.uncertainty


def test_only_tables_that_a_card_lacks_are_borrowed():
    def origins(device_name):
        conditions = [table.conditions[0] for table in shipped_tables(device_name)]
        nvfp4 = [each for each in conditions if each.problem.dtype == "nvfp4"]
        return {(each.device_name, each.problem.op) for each in nvfp4}

    assert {name for name, _ in origins(H100.name)} == {H100.name}
    assert (H100.name, "gemm") not in origins("NVIDIA H200")
    assert {op for _, op in origins("NVIDIA H200")} == {"gemm", "grouped_gemm"}
    assert origins("Next GPU") == origins(None) >= origins(H100.name) | origins("NVIDIA H200")


def test_a_stored_timing_is_a_fact_only_for_the_same_kernel_version():
    problem, old = Problem(64, 4096, 4096), TOYS[0]
    predictor = Predictor(H100, [table_of([Measurement(H100.name, problem, old, 123.0)])])
    same, changed = predictor.predict(problem, [old, replace(old, version="2")])
    assert (same.provenance, changed.provenance) == ("measured", "other version")
    assert same.latency_us == pytest.approx(123, rel=0.01)
    assert changed.uncertainty > 0.1


@pytest.mark.parametrize("tables", ["h100", None])
def test_about_nine_in_ten_timings_fall_in_the_interval(tables):
    made = [
        row for model in models(OURS, tables=tables)[:2] for row in predictions(model, "default")
    ]
    quality = prediction_quality([row for is_contender, row in made if is_contender])
    assert 80 < quality["inside_90_percent_interval"] < 97
    assert quality["median_error_percent"] < (4 if tables else 10)


def test_a_table_of_the_first_release_opens_whole_and_speaks_for_todays_tactics():
    table = read_table(Path(__file__).parent / "data" / "written-by-0.1.0.parquet")
    assert len(table) == 313
    assert {each.geometry.resident_ctas for each in table.candidates} == {None}
    best = min((row for row in table if row.problem.m == 64), key=lambda row: row.latency_us)
    shipped = (each for table in shipped_tables("h100") for each in table.candidates)
    today = next(each for each in shipped if each.tactic == best.candidate.tactic)
    assert today.geometry.resident_ctas
    (prediction,) = Predictor(H100, [table]).predict(best.problem, [today])
    assert prediction.provenance == "table"
    assert prediction.latency_us == pytest.approx(best.latency_us, rel=0.15)


@pytest.mark.parametrize(
    "names", [("BLOCK_M", "BLOCK_N", "BLOCK_K"), ("bm", "BLOCK_SIZE_N", "tile_k")]
)
def test_the_usual_parameter_names_are_read_as_geometry(names):
    parameters = (*zip(names, (64, 256, 32), strict=True), ("num_stages", 3), ("num_warps", 4))
    stated = Candidate("mine", 0, Geometry(64, 256, 32, stages=3, warps=4))
    assert predict(LARGE, Candidate("mine", 0, parameters=parameters)) == predict(LARGE, stated)


def test_stream_k_pays_only_where_the_last_wave_is_mostly_idle():
    def speed_up(tiles):
        problem = Problem(1280, 256 * tiles // 10, 16384, "bfloat16")
        plain, streamed = (
            predict(problem, tiled(128, 256, stream_k=each)) for each in (False, True)
        )
        return plain.latency_us / streamed.latency_us

    assert speed_up(140) > 1.3
    assert speed_up(250) == pytest.approx(1)
