"""Compiles kernels in worker processes, and keeps them on disk."""
