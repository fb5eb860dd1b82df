"""LEARNED: a fitted sum of physical costs, corrected by a Gaussian process over sites.

It is fitted to whatever table is read, in tens of milliseconds: every token count shares one
kernel matrix, so there is one inversion. The process's settings were chosen on the GB300, GB200,
RTX PRO 6000 and H200 tables, which leaves the B200's as a test.
"""

import math
from collections.abc import Sequence
from operator import mul
from typing import Any

import numpy as np

from autotune_model.cost_models.arrays import Floats, Ints
from autotune_model.cost_models.database.grid import Grid
from autotune_model.cost_models.database.operators import Rates, Sizes, larger

SMOOTH_OCTAVES = 2.0
# Kernels are chosen by one size at a time, so sites that share it err alike along the others.
SHARED_SIZE_VARIANCES = (0.3, 0.1)  # For the first two sizes of a site: N and K.
SHARED_OCTAVES, OTHER_OCTAVES = 0.3, 6.0
NOISE_VARIANCE = 0.03
OUTLIER_ERROR = 0.03  # Past this, a row's pull on the costs stops growing.
STRAY_ERROR = 0.05  # A row further than this from what its neighbours say is pulled in to there.
TRANSFER_EFFICIENCY = 0.8  # Of the speed of light, for the work that a donor does at other rates.
_PRIOR_ROWS = 0.01  # How firmly a tiny table is held to launch + arithmetic + weights.


class LearnedFit:
    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        usable_ms = np.where(grid.latency_ms > 0, grid.latency_ms, np.nan)
        costs_ms = np.stack(
            np.broadcast_arrays(*grid.operator.costs_ms(grid.sizes, grid.rates)), -1
        )
        self.factors = _fit_factors((costs_ms / usable_ms[..., None])[usable_ms > 0])
        # [site, token count]
        self.residuals = np.nan_to_num(grid.filled(np.log(usable_ms / (costs_ms @ self.factors))))
        self._log_sites = np.log2(grid.sites).astype(np.float32, order="C")
        covariance = self.covariance(self._log_sites[:, :, None]).astype(float)
        covariance += NOISE_VARIANCE * np.eye(len(covariance))
        # [token count, site]
        self.weights = _fit_weights(covariance, self.residuals).T.astype(np.float32, order="C")

    def covariance(self, log_sizes: Any) -> Any:
        """With every site. Single precision is ample, and takes a third of the time."""
        sites = self._log_sites if log_sizes.ndim == 2 else self._log_sites[:, None]
        octaves = np.abs(sites - log_sizes)
        radius = np.sqrt(np.square(octaves).sum(axis=0)) / SMOOTH_OCTAVES
        total = (1 + radius) * np.exp(-radius)  # Matern 3/2.
        along_all = octaves.sum(axis=0) / -OTHER_OCTAVES
        for along_one, variance in zip(octaves, SHARED_SIZE_VARIANCES, strict=False):
            steeper = 1 / SHARED_OCTAVES - 1 / OTHER_OCTAVES
            total += variance * np.exp(along_all - steeper * along_one)
        return total


class Learned:
    """A fit, for a card and dtype that may not be those of its rows."""

    def __init__(self, fit: LearnedFit, rates: Rates) -> None:
        self._fit, self._rates = fit, rates
        self._factors: list[float] = fit.factors.tolist()

    def many(self, sizes: Floats, site: Ints) -> Floats:
        fit = self._fit
        below, above, share = fit.grid.between(sizes[0])
        low, high = fit.residuals[site, below], fit.residuals[site, above]
        new = np.flatnonzero(site < 0)
        for chunk in fit.grid.chunks(len(new)):
            at = new[chunk]
            covariance = fit.covariance(np.log2(sizes[1:, at, None]).astype(np.float32, order="C"))
            low[at] = np.einsum("qs,qs->q", covariance, fit.weights[below[at]])
            high[at] = np.einsum("qs,qs->q", covariance, fit.weights[above[at]])
        return np.asarray(self._corrected_ms(list(sizes), np.exp(low + (high - low) * share)))

    def one(self, sizes: Sizes, site: int) -> float:
        fit = self._fit
        below, above, share = fit.grid.between_one(sizes[0])
        if site >= 0:
            low, high = fit.residuals.item(site, below), fit.residuals.item(site, above)
        else:
            covariance = fit.covariance(np.array([[math.log2(x)] for x in sizes[1:]], np.float32))
            low, high = (
                float(covariance @ fit.weights[below]),
                float(covariance @ fit.weights[above]),
            )
        return float(self._corrected_ms(sizes, math.exp(low + (high - low) * share)))

    def _corrected_ms(self, sizes: Sequence[Any], correction: Any) -> Any:
        grid = self._fit.grid
        costs_ms = grid.operator.costs_ms(sizes, grid.rates)
        latency_ms = correction * sum(map(mul, self._factors, costs_ms))
        light_ms = grid.operator.speed_of_light_ms(sizes, self._rates)
        if self._rates == grid.rates:
            return larger(latency_ms, light_ms)
        # Launches and stalls do not follow the peak rates, so only the rest is exchanged.
        donor_work_ms = grid.operator.speed_of_light_ms(sizes, grid.rates) / TRANSFER_EFFICIENCY
        return larger(latency_ms - donor_work_ms, 0.0) + light_ms / TRANSFER_EFFICIENCY


def _fit_weights(covariance: Floats, residuals: Floats) -> Floats:
    """The posterior mean's weights, with stray timings kept from dragging their neighbours."""
    precision, tamed = np.linalg.inv(covariance), residuals
    for _ in range(8):
        left_out = tamed - precision @ tamed / precision.diagonal()[:, None]
        # Half steps, since neighbours move at once and would overshoot each other.
        tamed = (tamed + np.clip(residuals, left_out - STRAY_ERROR, left_out + STRAY_ERROR)) / 2
    return np.asarray(precision @ tamed)


def _fit_factors(shares: Floats) -> Floats:
    """Non-negative factors that make each row's shares of its latency sum to 1, robustly."""
    prior = (np.arange(shares.shape[1]) < 3).astype(float)
    factors, weights = prior, np.ones(len(shares))
    for _ in range(3):
        weighted = shares * weights[:, None]
        gram = weighted.T @ shares + _PRIOR_ROWS * np.eye(len(prior))
        factors = _solve_non_negative(gram, weighted.sum(axis=0) + _PRIOR_ROWS * prior)
        weights = OUTLIER_ERROR / np.maximum(np.abs(shares @ factors - 1), OUTLIER_ERROR)
    return factors


def _solve_non_negative(gram: Floats, target: Floats) -> Floats:
    """Least squares by Murty's pivoting: flip the last term that is wrongly free or zero."""
    is_free = np.ones(len(target), bool)
    for _ in range(1000):
        factors = np.zeros(len(target))
        factors[is_free] = np.linalg.solve(gram[np.ix_(is_free, is_free)], target[is_free])
        is_wrong = np.where(is_free, factors, gram @ factors - target) < -1e-9
        if not is_wrong.any():
            break
        is_free[np.flatnonzero(is_wrong)[-1]] ^= True
    return np.maximum(factors, 0)
