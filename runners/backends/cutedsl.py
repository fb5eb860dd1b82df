"""The ``cutedsl`` backend: our kernels that decode NVFP4 on its way into Hopper's tensor cores.

A sub-tactic is ``("wgmma", (tile_m, tile_n, tile_k), swap_ab, predecode, split_k)`` for the fused
kernel, or ``("mma", (tile_m, tile_n), warps)`` for the small-M one.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product

from autotune_model.runners.backends import grouped_launch as hopper
from autotune_model.runners.backends.direct_launch import (
    DirectTactic,
    is_ragged,
    require_dense_nvfp4,
)
from autotune_model.runners.backends.fused_launch import FusedTactic
from autotune_model.runners.base import Launch, Runner, UnsupportedError
from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.runners.kernels.fused_layout import CHUNK_K, MAX_SPLIT_K, FusedLayout
from autotune_model.tactics.candidate import Candidate, SubTactic
from autotune_model.tactics.device import Device
from autotune_model.tactics.grouped_form import GROUPED_GEMM, GroupedForm
from autotune_model.tactics.problem import Problem

# Raise it with any change to the kernels' speed: stored timings and winners then lose their say.
VERSION = "1"
_FAMILY = "autotune_model.cutedsl"

# (warpgroups, columns, K, CTAs an SM, predecode). Widths between the powers of two save padding,
# and can make the last wave of tiles a full one.
_LAYOUTS = [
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
_WARP_MMA_REGISTERS = {(8, 16): 64, (8, 32): 88, (8, 64): 128, (16, 32): 120, (32, 32): 128}
# Beyond this many waves of CTAs the GPU is evenly loaded, and splitting K only costs.
_MAX_SPLIT_WAVES = 3

_Tactic = FusedTactic | DirectTactic


def _fused_tactics() -> Iterator[tuple[FusedTactic, Candidate]]:
    for layout, swap_ab in product(_LAYOUTS, (True, False)):
        # Unswapped, it is the weights that are predecoded, which only large tiles can repay.
        if not swap_ab and min(layout.tile_rows, layout.tile_columns) < 128:
            continue
        for split_k in range(1, 1 + (MAX_SPLIT_K if layout.can_split_k else 1)):
            tactic = FusedTactic(layout, swap_ab, split_k)
            geometry = tactic.geometry()
            tile = (geometry.tile_m, geometry.tile_n, geometry.tile_k)
            name = ("wgmma", tile, swap_ab, layout.predecode)
            candidate = Candidate(
                "cutedsl", (*name, split_k), geometry, _FAMILY, VERSION, str(name)
            )
            yield tactic, candidate


def _warp_mma_tactics() -> Iterator[tuple[DirectTactic, Candidate]]:
    for (tile, registers), warps in product(_WARP_MMA_REGISTERS.items(), (4, 8, 16)):
        name = ("mma", tile)
        tactic = DirectTactic("autotune_model.runners.kernels.warp_mma", *tile, registers, warps)
        geometry = tactic.geometry(CHUNK_K, tensor_cores=True)
        candidate = Candidate(
            "cutedsl", (*name, warps), geometry, f"{_FAMILY}.mma", VERSION, str(name)
        )
        yield tactic, candidate


_CANDIDATES: dict[_Tactic, Candidate] = dict([*_fused_tactics(), *_warp_mma_tactics()])
_TACTICS = {candidate.sub_tactic: tactic for tactic, candidate in _CANDIDATES.items()}
_GROUPED = hopper.HopperGroupedRunner()


class CuteDslRunner(Runner):
    backend = "cutedsl"

    def candidates(self, problem: Problem, device: Device) -> tuple[Candidate, ...]:
        if problem.op == GROUPED_GEMM:
            return _GROUPED.candidates(problem, device)
        _require_support(problem, device)
        return _candidates(problem, device.sm_count)

    def bind(self, problem: Problem, device: Device, sub_tactic: SubTactic) -> Launch:
        if problem.op == GROUPED_GEMM:
            return _GROUPED.bind(problem, device, sub_tactic)
        _require_support(problem, device)
        tactic = _tactic(sub_tactic)
        if isinstance(tactic, FusedTactic):
            return tactic.bind(problem, device)
        return tactic.bind(problem, device.arch)

    def kernels(self, problem: Problem, device: Device, sub_tactic: SubTactic) -> list[KernelSpec]:
        if problem.op == GROUPED_GEMM:
            return _GROUPED.kernels(problem, device, sub_tactic)
        form = (is_ragged(problem.k), problem.output_dtype, "column_major" in problem.form)
        return [_spec(sub_tactic, device.arch, *form)]

    def all_kernels(self, arch: str, output_dtype: str) -> Iterator[tuple[SubTactic, KernelSpec]]:
        if arch == "sm_90a":
            users: dict[KernelSpec, SubTactic] = {}
            for column_major, ragged, sub_tactic in product((False, True), (False, True), _TACTICS):
                spec = _spec(sub_tactic, arch, ragged, output_dtype, column_major)
                users.setdefault(spec, sub_tactic)
            yield from ((sub_tactic, spec) for spec, sub_tactic in users.items())

    def all_grouped_kernels(
        self, arch: str, output_dtype: str, form: GroupedForm
    ) -> Iterator[tuple[SubTactic, KernelSpec]]:
        return _GROUPED.all_grouped_kernels(arch, output_dtype, form)

    def version(self, device: Device) -> str:
        return f"{VERSION}.{hopper.VERSION}"


def _require_support(problem: Problem, device: Device) -> None:
    require_dense_nvfp4(problem)
    if device.sm_version != 90:
        raise UnsupportedError(f"its kernels are for SM90, not SM{device.sm_version}")


def _tactic(sub_tactic: SubTactic) -> _Tactic:
    if sub_tactic not in _TACTICS:
        raise UnsupportedError(f"cutedsl has no tactic {sub_tactic!r}")
    return _TACTICS[sub_tactic]


@lru_cache(maxsize=4096)
def _spec(
    sub_tactic: SubTactic, arch: str, ragged: bool, output_dtype: str, column_major: bool
) -> KernelSpec:
    tactic = _tactic(sub_tactic)
    if isinstance(tactic, FusedTactic):
        return tactic.spec(arch, ragged, output_dtype, column_major)
    return tactic.spec(arch, ragged, output_dtype)


@lru_cache(maxsize=1024)
def _candidates(problem: Problem, sm_count: int) -> tuple[Candidate, ...]:
    # The tile that would take all the tokens at once.
    covering = max(8, 1 << max(problem.m - 1, 0).bit_length())
    fused, direct = [], []
    for tactic in _CANDIDATES:
        if isinstance(tactic, FusedTactic):
            if _is_worth_trying(tactic, problem, covering, sm_count):
                fused.append(tactic)
        elif covering <= 4 * tactic.tokens and tactic.tokens <= covering:
            direct.append(tactic)
    default = min(fused, key=lambda tactic: _rough_cost(tactic, problem, sm_count))
    fused.remove(default)
    ordered: list[_Tactic] = [default, *fused, *direct]
    return tuple(_CANDIDATES[tactic] for tactic in ordered)


def _is_worth_trying(tactic: FusedTactic, problem: Problem, covering: int, sm_count: int) -> bool:
    layout = tactic.layout
    if not tactic.swap_ab:
        suits_tokens = covering > 128
    else:
        suits_tokens = min(covering // 4, 64) <= layout.tile_columns <= max(covering, 16)
    if not suits_tokens:
        return False
    ctas = tactic.tiles(problem) * tactic.split_k
    if tactic.split_k > 1 and ctas > _MAX_SPLIT_WAVES * sm_count * layout.ctas_per_sm:
        return False
    return tactic.why_invalid(problem) is None


def _rough_cost(tactic: FusedTactic, problem: Problem, sm_count: int) -> float:
    """Cycles, just well enough to pick tactic -1, for which there is no predictor to ask."""
    layout, split_k = tactic.layout, tactic.split_k
    # Clusters cannot use every SM, as each must fit within one GPC.
    waves = -(-tactic.tiles(problem) * split_k // (sm_count if split_k <= 2 else sm_count * 0.85))
    steps = layout.warpgroups * problem.k / 16 / split_k
    # Measured on an H100: a step is bound by the MMA, or else by decoding.
    cycles_per_step = max(0.55 * layout.tile_columns, 33 + 0.35 * layout.tile_columns)
    if layout.warpgroups == 1 or (not layout.predecode and layout.tile_columns > 16):
        cycles_per_step *= 1.3
    fixed = 2000 * (split_k > 1) + 1000 * layout.predecode + 20_000 * (not tactic.swap_ab)
    return waves * steps * cycles_per_step + fixed
