"""One runner for each backend, and the host side of its kernels."""
