"""The tactics of FlashInfer's ``mm_fp4``."""

from dataclasses import replace

from autotune_model.tactics.decoders import blackwell
from autotune_model.tactics.decoders.blackwell import UNKNOWN, are_sizes, is_index, is_size
from autotune_model.tactics.geometry import Geometry, swapped

_SM120_TILES = (
    *((128, n, k) for n in (32, 64, 128) for k in (128, 256)),
    (256, 128, 128),
    (128, 256, 128),
)

_FP4_INSTRUCTION_K = 64
_SM103_TILE_K = 768
_SM120_TILE_K = 128


_SM120 = tuple(
    swapped(replace(blackwell.cutlass_sm12x(tile), stream_k=stream_k), swap_ab)
    for tile in _SM120_TILES
    for stream_k in (False, True)
    for swap_ab in (True, False)
)

# By (SM version, length of the list).
CUTLASS_LISTS = {
    (120, 32): _SM120,
    (121, 32): _SM120,
}


def decode(backend: str, tactic: object, sm_version: int, count: int, position: int) -> Geometry:
    """The tactic at ``position`` among the ``count`` that its backend listed."""
    if backend == "cutlass":
        listed = CUTLASS_LISTS.get((sm_version, count), ())
        return listed[tactic] if is_index(tactic, len(listed)) else UNKNOWN
    if backend == "cudnn":
        return Geometry(list_position=position)
    if backend in ("cute-dsl", "b12x"):
        match tactic:
            case (tile, cluster, bool(swap_ab), bool(prefetch), str(kernel), extra) if are_sizes(
                tile, 2
            ) and are_sizes(cluster, 2):
                geometry = _decode_kernel(tile, cluster, prefetch, kernel, extra)
                return UNKNOWN if geometry is None else swapped(geometry, swap_ab)
    return UNKNOWN


def l2_policy(tactic: object, m: int) -> str:
    """An "sm100" kernel is compiled anew, with other cache hints, past two tiles of tokens."""
    match tactic:
        case ((int(rows), int(columns)), _, swap_ab, _, "sm100", _):
            return "few tiles" if m <= 2 * (columns if swap_ab else rows) else "many tiles"
    return ""


def _decode_kernel(
    tile: tuple[int, ...], cluster: tuple[int, ...], prefetch: bool, kernel: str, extra: object
) -> Geometry | None:
    geometry = replace(blackwell.cutedsl(tile, cluster), prefetch=prefetch)
    match kernel, extra:
        case "sm100", None:
            return geometry
        case "sm100", instructions if is_size(instructions):
            return replace(geometry, tile_k=instructions * _FP4_INSTRUCTION_K)
        case "sm100sk", slices if is_size(slices):
            return replace(geometry, split_k=slices, persistent=False)
        case "sm103", bool():
            return replace(geometry, tile_k=_SM103_TILE_K)
        case "sm107", (rows, _, _, tile_k, distance) if is_size(rows) and is_size(tile_k):
            return replace(
                blackwell.cutedsl((*tile, tile_k), cluster, rows), prefetch=distance != 0
            )
        case "sm120", None:
            return replace(
                blackwell.cutlass_sm12x((tile[0], tile[1], _SM120_TILE_K)), prefetch=prefetch
            )
    return None
