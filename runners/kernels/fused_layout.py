"""The fused kernel's compile-time shape, and the resources that follow from it.

Its "row" operand is NVFP4, and is decoded in registers, as WGMMA's A. Its "column" operand is NVFP4
or 16-bit, and is read from shared memory, as B. Where both are NVFP4, either may be the weight.
"""

from typing import NamedTuple

WARPGROUP_THREADS = 128
MMA_ROWS = 64
# Elements along K that four threads take from a row with one 16-byte load each.
CHUNK_K = 128
# The largest portable cluster.
MAX_SPLIT_K = 8

_SHARED_BYTES_PER_SM = 228 << 10
_MAX_STAGES = 8
# The driver keeps 1 KiB of each CTA's share, and each stage has two barriers.
_RESERVED_BYTES_PER_CTA = 1024 + 16 * _MAX_STAGES


class FusedLayout(NamedTuple):
    warpgroups: int  # That multiply. One more loads.
    tile_columns: int
    tile_k: int
    ctas_per_sm: int
    # An earlier kernel decodes or permutes the column operand once, not each CTA its own tile.
    predecode: bool
    extra_bytes: int = 0  # Of shared memory after the stages, for a subclass of the kernel.
    # TMA reads a 16-bit column operand where it lies, and the row operand is regrouped to match.
    # That makes decoding half as dear again, which wide tiles hide. It needs a tile_k of one chunk.
    in_order: bool = False

    @property
    def copies_columns(self) -> bool:
        """Whether TMA loads them, and not the loading warps' own threads."""
        return self.predecode or self.in_order

    @property
    def tile_rows(self) -> int:
        return self.warpgroups * MMA_ROWS

    @property
    def consumer_threads(self) -> int:
        return self.warpgroups * WARPGROUP_THREADS

    @property
    def threads(self) -> int:
        return self.consumer_threads + WARPGROUP_THREADS

    @property
    def scale_bands(self) -> int:
        """Runs of 128 rows, whose scales lie together."""
        return -(-self.tile_rows // 128)

    @property
    def column_stage_bytes(self) -> int:
        return self.tile_columns * self.tile_k * 2

    @property
    def row_stage_bytes(self) -> int:
        return self.tile_rows * self.tile_k // 2

    @property
    def scale_band_bytes(self) -> int:
        return 128 * self.tile_k // 16

    @property
    def stage_bytes(self) -> int:
        scale_bytes = self.scale_bands * self.scale_band_bytes
        return self.column_stage_bytes + self.row_stage_bytes + scale_bytes

    @property
    def stages(self) -> int:
        share_bytes = _SHARED_BYTES_PER_SM // self.ctas_per_sm - _RESERVED_BYTES_PER_CTA
        return min((share_bytes - self.extra_bytes) // self.stage_bytes, _MAX_STAGES)

    @property
    def can_split_k(self) -> bool:
        """The partial sums are exchanged through the pipeline's memory."""
        return self.tile_rows * self.tile_columns * 4 <= self.stages * self.stage_bytes
