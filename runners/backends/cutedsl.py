"""The ``cutedsl`` backend: our kernels that decode NVFP4 on its way into Hopper's tensor cores.

A sub-tactic is ``("wgmma", (tile_m, tile_n, tile_k), swap_ab, predecode, split_k)`` for the fused
kernel, or ``("mma", tile, warps)`` for the small-M one.
"""

from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import groupby, product

from autotune_model.runners.backends import grouped_launch as hopper
from autotune_model.runners.backends.direct_launch import (
    Build,
    DirectTactic,
    build_of,
    compile_key,
    every_build,
    require_dense,
)
from autotune_model.runners.backends.fused_launch import FusedTactic
from autotune_model.runners.base import Launch, Runner, UnsupportedError
from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.runners.kernels.fused_layout import CHUNK_K, MAX_SPLIT_K, FusedLayout
from autotune_model.runners.nvfp4 import W4A16
from autotune_model.tactics.candidate import Candidate, SubTactic
from autotune_model.tactics.device import Device
from autotune_model.tactics.grouped_form import GROUPED_GEMM
from autotune_model.tactics.problem import Problem

# Raise it with any change to the kernels' speed: stored timings and winners then lose their say.
VERSION = "1"
_FAMILY = "autotune_model.cutedsl"

# (warpgroups, columns, K, CTAs an SM, predecode). Widths between the powers of two save padding,
# and can make the last wave of tiles a full one.
_NVFP4_LAYOUTS = [
    FusedLayout(*fields)
    for fields in (
        (2, 8, 256, 2, False),
        (1, 8, 256, 3, False),
        (2, 16, 256, 2, False),
        (2, 16, 256, 2, True),
        (1, 16, 256, 3, True),
        (2, 32, 256, 2, True),
        (1, 32, 256, 2, True),
        (3, 32, 256, 1, True),
        (2, 32, 128, 2, False),
        (3, 48, 256, 1, True),
        (2, 64, 256, 1, True),
        (1, 64, 128, 2, True),
        (1, 64, 256, 1, True),
        (3, 64, 128, 1, True),
        (2, 64, 128, 1, False),
        (2, 80, 128, 1, True),
        (2, 96, 128, 1, True),
        (3, 104, 128, 1, True),
        (2, 112, 128, 1, True),
        (2, 128, 128, 1, True),
        (1, 128, 128, 2, True),
        (3, 128, 128, 1, True),
        (2, 144, 128, 1, True),
        (2, 160, 128, 1, True),
        (2, 176, 128, 1, True),
        (2, 192, 128, 1, True),
        (2, 208, 128, 1, True),
        (2, 256, 128, 1, True),
    )
]
# With a 16-bit activation there is nothing to decode, and "predecode" only permutes it.
_W4A16_LAYOUTS = [
    FusedLayout(*fields)
    for fields in (
        (2, 8, 256, 2, False),
        (1, 8, 256, 3, False),
        (2, 16, 256, 2, False),
        (1, 16, 256, 3, False),
        (2, 16, 256, 2, True),
        (2, 32, 256, 2, True),
        (1, 32, 256, 2, True),
        (3, 32, 256, 1, True),
        (3, 48, 256, 1, True),
        (2, 64, 256, 1, True),
        (1, 64, 256, 1, True),
        (2, 80, 128, 1, True),
        (2, 112, 128, 1, True),
        (2, 128, 128, 1, True),
        (3, 128, 128, 1, True),
        (2, 256, 128, 1, True),
    )
] + [
    FusedLayout(1, 64, 128, 2, False, in_order=True),
    *(FusedLayout(2, width, 128, 1, False, in_order=True) for width in (*range(80, 209, 16), 256)),
]
_LAYOUTS = {"nvfp4": _NVFP4_LAYOUTS, W4A16: _W4A16_LAYOUTS}
# By tokens, features and, where there is a choice, the K that a warp loads at once.
_WARP_MMA_REGISTERS: dict[str, dict[tuple[int, ...], int]] = {
    "nvfp4": {(8, 16): 64, (8, 32): 88, (8, 64): 128, (16, 32): 120, (32, 32): 128},
    W4A16: {
        (8, 16, 128): 64,
        (8, 16, 256): 64,
        (8, 32, 128): 88,
        (8, 32, 256): 88,
        (8, 64, 128): 128,
        (16, 32, 128): 120,
        (16, 32, 256): 128,
    },
}
# Beyond this many waves of CTAs the GPU is evenly loaded, and splitting K only costs.
_MAX_SPLIT_WAVES = 3

