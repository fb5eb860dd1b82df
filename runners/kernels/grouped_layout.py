"""What the grouped kernel and its host side must agree on."""

MAX_EXPERTS = 1024
MAX_WIDTHS = 8
# A tile's number shares a 32-bit word with its expert.
MAX_ROWS = 1 << 23

# Each pair of warps regroups this many fp32 results at a time, to quantise whole blocks.
STAGED_VALUES = 512
STAGING_BYTES_PER_WARPGROUP = 2 * 4 * STAGED_VALUES

# Gate and up features alternate in runs of this many.
GLU_RUN = 32
# Each warp writes one partial sum of a token's dprob, over this many features.
FEATURES_PER_WARP = 16


def table_bytes(widths: int) -> int:
    """Of ``group_table``."""
    return 4 * MAX_WIDTHS + 4 * MAX_EXPERTS * (2 if widths == 1 else 3)
