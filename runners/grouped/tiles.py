"""Cutting groups of any length into whole tiles of rows, with no wait for their offsets."""

from typing import NamedTuple

import torch
from torch import Tensor

from autotune_model.runners.grouped.operands import GroupedOperands
from autotune_model.runners.grouped.reference import group_ends


class Tiles(NamedTuple):
    experts: Tensor  # Of each tile.
    rows: Tensor  # [tiles, tile_rows], with M in place of those past their group's end.
    ends: Tensor  # Of each group, in tiles.


def most_tiles(m: int, experts: int, tile_rows: int) -> int:
    """Under any routing."""
    groups = min(experts, m)
    return groups + (m - groups) // tile_rows


def cut_into_tiles(operands: GroupedOperands, tile_rows: int) -> Tiles:
    m, offsets, device = operands.rows, operands.offsets, operands.weight.device
    ends = torch.full((1,), m, device=device) if offsets is None else group_ends(offsets, m)
    lengths = ends.diff(prepend=ends.new_zeros(1))
    counts = (lengths + (tile_rows - 1)) // tile_rows
    tile_ends = counts.cumsum(0)
    tile = torch.arange(most_tiles(m, len(ends), tile_rows), device=device)
    experts = torch.searchsorted(tile_ends, tile, right=True).clamp(max=len(ends) - 1)
    first = (ends - lengths - (tile_ends - counts) * tile_rows)[experts] + tile * tile_rows
    rows = first[:, None] + torch.arange(tile_rows, device=device)
    return Tiles(experts, rows.masked_fill(rows >= ends[experts, None], m), tile_ends)