_Tactic = FusedTactic | DirectTactic
_DTYPES = ("nvfp4", W4A16)


def _fused_tactics(dtype: str) -> Iterator[tuple[_Tactic, Candidate]]:
    for layout, swap_ab in product(_LAYOUTS[dtype], (True, False)):
        # Unswapped, it is the weights that are predecoded, which only large tiles can repay.
        if not swap_ab and (dtype == W4A16 or min(layout.tile_rows, layout.tile_columns) < 128):
            continue
        for split_k in range(1, 1 + (MAX_SPLIT_K if layout.can_split_k else 1)):
            tactic = FusedTactic(layout, swap_ab, split_k)
            geometry = tactic.geometry()
            tile = (geometry.tile_m, geometry.tile_n, geometry.tile_k)
            name = ("wgmma", tile, swap_ab, layout.predecode)
            key = compile_key(name, dtype)
            yield tactic, Candidate("cutedsl", (*name, split_k), geometry, _FAMILY, VERSION, key)


def _warp_mma_tactics(dtype: str) -> Iterator[tuple[_Tactic, Candidate]]:
    for (tile, registers), warps in product(_WARP_MMA_REGISTERS[dtype].items(), (4, 8, 16)):
        name, (tokens, features, k, *_) = ("mma", tile), (*tile, CHUNK_K)
        module = "autotune_model.runners.kernels.warp_mma"
        tactic = DirectTactic(module, tokens, features, registers, warps, k // CHUNK_K)
        geometry, key = tactic.geometry(CHUNK_K, tensor_cores=True), compile_key(name, dtype)
        yield tactic, Candidate("cutedsl", (*name, warps), geometry, f"{_FAMILY}.mma", VERSION, key)


@cache
def _every_tactic(dtype: str) -> dict[SubTactic, tuple[_Tactic, Candidate]]:
    found = (*_fused_tactics(dtype), *_warp_mma_tactics(dtype))
    return {candidate.sub_tactic: (tactic, candidate) for tactic, candidate in found}


_GROUPED = hopper.HopperGroupedRunner()


class CuteDslRunner(Runner):
    backend = "cutedsl"
    dtypes = _DTYPES

    def candidates(self, problem: Problem, device: Device) -> tuple[Candidate, ...]:
        if problem.op == GROUPED_GEMM:
            return _GROUPED.candidates(problem, device)
        _require_support(problem, device)
        return _candidates(problem, device.sm_count)

    def bind(self, problem: Problem, device: Device, sub_tactic: SubTactic) -> Launch:
        if problem.op == GROUPED_GEMM:
            return _GROUPED.bind(problem, device, sub_tactic)
        _require_support(problem, device)
        tactic = _tactic(sub_tactic, problem.dtype)
        if isinstance(tactic, FusedTactic):
            return tactic.bind(problem, device)
        return tactic.bind(problem, device.arch)

    def kernels(self, problem: Problem, device: Device, sub_tactic: SubTactic) -> list[KernelSpec]:
        if problem.op == GROUPED_GEMM:
            return _GROUPED.kernels(problem, device, sub_tactic)
        return [_spec(sub_tactic, problem.dtype, device.arch, build_of(problem))]

    def all_kernels(self, arch: str, layer: Problem) -> Iterator[tuple[SubTactic, KernelSpec]]:
        if layer.op == GROUPED_GEMM:
            yield from _GROUPED.all_kernels(arch, layer)
        elif arch == "sm_90a":
            for build in every_build(layer.output_dtype, layer.dtype):
                for name, (tactic, _) in _every_tactic(layer.dtype).items():
                    yield name, tactic.spec(arch, build)

    def version(self, device: Device) -> str:
        return f"{VERSION}.{hopper.VERSION}"


def _require_support(problem: Problem, device: Device) -> None:
    require_dense(problem, _DTYPES)
    if device.sm_version != 90:
        raise UnsupportedError(f"its kernels are for SM90, not SM{device.sm_version}")


def _tactic(sub_tactic: SubTactic, dtype: str) -> _Tactic:
    if sub_tactic not in _every_tactic(dtype):
        raise UnsupportedError(f"cutedsl has no tactic {sub_tactic!r} for {dtype}")
    return _every_tactic(dtype)[sub_tactic][0]


@lru_cache(maxsize=4096)
def _spec(sub_tactic: SubTactic, dtype: str, arch: str, build: Build) -> KernelSpec:
    return _tactic(sub_tactic, dtype).spec(arch, build)


@cache
def _by_kernel(dtype: str) -> list[list[tuple[_Tactic, Candidate]]]:
    """A fused kernel's tactics come in order of their split."""
    tactics = _every_tactic(dtype).values()
    return [list(same) for _, same in groupby(tactics, key=lambda each: each[1].compile_key)]


@lru_cache(maxsize=1024)
def _candidates(problem: Problem, sm_count: int) -> tuple[Candidate, ...]:
    # The tile that would take all the tokens at once.
    covering = max(8, 1 << max(problem.m - 1, 0).bit_length())
    costs, fused, direct = [], [], []
    for same_kernel in _by_kernel(problem.dtype):
        tactic = same_kernel[0][0]
        if isinstance(tactic, DirectTactic):
            if covering <= 4 * tactic.tokens and tactic.tokens <= covering:
                direct += [candidate for _, candidate in same_kernel]
        elif _suits_tokens(tactic, covering) and tactic.why_invalid(problem) is None:
            tiles, layout = max(tactic.tiles(problem), 1), tactic.layout
            most_ctas = _MAX_SPLIT_WAVES * sm_count * layout.ctas_per_sm
            splits = same_kernel[: max(1, min(most_ctas // tiles, tactic.k_tiles(problem)))]
            fused += [candidate for _, candidate in splits]
            costs += _rough_costs(tactic, len(splits), tiles, problem.k, sm_count)
    default = fused.pop(costs.index(min(costs)))
    return (default, *fused, *direct)


def _suits_tokens(tactic: FusedTactic, covering: int) -> bool:
    if not tactic.swap_ab:
        return covering > 128
    return min(covering // 4, 64) <= tactic.layout.tile_columns <= max(covering, 16)


def _rough_costs(
    tactic: FusedTactic, splits: int, tiles: int, k: int, sm_count: int
) -> list[float]:
    """Cycles at each split, just well enough to pick tactic -1, which has no predictor to ask."""
    layout = tactic.layout
    # Measured on an H100: a step is bound by the MMA, or else by decoding.
    cycles_per_step = max(0.55 * layout.tile_columns, 33 + 0.35 * layout.tile_columns)
    if layout.warpgroups == 1 or (not layout.copies_columns and layout.tile_columns > 16):
        cycles_per_step *= 1.3
    fixed = 1000 * layout.predecode + 20_000 * (not tactic.swap_ab)
    costs = []
    for split_k in range(1, splits + 1):
        # Clusters cannot use every SM, as each must fit within one GPC.
        waves = -(-tiles * split_k // (sm_count if split_k <= 2 else sm_count * 0.85))
        steps = layout.warpgroups * k / 16 / split_k
        costs.append(waves * steps * cycles_per_step + fixed + 2000 * (split_k > 1))
    return costs
