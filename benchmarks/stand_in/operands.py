"""Operands for a simulated GPU."""

import torch

from autotune_model.runners.nvfp4 import scale_bytes


def operands(m, n, k):
    """Only their shapes matter to a simulated GPU."""
    shapes = [(m, k // 2), (n, k // 2), (scale_bytes(m, k),), (scale_bytes(n, k),)]
    return [*(torch.empty(shape, dtype=torch.uint8) for shape in shapes), torch.ones(1)]
