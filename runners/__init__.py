"""The NVFP4 format, and one runner for each backend."""
