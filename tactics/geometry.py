"""How a kernel divides its work: all that the predictor knows about a tactic."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Geometry:
    """None means unknown. Tiles are per CTA, and "m" runs along tokens even when swapped."""

    tile_m: int | None = None
    tile_n: int | None = None
    tile_k: int | None = None
    cluster_m: int | None = None
    cluster_n: int | None = None
    cluster_k: int | None = None  # Split-K parts that share a cluster, and sum in shared memory.
    split_k: int | None = None
    stages: int | None = None
    warps: int | None = None
    swizzle: int | None = None  # Tiles come in groups this wide, and the last group is padded.
    raster_m: bool | None = None
    swap_ab: bool | None = None  # The weights are the MMA's first operand.
    two_cta: bool | None = None  # Two SMs share each MMA.
    prefetch: bool | None = None
    persistent: bool | None = None
    tensor_cores: bool | None = None  # False for a kernel on the CUDA cores.
    # An earlier kernel writes this operand out in 16 bits, and the GEMM reads that copy.
    predecode_act: bool | None = None
    predecode_weight: bool | None = None
    list_position: int | None = None  # Rank in the library's own heuristic order.
    resident_ctas: int | None = None  # How many fit on an SM at once.
    stream_k: bool | None = None  # A last wave that would leave most SMs idle is split along K.


def swapped(geometry: Geometry, swap_ab: bool) -> Geometry:
    """A swapped kernel's M is the problem's N, and ``Geometry`` speaks of the problem."""
    if not swap_ab:
        return geometry
    return replace(
        geometry,
        tile_m=geometry.tile_n,
        tile_n=geometry.tile_m,
        cluster_m=geometry.cluster_n,
        cluster_n=geometry.cluster_m,
        raster_m=None if geometry.raster_m is None else not geometry.raster_m,
        swap_ab=True,
    )
