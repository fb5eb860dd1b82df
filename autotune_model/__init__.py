"""Picks the fastest kernel for each NVFP4 GEMM of a model without trying them all."""

__version__ = "0.1.0"
