"""TensorRT-LLM's NVFP4 tactics."""

from dataclasses import replace

from autotune_model.tactics.decoders import blackwell
from autotune_model.tactics.decoders.blackwell import UNKNOWN, are_sizes, is_index, is_size
from autotune_model.tactics.geometry import Geometry, swapped

# Each block of 128 threads computes two columns for all rows, 32 elements a thread at each step.
_CUDA_CORE = Geometry(
    tile_m=16, tile_n=2, tile_k=128 * 32, split_k=1, warps=4, persistent=False, tensor_cores=False
)

_MAX_CUBLASLT_RESULTS = 200

# What follows the first six items of a Rubin tactic, when it is cut short.
_BASE_DEFAULTS = ("static", "m", 1, None)
_RASTERS = ("m", "n")
_SCHEDULERS = ("static", "clc_dynamic")


def decode(backend: str, sub_tactic: object) -> Geometry:
    """A CUTLASS index is unknown: its order has changed between versions, so we capture it."""
    if backend == "cublaslt" and is_index(sub_tactic, _MAX_CUBLASLT_RESULTS):
        return Geometry(list_position=sub_tactic)
    if backend == "cuda_core" and is_index(sub_tactic, 1):
        return _CUDA_CORE
    if backend == "cutedsl" and isinstance(sub_tactic, tuple):
        return _decode_cutedsl(sub_tactic)
    return UNKNOWN


def _decode_cutedsl(tactic: tuple[object, ...]) -> Geometry:
    match tactic:
        case ("base", *fields) if 5 <= len(fields) <= 9:
            # The last field, the epilogue's tile, does not change how the work is divided.
            return _rubin(*(*fields, *_BASE_DEFAULTS[len(fields) - 5 :])[:8])
        case ("mixed_clusters", tile, instruction, preferred, _, swap, prefetch, *rest):
            if len(rest) <= 2:
                scheduler, raster = [*_BASE_DEFAULTS[: 2 - len(rest)], *rest][:2]
                return _rubin(tile, instruction, preferred, swap, prefetch, scheduler, raster, 1)
        case (tile, instruction, cluster, swap, prefetch):
            return _rubin(tile, instruction, cluster, swap, prefetch, "static", "m", 1)
        case (tile, cluster, swap, prefetch):
            return _sm10x_cutedsl(tile, cluster, swap, prefetch, 1, True)
        case (tile, cluster, swap, prefetch, swizzle, raster_m):
            return _sm10x_cutedsl(tile, cluster, swap, prefetch, swizzle, raster_m)
    return UNKNOWN


def _sm10x_cutedsl(*fields: object) -> Geometry:
    match fields:
        case (tile, cluster, bool(swap_ab), bool(prefetch), swizzle, bool(raster_m)) if (
            are_sizes(tile, 2) and are_sizes(cluster, 2) and is_size(swizzle)
        ):
            geometry = blackwell.cutedsl(tile, cluster)
            geometry = replace(geometry, prefetch=prefetch, swizzle=swizzle, raster_m=raster_m)
            return swapped(geometry, swap_ab)
    return UNKNOWN


def _rubin(*fields: object) -> Geometry:
    match fields:
        case (tile, mma, cluster, bool(swap_ab), bool(prefetch), scheduler, raster, split_k) if (
            are_sizes(tile, 3)
            and are_sizes(mma, 3)
            and are_sizes(cluster, 2)
            and is_size(split_k)
            and scheduler in _SCHEDULERS
            and raster in _RASTERS
        ):
            geometry = replace(
                blackwell.cutedsl(tile, cluster, instruction_rows=mma[0]),
                prefetch=prefetch,
                split_k=split_k,
                raster_m=raster == "m",
                # Cluster launch control starts one cluster for each tile, and steals work.
                persistent=scheduler == "static",
            )
            return swapped(geometry, swap_ab)
    return UNKNOWN
