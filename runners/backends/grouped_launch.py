"""The grouped tactics of the ``cutedsl`` backend (``kernels/fused_grouped.py``).

A sub-tactic is ``("grouped", (tile_m, tile_n, tile_k), widths, predecode)``.
"""

import struct
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import product
from typing import Any, NamedTuple

import torch

from autotune_model.runners.backends.direct_launch import compile_key, is_ragged
from autotune_model.runners.backends.fused_launch import FusedTactic, decoded_row_bytes
from autotune_model.runners.backends.kernel_launch import bind_kernel
from autotune_model.runners.base import MAX_SCRATCH_BYTES, Runner, UnsupportedError
from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.runners.grouped.glu import GLUS
from autotune_model.runners.grouped.operands import GroupedLaunch, check_prob_form, why_invalid
from autotune_model.runners.grouped.tiles import most_tiles
from autotune_model.runners.kernels import grouped_layout
from autotune_model.runners.kernels.fused_layout import MAX_SPLIT_K, FusedLayout
from autotune_model.runners.nvfp4 import BLOCK, TILE_BLOCKS, W4A16
from autotune_model.tactics.candidate import Candidate, SubTactic
from autotune_model.tactics.device import Device
from autotune_model.tactics.grouped_form import GroupedForm, form_of
from autotune_model.tactics.problem import Problem, layer_of

# Raise it with any change to the kernels' speed.
VERSION = "1"
_FAMILY = "autotune_model.cutedsl.grouped"
_ARCH = "sm_90a"
_SPLIT_TILE_K = 256

# The kernel's epilogue for each variant, without and with an activation.
_EPILOGUES = {
    (None, False): "plain",
    (None, True): "glu",
    ("quantized", False): "quantized",
    ("quantized", True): "glu_quantized",
    ("preactivation", True): "glu_training",
    ("backward", True): "dglu",
}


