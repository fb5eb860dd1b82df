"""How many of a kernel's CTAs fit on an SM, read off its timings where its runner does not say.

That depends on registers, which geometry does not show, and latency jumps where a wave overflows.
"""

import numpy as np

from autotune_model.cost_models.arrays import Floats, Ints
from autotune_model.cost_models.gemm import roofline
from autotune_model.tactics.device import Device

# The roofline's own guess comes first. It cannot see temporaries, so it is more often too high.
_SHARES_OF_GUESS = (1.0, 0.85, 0.75, 0.62, 0.5, 0.38, 1.25, 1.5)
_LEAST_ROWS = 40
_FACTOR_RIDGE = 0.03
_CONVINCING = 0.93  # Another count must leave at most this share of the guess's error.


def fit_resident_ctas(
    device: Device,
    size_rows: Floats,
    geometry_rows: Floats,
    kernels: Ints,
    log_latency: Floats,
    log_factors: Floats,
) -> dict[int, int]:
    """Of the kernels whose rows contradict the roofline's guess."""
    sizes = roofline.Sizes(*size_rows.T)
    g = roofline.Kernels(geometry_rows, sizes)
    guess = roofline.Schedule(device, sizes, g).resident
    in_doubt = np.bincount(kernels, (guess > 1) & (g.resident_ctas == 0)) >= _LEAST_ROWS
    if not in_doubt.any():
        return {}
    rows_of = {kernel: kernels == kernel for kernel in np.flatnonzero(in_doubt).tolist()}
    counts = np.maximum(np.round(np.outer(_SHARES_OF_GUESS, guess)), 1)
    errors = []
    for count in counts:
        g.resident_ctas = count
        costs_us = roofline.costs_us(device, sizes, g, roofline.Schedule(device, sizes, g))
        expected, shares = roofline.log_latency(costs_us, log_factors)
        error = log_latency - expected
        errors.append([_unexplained(error[rows], shares[rows]) for rows in rows_of.values()])
    weighted = np.array(errors)
    weighted[0] *= _CONVINCING
    return {
        kernel: int(counts[best, rows][0])
        for (kernel, rows), best in zip(rows_of.items(), weighted.argmin(axis=0), strict=True)
        if best
    }


def _unexplained(error: Floats, shares: Floats) -> float:
    """What is left once the kernel has factors of its own."""
    curvature = shares.T @ shares + _FACTOR_RIDGE * np.eye(shares.shape[1])
    return float(np.abs(error - shares @ np.linalg.solve(curvature, error @ shares)).sum())
