"""A Gaussian process that is cheap to fit and to ask, however many rows it learns from."""

from typing import NamedTuple

import numpy as np

from autotune_model.cost_models.arrays import Floats
from autotune_model.cost_models.features import similarity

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
        self._anchors = inputs.place[:anchors]
        self._variance = sd**2
        self._least_noise = float(noise_variance.min())
        count = len(self._anchors)
        basis = self._basis(inputs)
        among_anchors = basis[:count, :count] + _JITTER * np.eye(count)
        precision = np.eye(basis.shape[1])
        precision[:count, :count] = among_anchors / self._variance
        whitened = basis / np.sqrt(noise_variance)[:, None]
        self._variance_form = np.linalg.inv(precision + whitened.T @ whitened)
        self._coefficients = self._variance_form @ ((target / noise_variance) @ basis)
        self._variance_form[:count, :count] -= self._variance * np.linalg.inv(among_anchors)

        weight = self._least_noise / noise_variance
        squared_error = (target - basis @ self._coefficients) ** 2
        self._errors = self._closeness(basis).T @ np.column_stack([squared_error * weight, weight])

    def mean(self, inputs: Inputs) -> Floats:
        return self._basis(inputs) @ self._coefficients

    def mean_and_variance(self, inputs: Inputs) -> tuple[Floats, Floats]:
        """Some kernels are erratic, so the variance also counts how badly nearby rows fit."""
        basis = self._basis(inputs)
        unknown = self._variance + np.einsum("ij,ij->i", basis @ self._variance_form, basis)
        squared_error, weight = (self._closeness(basis) @ self._errors).T
        misfit = (squared_error + _FALLBACK_WEIGHT * self._least_noise) / (
            weight + _FALLBACK_WEIGHT
        )
        # A fit's own rows understate its error, and a prior set for any family overstates it.
        return basis @ self._coefficients, unknown / 2 + 2 * misfit

    def _basis(self, inputs: Inputs) -> Floats:
        return np.concatenate([similarity(inputs.place, self._anchors), inputs.linear], axis=1)

    def _closeness(self, basis: Floats) -> Floats:
        """The eighth power of similarity, which only the nearest anchors survive."""
        closeness = np.square(basis[:, : len(self._anchors)])
        closeness *= closeness
        closeness *= closeness
        return closeness