class _Tactic(NamedTuple):
    layout: FusedLayout
    widths: int
    # Rows that TMA cannot copy are rare, so only a few tactics are compiled for them.
    takes_ragged: bool = False

    @property
    def name(self) -> SubTactic:
        tile = (self.layout.tile_columns, self.layout.tile_rows, self.layout.tile_k)
        return ("grouped", tile, self.widths, self.layout.predecode)

    def layout_for(self, epilogue: str) -> FusedLayout:
        staging_bytes = self.layout.warpgroups * grouped_layout.STAGING_BYTES_PER_WARPGROUP
        table_bytes = grouped_layout.table_bytes(self.widths)
        return self.layout._replace(
            extra_bytes=table_bytes + staging_bytes * ("quantized" in epilogue)
        )

    def most_tiles(self, problem: Problem) -> int:
        column_tiles = most_tiles(problem.m, problem.groups, self.layout.tile_columns)
        return column_tiles * -(-problem.n // self.layout.tile_rows)


# Each is the best for some expert layer on an H100, or the best that needs no scratch memory.
_NVFP4_TACTICS = (
    _Tactic(FusedLayout(2, 8, 256, 2, False), 1),
    _Tactic(FusedLayout(1, 8, 256, 3, False), 1),
    _Tactic(FusedLayout(2, 16, 256, 2, False), 1, takes_ragged=True),
    _Tactic(FusedLayout(2, 16, 256, 2, True), 2),
    _Tactic(FusedLayout(1, 16, 256, 3, True), 1),
    _Tactic(FusedLayout(3, 32, 256, 1, True), 4),
    _Tactic(FusedLayout(2, 64, 256, 1, True), 4),
    _Tactic(FusedLayout(3, 64, 256, 1, True), 4),
    _Tactic(FusedLayout(2, 64, 128, 1, False), 1),
    _Tactic(FusedLayout(3, 128, 128, 1, True), 4, takes_ragged=True),
    _Tactic(FusedLayout(2, 224, 128, 1, True), 7),
)
_W4A16_TACTICS = (
    _Tactic(FusedLayout(2, 8, 256, 2, False), 1),
    _Tactic(FusedLayout(1, 8, 256, 3, False), 1),
    _Tactic(FusedLayout(2, 16, 256, 2, False), 1, takes_ragged=True),
    _Tactic(FusedLayout(2, 16, 256, 2, True), 2),
    _Tactic(FusedLayout(3, 32, 256, 1, False), 4),
    _Tactic(FusedLayout(3, 32, 256, 1, True), 4),
    _Tactic(FusedLayout(2, 64, 256, 1, True), 4),
    _Tactic(FusedLayout(3, 64, 256, 1, True), 4),
    _Tactic(FusedLayout(3, 64, 128, 1, False), 4),
    _Tactic(FusedLayout(3, 128, 128, 1, True), 4, takes_ragged=True),
    _Tactic(FusedLayout(2, 224, 128, 1, True), 7),
)
_TACTICS = {
    dtype: {tactic.name: tactic for tactic in tactics}
    for dtype, tactics in (("nvfp4", _NVFP4_TACTICS), (W4A16, _W4A16_TACTICS))
}


class HopperGroupedRunner(Runner):
    backend = "cutedsl"

    def candidates(self, problem: Problem, device: Device) -> tuple[Candidate, ...]:
        _require_support(problem, device)
        return _candidates(problem, device.sm_count)

    def bind(self, problem: Problem, device: Device, sub_tactic: SubTactic) -> GroupedLaunch:
        _require_support(problem, device)
        tactic, split_k = _tactic(sub_tactic, problem.dtype), split_k_of(problem, device.sm_count)
        if reason := _why_unfit(tactic, problem, split_k):
            raise UnsupportedError(reason)
        clusters = tactic.most_tiles(problem)
        if split_k == 1:
            clusters = min(clusters, device.sm_count * tactic.layout.ctas_per_sm)
        (spec,) = self.kernels(problem, device, sub_tactic)
        return _bind(spec, problem, tactic.layout, clusters, split_k)

    def kernels(self, problem: Problem, device: Device, sub_tactic: SubTactic) -> list[KernelSpec]:
        return [_spec(_tactic(sub_tactic, problem.dtype), _is_ragged(problem), layer_of(problem))]

    def all_kernels(self, arch: str, layer: Problem) -> Iterator[tuple[SubTactic, KernelSpec]]:
        for ragged, (name, tactic) in product((False, True), _TACTICS[layer.dtype].items()):
            if arch == _ARCH and (tactic.takes_ragged or not ragged):
                yield name, _spec(tactic, ragged, layer)


def split_k_of(problem: Problem, sm_count: int) -> int:
    """Left to a rule, because it sets the order of the sums.

    Every tactic then gives the same bits, and so a result with ``prob`` at one equals that without,
    whichever tactics the two forms were tuned to.
    """
    tiles = max(_NVFP4_TACTICS[0].most_tiles(problem), 1)
    # Measured on an H100: one CTA for each SM is best, or up to two if K is long.
    ways = max(sm_count // tiles, 2 if tiles <= sm_count and problem.k >= 4096 else 1)
    return max(1, min(ways, problem.k // (2 * _SPLIT_TILE_K), MAX_SPLIT_K))


def _require_support(problem: Problem, device: Device) -> None:
    if device.arch != _ARCH:
        raise UnsupportedError(f"its kernels are for SM90, not SM{device.sm_version}")
    if reason := why_invalid(problem):
        raise UnsupportedError(reason)


def _tactic(sub_tactic: SubTactic, dtype: str) -> _Tactic:
    if sub_tactic not in _TACTICS[dtype]:
        raise UnsupportedError(f"cutedsl has no grouped tactic {sub_tactic!r}")
    return _TACTICS[dtype][sub_tactic]


def _is_ragged(problem: Problem) -> bool:
    return is_ragged(problem.k) or problem.n % 2 == 1


def _epilogue(form: GroupedForm) -> str:
    return _EPILOGUES[form.variant, form.activation is not None]


@lru_cache(maxsize=4096)
def _spec(tactic: _Tactic, ragged: bool, layer: Problem) -> KernelSpec:
    form = form_of(layer.form)
    epilogue = _epilogue(form)
    dtype = "" if "quantized" in epilogue else layer.output_dtype
    shape = (tuple(tactic.layout_for(epilogue)), tactic.widths)
    options = (epilogue, dtype, form.has_prob, layer.dtype != W4A16)
    return KernelSpec(
        "autotune_model.runners.kernels.fused_grouped", _ARCH, (*shape, ragged, *options)
    )


def _why_unfit(tactic: _Tactic, problem: Problem, split_k: int) -> str | None:
    layout = tactic.layout
    if _is_ragged(problem) and not tactic.takes_ragged:
        return "it needs an even N, and a K that is a multiple of 32"
    if split_k > 1 and (tactic.widths > 1 or layout.tile_k != _SPLIT_TILE_K):
        return f"so few tiles need K split {split_k} ways, which it cannot do"
    if layout.predecode and problem.m * decoded_row_bytes(problem.k) > MAX_SCRATCH_BYTES:
        return f"its decoded activation would pass {MAX_SCRATCH_BYTES >> 20} MiB"
    return None


@lru_cache(maxsize=1024)
def _candidates(problem: Problem, sm_count: int) -> tuple[Candidate, ...]:
    split_k = split_k_of(problem, sm_count)
    fit = [
        tactic
        for tactic in _TACTICS[problem.dtype].values()
        if not _why_unfit(tactic, problem, split_k)
    ]
    # With skewed routing, the best tile is about twice the mean group.
    wanted = min(max(2 * problem.m / problem.groups, 8), 128)

    def misfit(tactic: _Tactic) -> float:
        return max(tactic.layout.tile_columns / wanted, wanted / tactic.layout.tile_columns)

    fit.sort(key=misfit)
    worth_trying = [fit[0], *(tactic for tactic in fit[1:] if misfit(tactic) <= 4)]
    options = (form_of(problem.form), split_k, _is_ragged(problem), problem.dtype)
    return tuple(_candidate(tactic, *options) for tactic in worth_trying)


@cache
def _candidate(
    tactic: _Tactic, form: GroupedForm, split_k: int, ragged: bool, dtype: str
) -> Candidate:
    geometry = FusedTactic(tactic.layout_for(_epilogue(form)), True, split_k).geometry()
    key = compile_key((tactic.name, _epilogue(form), form.has_prob, ragged), dtype)
    return Candidate("cutedsl", tactic.name, geometry, _FAMILY, VERSION, key)


def _bind(
    spec: KernelSpec, problem: Problem, layout: FusedLayout, clusters: int, split_k: int
) -> GroupedLaunch:
    form, m, n = form_of(problem.form), problem.m, problem.n
    glu_bits = struct.unpack("3i", struct.pack("3f", *GLUS[form.activation or "swiglu"]))
    sizes = (problem.groups, m, n, problem.k, clusters, split_k, *glu_bits)
    start = bind_kernel(spec, sizes, layout.predecode * m * decoded_row_bytes(problem.k))
    has_prob = form.has_prob
    dprob_parts = n // grouped_layout.FEATURES_PER_WARP * (form.variant == "backward" and has_prob)
    pads_scales = form.variant == "quantized" and form.output_features(n) % (BLOCK * TILE_BLOCKS)

    def launch(*tensors: Any) -> None:
        *operands, out, second = tensors
        check_prob_form(has_prob, operands[6])
        written = second.new_zeros((dprob_parts, m)) if dprob_parts else second
        if pads_scales:
            second.zero_()
        act, alpha = operands[0], operands[4]
        start(*operands, out, written, more=(alpha.dim() - 1, act.shape[0]))
        if dprob_parts:
            torch.sum(written, dim=0, out=second)

    return launch
