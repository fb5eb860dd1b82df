"""A Gaussian process that is cheap to fit and to ask, however many rows it learns from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autotune_model.cost_models.arrays import Floats
from autotune_model.cost_models.gemm.features import Space

_JITTER = 1e-4
# With no rows near a point, the local error falls back on the noise, which has this weight.
_FALLBACK_WEIGHT = 0.01


class Inputs(NamedTuple):
    place: Floats
    linear: Floats  # Each column's coefficient has a standard normal prior.


class Regression:
    """Its first ``anchors`` rows are the inducing points."""

    def __init__(
        self, inputs: Inputs, target: Floats, noise_variance: Floats, sd: float, anchors: int
    ) -> None:
        self._anchors = Space(inputs.place[:anchors]).right.T.copy()
        self._variance = sd**2
        self._least_noise = float(noise_variance.min())
        linear = inputs.linear.shape[1]
        basis = _basis([(self, slice(None))], inputs)
        among_anchors = basis[:anchors, linear:] + _JITTER * np.eye(self._anchors.shape[1])
        whitened = basis / np.sqrt(noise_variance)[:, None]
        precision = whitened.T @ whitened
        precision[:linear, :linear] += np.eye(linear)
        precision[linear:, linear:] += among_anchors / self._variance
        self._variance_form = np.linalg.inv(precision)
        self._coefficients = self._variance_form @ ((target / noise_variance) @ basis)
        self._variance_form[linear:, linear:] -= self._variance * np.linalg.inv(among_anchors)

        weight = self._least_noise / noise_variance
        squared_error = (target - basis @ self._coefficients) ** 2
        weighted = np.column_stack([squared_error * weight, weight])
        self._errors = _closeness(basis[:, linear:]).T @ weighted
        self.typical_variance = float(2 * squared_error.mean())

    def mean(self, inputs: Inputs) -> Floats:
        return _basis([(self, slice(None))], inputs) @ self._coefficients


# Regressions, each with its own run of rows. Most of the work is then done once for all of them.
Runs = Sequence[tuple[Regression, slice]]


def mean_and_variance(runs: Runs, inputs: Inputs) -> tuple[Floats, Floats]:
    """Some kernels are erratic, so the variance also counts how badly nearby rows fit."""
    basis = _basis(runs, inputs)
    closeness = _closeness(basis[:, inputs.linear.shape[1] :])
    formed, errors = np.zeros(basis.shape), np.empty((len(basis), 2))
    mean, variance, least_noise = np.empty((3, len(basis)))
    for fit, rows in runs:
        width = len(fit._coefficients)
        own = basis[rows, :width]
        np.matmul(own, fit._variance_form, out=formed[rows, :width])
        np.matmul(own, fit._coefficients, out=mean[rows])
        np.matmul(closeness[rows, : len(fit._errors)], fit._errors, out=errors[rows])
        variance[rows], least_noise[rows] = fit._variance, fit._least_noise
    unknown = variance + np.einsum("ij,ij->i", formed, basis)
    misfit = (errors[:, 0] + _FALLBACK_WEIGHT * least_noise) / (errors[:, 1] + _FALLBACK_WEIGHT)
    return mean, unknown + misfit


def _basis(runs: Runs, inputs: Inputs) -> Floats:
    """The linear inputs, then the similarity to each anchor of the row's regression, then 0."""
    left = Space(inputs.place).left
    linear = inputs.linear.shape[1]
    counts = [fit._anchors.shape[1] for fit, _ in runs]
    basis = np.empty((len(left), linear + max(counts)))
    basis[:, :linear] = 1
    for (fit, rows), count in zip(runs, counts, strict=True):
        np.matmul(left[rows], fit._anchors, out=basis[rows, linear : linear + count])
        basis[rows, linear + count :] = np.inf
    np.reciprocal(basis, out=basis)
    basis[:, :linear] = inputs.linear
    return basis


def _closeness(similarity: Floats) -> Floats:
    """Its eighth power, which only the nearest anchors survive."""
    closeness = np.square(similarity)
    closeness *= closeness
    closeness *= closeness
    return closeness
