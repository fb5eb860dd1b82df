"""How wrong the predictor has lately been, and how noisy the timer is."""

import statistics
from collections import deque
from collections.abc import Sequence

INITIAL_WEIGHT = 6.0  # The covariance as written counts for this many timings.
FORGETTING = 0.03  # For each timing.
LEAST_NOISE_SD = 0.004
# The median absolute difference between two draws of a standard normal.
_MEDIAN_DIFFERENCE = 0.954


class Calibration:
    def __init__(self) -> None:
        self.repeats = 0
        self._surprise = self._weight = INITIAL_WEIGHT
        self._differences: deque[float] = deque(maxlen=25)

    @property
    def scale(self) -> float:
        """The factor on the covariance that would have made recent errors typical."""
        return self._surprise / self._weight

    @property
    def noise_sd(self) -> float:
        """Of a timing's logarithm, as repeats have shown it. Zero until one differs."""
        return statistics.median(self._differences) / _MEDIAN_DIFFERENCE if self.repeats else 0.0

    @property
    def noise_variance(self) -> float:
        """In the units of the unscaled covariance."""
        return max(self.noise_sd**2 / self.scale, LEAST_NOISE_SD**2)

    def add_surprises(self, surprises: Sequence[float]) -> None:
        """Each is a squared error over its unscaled variance."""
        for surprise in surprises:
            self._surprise = self._surprise * (1 - FORGETTING) + surprise
            self._weight = self._weight * (1 - FORGETTING) + 1

    def add_repeat(self, log_difference: float) -> None:
        self.repeats += 1
        self._differences.append(abs(log_difference))
