from itertools import permutations

import pytest

from autotune_model.cost_models.database import MissError, PerfDatabase
from autotune_model.cost_models.database.selection import LOW_LATENCY_KERNEL
from autotune_model.tactics.errors import InputError

GATED, NONGATED = (2048, 512, 8, 64, 1, 1, 3), (2048, 512, 8, 64, 1, 1, 2)


@pytest.mark.parametrize("op", ["gemm", "moe"])
def test_the_fastest_kernel_answers_in_any_order_of_rows(systems, op):
    row = systems.gemm(8, 512, 512) if op == "gemm" else systems.moe(8)
    sizes = (8, 512, 512) if op == "gemm" else (8, *GATED)
    rows = [row | {"latency": ms, "kernel_source": f"k{ms}"} for ms in (0.1, 0.2, 0.3)]
    for ordered in permutations(rows):
        systems.table(ordered, op)
        assert systems.estimator(op=op).one(*sizes).kernel_source == "k0.1"
        assert systems.estimator(op=op, kernel_source="k0.2").one(*sizes).latency_ms == 0.2
        as_aiconfigurator = systems.estimator(op=op, mode="SILICON").one(*sizes)
        assert as_aiconfigurator.latency_ms == ordered[0]["latency"]


def test_an_earlier_file_and_an_earlier_timing_of_one_kernel_win(systems):
    def table(version, *timings):
        rows = [systems.gemm(8, 512, 512, ms, kernel_source=k) for k, ms in timings]
        return systems.table([row | {"version": "1"} for row in rows], card="b200", version=version)

    files = [table("1", ("a", 0.5), ("b", 0.4), ("a", 0.3)), table("2", ("c", 0.1))]
    assert PerfDatabase(files).estimator("b200").one(8, 512, 512).latency_ms == 0.4


@pytest.mark.parametrize("mode", ["LEARNED", "SILICON", "HYBRID", "EMPIRICAL"])
@pytest.mark.parametrize("order", [1, -1])
def test_the_low_latency_kernel_serves_small_batches(systems, mode, order):
    kernels = [("cutlass", 0.4), (LOW_LATENCY_KERNEL, 0.1)][::order]
    tokens = (1, 64, 128, 256)
    systems.table(
        [systems.moe(m, latency=ms, kernel_source=k) for k, ms in kernels for m in tokens], "moe"
    )
    estimator = systems.estimator(op="moe", mode=mode)
    expected_ms = {1: 0.1, 100: 0.1, 128: 0.1, 129: 0.4, 256: 0.4}
    queries = [(m, *GATED) for m in expected_ms]
    assert list(estimator.many(queries).latency_ms) == pytest.approx([*expected_ms.values()], 0.1)
    assert [estimator.one(*q).latency_ms for q in queries] == pytest.approx(
        [*expected_ms.values()], 0.1
    )
    assert LOW_LATENCY_KERNEL not in estimator.one(64, *NONGATED).table
    named = systems.estimator(op="moe", mode=mode, kernel_source=LOW_LATENCY_KERNEL)
    assert named.one(256, *GATED).latency_ms == pytest.approx(0.1)
    if mode == "LEARNED":
        assert LOW_LATENCY_KERNEL in estimator.one(64, 2112, *GATED[1:]).table


def test_rows_that_do_not_say_whether_they_are_gated_answer_for_both(systems):
    for backend, coverage in [("sglang", "measured"), ("trtllm", "extrapolated")]:
        systems.table([systems.moe(1), systems.moe(8)], "moe", backend=backend)
        assert systems.estimator(op="moe", backend=backend).one(8, *NONGATED).coverage == coverage


def test_a_kernel_with_a_dtype_of_its_own_is_kept_apart(systems):
    kernels = {"sglang_flashinfer_cutlass_moe": 0.1, "triton": 0.2}
    systems.table([systems.moe(8, 2048, ms, "w4a16_mxfp4", k) for k, ms in kernels.items()], "moe")
    for dtype, latency_ms in [("w4a16_mxfp4_cutlass", 0.1), ("w4a16_mxfp4", 0.2)]:
        assert systems.estimator(dtype, op="moe").one(8, *GATED)[:2] == (latency_ms, "silicon")


def test_uniform_rows_stand_in_for_a_distribution_but_not_for_a_mistyped_one(systems):
    systems.table([systems.moe(8) | {"distribution": "uniform"}], "moe")
    assert systems.estimator(op="moe").one(8, *GATED).table.endswith("uniform")
    with pytest.raises(InputError, match="unknown distribution 'skewed'; choose from uniform"):
        systems.estimator(op="moe", distribution="skewed")


def test_a_named_kernel_is_never_answered_from_other_rows(systems):
    systems.table(systems.gemm_grid())
    systems.table([systems.moe(8)], "moe")
    with pytest.raises(MissError):
        systems.estimator(op="moe", kernel_source="other").one(8, *GATED)
