"""What is believed about the log latencies of one problem's tactics, timing by timing."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from autotune_model.cost_models.arrays import Floats
from autotune_model.cost_models.learning.calibration import Calibration, Error
from autotune_model.cost_models.learning.prior import CONTENDER_GAP, Expectations

EARLIER_WEIGHT = 4.0  # Against this problem's surprises, earlier ones count as this many.
# The smallest token counts all time alike, and that must not breed confidence about larger ones.
LEAST_SURPRISE = 0.1
MOST_SURPRISE = 9.0  # Relative: three standard deviations.
CAUTION = 0.15  # An untimed pick is charged this many standard deviations.
# Errors follow Student's t with 4 degrees of freedom, whose width is this share of its deviation.
T_WIDTH = math.sqrt(0.5)
T_90_PERCENT = 2.132 * T_WIDTH  # Standard deviations to each side that hold 90%.


class Belief:
    """A Student's t process: a surprise moves the means and widens every uncertainty."""

    def __init__(
        self,
        expectations: Expectations,
        mean: Floats,
        variance: Floats,
        covariance_with: Callable[[int], Floats],
        calibration: Calibration,
        log_factors: Floats,
    ) -> None:
        self.expectations = expectations
        self.mean = mean
        self.calibration = calibration
        self.log_factors = log_factors  # [family, cost], as the earlier timings suggest.
        self.timings: list[tuple[int, float]] = []
        self.errors: list[Error] = []
        self._initial_mean, self._initial_sd = mean, np.sqrt(np.maximum(variance, 1e-6))
        self._variance = variance
        self._initial_covariance_with = cache(covariance_with)
        self._explained = np.zeros((0, len(mean)))  # A row for each timing.

    @property
    def scale(self) -> float:
        earlier = EARLIER_WEIGHT * self.calibration.scale
        surprises = [error.surprise for error in self.errors]
        return (earlier + sum(surprises)) / (EARLIER_WEIGHT + len(surprises))

    @property
    def sd(self) -> Floats:
        return np.sqrt(np.maximum(self._variance, 0) * self.scale)

    @property
    def initial_uncertainty(self) -> Floats:
        """The standard deviation before any timing, scaled so that recent intervals held."""
        return self._initial_sd * self.calibration.sds_to_hold_90_percent / T_90_PERCENT

    @property
    def cautious_mean(self) -> Floats:
        return self.mean + CAUTION * self.sd

    def update(self, index: int, latency_us: float) -> None:
        measured = math.log(latency_us)
        earlier = [each for i, each in self.timings if i == index]
        if earlier:
            self.calibration.add_repeat(measured - earlier[-1])
        covariance = self._covariance_with(index)
        variance = max(covariance[index], 0) + self.calibration.noise_variance
        error = measured - self.mean[index]
        if not earlier:
            surprise = min(max(error**2 / variance, LEAST_SURPRISE), MOST_SURPRISE * self.scale)
            miss = abs(measured - self._initial_mean[index]) / self._initial_sd[index]
            was_contender = self.mean[index] < self.mean.min() + CONTENDER_GAP
            self.errors.append(Error(abs(error), surprise, miss, was_contender))
        explained = covariance / math.sqrt(variance)
        self.mean = self.mean + covariance * (error / variance)
        self._variance = self._variance - explained**2
        self._explained = np.vstack([self._explained, explained])
        self.timings.append((index, measured))

    def expected_gains(self, leader: int) -> Floats:
        """For each tactic, the mean amount by which it beats the leader."""
        covariance = self._covariance_with(leader)
        apart = np.maximum(self._variance + covariance[leader] - 2 * covariance, 1e-12)
        width = np.sqrt(apart * self.scale) * T_WIDTH
        ahead = self.mean[leader] - self.mean
        gains: Floats = ahead / 2 + (ahead**2 + 2 * width**2) / (2 * np.hypot(ahead, 2 * width))
        return gains

    def _covariance_with(self, index: int) -> Floats:
        explained = self._explained[:, index] @ self._explained
        return self._initial_covariance_with(index) - explained
