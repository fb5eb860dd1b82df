import os
import re
import subprocess
import sys

import pytest
from pyarrow import parquet

from autotune_model.runners.backends import cutlass
from autotune_model.runners.backends.cutlass import CutlassRunner
from autotune_model.runners.base import UnsupportedError
from autotune_model.tactics.device import Device
from autotune_model.tactics.problem import Problem

PROBLEM = Problem(128, 256, 512)


def device(sm_version):
    return Device(f"SM{sm_version}", sm_version, 132, 50 << 20, 228 << 10, 3e12, 1e15)


def library_designs(sm_version):
    """(per-CTA tile, cluster, two_cta) of the library's NVFP4 operators."""
    import cutlass.operators as library
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode

    def operand(values, rows):
        scales = torch.empty(rows * 32, dtype=torch.float8_e4m3fn, device="cuda")
        modes = library.ScaleMode.Blockwise1x16, library.ScaleSwizzleMode.Swizzle32x4x4
        return library.ScaledOperand(values, scales, *modes)

    with FakeTensorMode():
        a, b = (torch.empty(256, 256, dtype=torch.float4_e2m1fn_x2, device="cuda") for _ in "ab")
        out = torch.empty(256, 256, dtype=torch.bfloat16, device="cuda")
        arguments = library.GemmArguments(
            operand(a, 256), operand(b.T, 256), out, accumulator_type=torch.float32
        )
    for operator in library.get_operators(arguments, target_sm=f"{sm_version}a"):
        design = operator.metadata.design
        if sm_version != 107:
            tile = (128, *design.tile_shape[1:])
            yield tile, design.cluster_shape[:2], design.tile_shape[0] == 256
        elif "Sm107" in type(operator).__name__:
            for cluster in design.cluster_shape, design.fallback_cluster_shape:
                yield design.tile_shape, cluster[:2], design.use_2cta_mma


@pytest.mark.parametrize("sm_version", [100, 103, 107])
def test_block_scaled_tactics_are_the_librarys_own(sm_version):
    ours = CutlassRunner().valid_tactics(PROBLEM, device(sm_version))
    assert set(ours) == set(library_designs(sm_version))


def test_hopper_has_the_72_kernels_of_the_recorded_sweep_with_their_geometry():
    wanted = [("backend", "=", "cutedsl"), ("m", "=", 1), ("n", "=", 512)]
    rows = parquet.read_table("benchmarks/data/h100.parquet", filters=wanted).to_pylist()
    fields = ("tile_m", "tile_n", "cluster_m", "cluster_n", "stages", "swizzle", "raster_m")
    ours = {
        repr(candidate.sub_tactic): [getattr(candidate.geometry, field) for field in fields]
        for candidate in CutlassRunner().candidates(PROBLEM, device(90))
    }
    assert len(ours) == 72
    assert ours == {row["sub_tactic"]: [row[field] for field in fields] for row in rows}


def test_a_column_major_tile_still_reports_m_along_tokens():
    problem = Problem(128, 256, 512, form=("column_major",))
    candidates = CutlassRunner().candidates(problem, device(90))
    geometry = {c.sub_tactic: c.geometry for c in candidates}[(64, 256, 64), (2, 1), 1, True]
    assert (geometry.tile_m, geometry.cluster_m, geometry.raster_m) == (256, 1, False)


@pytest.mark.parametrize(
    ("sm_version", "problem", "sub_tactic", "reason"),
    [
        (120, PROBLEM, 0, "not sm_120a"),
        (100, Problem(8, 333, 512), ((128, 128, 256), (2, 1), True), "333 elements"),
        (100, PROBLEM, ((128, 128, 256), (1, 1), True), "not among"),
        (107, PROBLEM, ("mixed_clusters", (256, 128, 256), (4, 2), (2, 1)), "not among"),
        (90, PROBLEM, ((128, 128, 256), (2, 1), True), "not among"),
        (90, Problem(8, 8, 64, op="grouped_gemm"), 0, "grouped_gemm"),
    ],
)
def test_what_a_kernel_cannot_take_is_refused_before_compiling(
    sm_version, problem, sub_tactic, reason, monkeypatch
):
    monkeypatch.setattr(cutlass, "kernel_cache", None)
    with pytest.raises(UnsupportedError, match=reason):
        CutlassRunner().bind(problem, device(sm_version), sub_tactic)


def test_alpha_multiplies_each_sum_once_even_where_fp32_needs_no_narrowing(tmp_path):
    build = (
        "from autotune_model.runners.kernels.cutlass_hopper import build\n"
        "build('sm_90a', 'float32', (64, 64, 64), (1, 1), 1, True)"
    )
    environment = {**os.environ, "CUTE_DSL_KEEP": "ptx"}
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, env=environment, check=True)
    (ptx,) = tmp_path.glob("*.ptx")
    sums_per_thread = 64 * 64 // 128
    assert len(re.findall(r"mul\S*\.f32\s", ptx.read_text())) == sums_per_thread
