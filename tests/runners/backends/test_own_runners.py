"""The host side of cutedsl and cuda_core. test_every_tactic.py checks what they compute."""

import ast
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autotune_model.runners import nvfp4
from autotune_model.runners.backends import kernel_launch
from autotune_model.runners.backends.cuda_core import CudaCoreRunner
from autotune_model.runners.backends.cutedsl import CuteDslRunner
from autotune_model.runners.base import MAX_SCRATCH_BYTES, UnsupportedError
from autotune_model.tactics.known_devices import known_device
from autotune_model.tactics.problem import Problem

H100, B200 = known_device("NVIDIA H100 80GB HBM3"), known_device("NVIDIA B200")
PREDECODING = ("wgmma", (256, 128, 128), True, True, 1)

problems = st.builds(
    Problem,
    m=st.integers(1, 9) | st.integers(1, 1 << 20),
    n=st.integers(1, 1 << 18),
    k=st.integers(1, 4096).map(lambda blocks: 16 * blocks),
    dtype=st.sampled_from(["nvfp4", nvfp4.W4A16]),
    groups=st.sampled_from([1, 3]),
    form=st.sampled_from([(), ("bias",), ("column_major",)]),
)


@given(problems)
def test_every_shape_has_the_fused_kernel_as_its_default(problem):
    tactics = CuteDslRunner().valid_tactics(problem, H100)
    assert tactics[0][0] == "wgmma"
    assert len(set(tactics)) == len(tactics)
    assert ast.literal_eval(repr(tactics)) == tactics


@pytest.mark.parametrize("runner", [CuteDslRunner(), CudaCoreRunner()], ids=lambda r: r.backend)
def test_compiling_ahead_covers_every_kernel_that_a_tactic_asks_for(runner):
    built = {spec for _, spec in runner.all_kernels(H100.arch, Problem(0))}
    asked = {
        spec
        for m in ((1, 2, 8) if runner.backend == "cuda_core" else (1, 16, 32, 128, 4096))
        for k in (4096, 3696)
        for problem in (Problem(m, 512, k), Problem(m, 512, k, form=("bias", "column_major")))
        for tactic in runner.valid_tactics(problem, H100)
        for spec in runner.kernels(problem, H100, tactic)
    }
    assert asked == built


@pytest.mark.parametrize(
    ("problem", "device", "tactic", "reason"),
    [
        (Problem(8, 64, 512), B200, PREDECODING, "SM90"),
        (Problem(8, 64, 512), H100, ("wgmma", (7, 7, 7), True, True, 1), "no tactic"),
        (Problem(8, 64, 256), H100, (*PREDECODING[:-1], 3), "too short"),
        (Problem(1 << 16, 1 << 16, 512), H100, (*PREDECODING[:-1], 2), "at most"),
        (Problem(1 << 16, 64, 1 << 14, groups=2), H100, PREDECODING, "MiB"),
        (Problem(1 << 20, 64, 512), H100, ("mma", (8, 16), 4), "too large"),
    ],
)
def test_a_tactic_that_cannot_run_is_refused_with_the_reason(problem, device, tactic, reason):
    with pytest.raises(UnsupportedError, match=reason):
        CuteDslRunner().bind(problem, device, tactic)


def test_activations_past_the_scratch_cap_go_in_slabs_that_cover_them_once(monkeypatch):
    calls, scratch_sizes = [], []
    cache = SimpleNamespace(load=lambda spec: lambda *arguments: calls.append(arguments))
    at_zero = torch.empty(0)
    monkeypatch.setattr(kernel_launch, "kernel_cache", lambda: cache)
    monkeypatch.setattr(kernel_launch, "raw_stream", lambda index: 0)
    monkeypatch.setattr(
        kernel_launch, "empty_strided", lambda size, *_: scratch_sizes.extend(size) or at_zero
    )
    m, n, k = 40_000, 96, 14336
    act, act_sf, out = (
        torch.empty(size, dtype=torch.uint8)  # Never touched, so they take no memory.
        for size in (m * k // 2, nvfp4.scale_bytes(m, k), m * n * 2)
    )
    launch = CuteDslRunner().bind(Problem(m, n, k), H100, PREDECODING)
    launch(act, at_zero, act_sf, at_zero, at_zero, None, out)

    assert len(calls) == 3
    assert scratch_sizes[0] <= MAX_SCRATCH_BYTES
    done = 0
    for call in calls:
        offsets = (call[0] - act.data_ptr(), call[2] - act_sf.data_ptr(), call[6] - out.data_ptr())
        tokens = call[10]
        assert offsets == (done * k // 2, nvfp4.scale_bytes(done, k), done * n * 2)
        assert done % 128 == 0
        assert tokens * k * 2 <= scratch_sizes[0]
        done += tokens
    assert done == m
