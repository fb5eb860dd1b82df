"""Ordinary Triton kernels of different kinds, standing in for the kernels that users bring."""
