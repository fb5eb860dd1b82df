"""How wrong the predictor has lately been, and how noisy the timer is."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

# A new family's errors are taken to have this many times the fitted variance, with the weight of
# this many timings. Its first problems are where a search that is sure of itself loses most.
INITIAL_SCALE, INITIAL_WEIGHT = 2.0, 6.0
FORGETTING = 0.03  # For each timing.
RECENT_TIMINGS = 64
LEAST_NOISE_SD = 0.004
# The median absolute difference between two draws of a standard normal.
_MEDIAN_DIFFERENCE = 0.954
_INITIAL_MISSES = [step / 10 for step in range(1, 16)]


class Error(NamedTuple):
    """Of one timing. Variances and standard deviations here are unscaled."""

    size: float
    surprise: float  # Its square, over its variance.
    miss: float  # In standard deviations, of the prediction before any timing of the problem.
    was_contender: bool


class Calibration:
    def __init__(self) -> None:
        self.repeats = 0
        self.noise_sd = 0.0  # Of a timing's logarithm, as repeats have shown it.
        self.stored_timings = 0  # Of earlier warm-ups.
        self._surprise, self._weight = INITIAL_SCALE * INITIAL_WEIGHT, INITIAL_WEIGHT
        self._errors: deque[float] = deque(maxlen=RECENT_TIMINGS // 2)
        self._misses: deque[float] = deque(maxlen=RECENT_TIMINGS)
        self._differences: deque[float] = deque(maxlen=25)

    @property
    def scale(self) -> float:
        """The factor on the covariance that would have made recent errors typical."""
        return self._surprise / self._weight

    @property
    def typical_error(self) -> float:
        """The median of contenders' recent errors. Zero until there are enough to tell."""
        return statistics.median(self._errors) if len(self._errors) >= 2 * INITIAL_WEIGHT else 0.0

    @property
    def sds_to_hold_90_percent(self) -> float:
        """Unscaled standard deviations, of predictions made before any timing of their problem."""
        misses = sorted([*self._misses, *_INITIAL_MISSES])
        return misses[math.ceil(0.9 * len(misses))]

    @property
    def noise_variance(self) -> float:
        """In the units of the unscaled covariance."""
        return max(self.noise_sd**2 / self.scale, LEAST_NOISE_SD**2)

    def add_errors(self, errors: Sequence[Error]) -> None:
        for error in errors:
            if error.was_contender:
                self._errors.append(error.size)
            self._misses.append(error.miss)
            self._surprise = self._surprise * (1 - FORGETTING) + error.surprise
            self._weight = self._weight * (1 - FORGETTING) + 1

    def add_repeat(self, log_difference: float) -> None:
        self.repeats += 1
        self._differences.append(abs(log_difference))
        self.noise_sd = statistics.median(self._differences) / _MEDIAN_DIFFERENCE
