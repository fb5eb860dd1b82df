"""Whole models with NVFP4 weights: converting, saving and loading them."""

import importlib
from typing import TYPE_CHECKING

from autotune_model.models.conversion import convert
from autotune_model.models.experts import NVFP4Experts
from autotune_model.models.report import Report

if TYPE_CHECKING:
    from autotune_model.models.pretrained import load_pretrained, save_pretrained

__all__ = ["NVFP4Experts", "Report", "convert", "load_pretrained", "save_pretrained"]


def __getattr__(name: str) -> object:
    """Only checkpoints need transformers."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.pretrained"), name)
