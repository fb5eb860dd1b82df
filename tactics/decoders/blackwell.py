"""The tile vocabulary that NVIDIA's Blackwell and Rubin kernels share."""

from dataclasses import replace
from typing import TypeGuard

from autotune_model.tactics.geometry import Geometry

UNKNOWN = Geometry()

# One SM's MMA instruction covers 128 rows, so an instruction of 256 rows spans two.
TWO_CTA_ROWS = 256

# Four FP4 instructions of K = 64.
CUTEDSL_TILE_K = 256

# Far above any tile, cluster or split, and far below an overflow in the cost model.
_MAX_SIZE = 4096


def is_size(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 < value <= _MAX_SIZE


def are_sizes(value: object, length: int) -> TypeGuard[tuple[int, ...]]:
    return isinstance(value, tuple) and len(value) == length and all(map(is_size, value))


def is_index(value: object, count: int) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < count


def cutlass_sm10x(tile: tuple[int, int, int], cluster: tuple[int, int]) -> Geometry:
    """CUTLASS names the tile of one CTA, and pairs SMs whenever the cluster allows it."""
    return Geometry(
        tile_m=tile[0],
        tile_n=tile[1],
        tile_k=tile[2],
        cluster_m=cluster[0],
        cluster_n=cluster[1],
        split_k=1,
        swap_ab=False,
        two_cta=cluster[0] % 2 == 0,
        persistent=True,
        tensor_cores=True,
    )


def cutlass_sm12x(tile: tuple[int, int, int]) -> Geometry:
    return cutlass_sm10x(tile, (1, 1))


def cutedsl(
    mma_tile: tuple[int, ...], cluster: tuple[int, ...], instruction_rows: int | None = None
) -> Geometry:
    """CuTe DSL names the tile of one MMA, which two CTAs may share. K may be left out."""
    two_cta = (instruction_rows or mma_tile[0]) == TWO_CTA_ROWS
    rows = -(-mma_tile[0] // 2) if two_cta else mma_tile[0]
    tile_k = mma_tile[2] if len(mma_tile) > 2 else CUTEDSL_TILE_K
    geometry = cutlass_sm10x((rows, mma_tile[1], tile_k), (cluster[0], cluster[1]))
    return replace(geometry, two_cta=two_cta)
