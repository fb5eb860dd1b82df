from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune_model.runners.backends.grouped_launch import HopperGroupedRunner
from autotune_model.runners.base import MAX_SCRATCH_BYTES, UnsupportedError
from autotune_model.runners.compile.kernel_cache import KernelCache
from autotune_model.runners.kernels.fused_layout import FusedLayout
from autotune_model.tactics.known_devices import known_device
from tests.grouped_problems import FORMS, grouped

H100, RUNNER = known_device("NVIDIA H100 80GB HBM3"), HopperGroupedRunner()
ALL_KERNELS = {
    spec
    for form in FORMS
    for prob in ((), ("prob",))
    for _, spec in RUNNER.all_kernels("sm_90a", grouped(1, 0, 0, 0, form + prob))
}

problems = st.builds(
    grouped,
    experts=st.integers(1, 1024),
    m=st.integers(0, 20).map(lambda power: 2**power),
    n=st.integers(1, 128).map(lambda runs: 64 * runs),
    k=st.integers(1, 1024).map(lambda blocks: 16 * blocks),
    form=st.sampled_from(FORMS),
)


def specs(problem):
    names = [each.sub_tactic for each in RUNNER.candidates(problem, H100)]
    return {spec for name in names for spec in RUNNER.kernels(problem, H100, name)}


@given(problems)
def test_every_problem_has_tactics_that_compile_lists_and_that_sum_in_one_order(problem):
    with_prob = replace(problem, form=tuple(sorted((*problem.form, "prob"))))
    geometries = [
        c.geometry for each in (problem, with_prob) for c in RUNNER.candidates(each, H100)
    ]
    assert len({(g.split_k, g.tile_k if g.split_k > 1 else None) for g in geometries}) == 1
    assert specs(problem) | specs(with_prob) <= ALL_KERNELS
    assert specs(problem).isdisjoint(specs(with_prob))
    if 2 * problem.m * problem.k > MAX_SCRATCH_BYTES:
        assert not any(geometry.predecode_act for geometry in geometries)


def test_neither_the_row_count_nor_the_offsets_need_another_kernel():
    def spec(problem):
        return RUNNER.kernels(problem, H100, ("grouped", (16, 128, 256), 1, False))

    one_group = [spec(grouped(1, m, 512, 512, ["no_offsets"])) for m in (1, 77, 5000)]
    assert one_group == [spec(grouped(128, 9, 1024, 2048))] * 3


def test_every_kernel_keeps_enough_stages_beside_its_table():
    assert min(FusedLayout(*spec.parameters[0]).stages for spec in ALL_KERNELS) >= 2


def test_a_tactic_that_cannot_run_is_refused_before_compiling():
    wide = ("grouped", (224, 128, 128), 7, True)
    for problem, tactic, message in [
        (grouped(8, 4096, 512, 464), wide, "multiple of 32"),
        (grouped(8, 1, 512, 4096), wide, "K split 8 ways"),
        (grouped(8, 64, 512, 512), "other", "no grouped tactic"),
    ]:
        with pytest.raises(UnsupportedError, match=message):
            RUNNER.bind(problem, H100, tactic)


def test_each_epilogue_compiles(tmp_path):
    cache = KernelCache(tmp_path, max_workers=1)
    if not cache.can_compile:
        pytest.skip(cache.why_no_compiler)
    tactic = ("grouped", (16, 128, 256), 2, True)
    for form in FORMS:
        (spec,) = RUNNER.kernels(grouped(8, 64, 512, 512, (*form, "prob")), H100, tactic)
        assert cache.compile(spec).result().stat().st_size > 10_000
