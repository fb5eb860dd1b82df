"""What is believed about the tactics of one problem, updated with each timing."""

import math
import statistics
import numpy as np

from autotune_model.cost_models.features import H

H.update(nu=4.0, noise=0.005, prior_n=6.0, risk=0.5)


def tail_gain(z):
    """E[max(z + t, 0)] for Student's t with 4 degrees of freedom."""
    root = np.sqrt(4 + z * z)
    return z / 2 + (z * z + 2) / (2 * root)


class Belief:
    def __init__(self, points, mean, column, variance, scale, is_blind):
        self.points, self.mean, self._column, self.variance = (
            points,
            mean.copy(),
            column,
            variance.copy(),
        )
        self.is_blind = is_blind
        self.scale = scale
        self._updates = []
        self._columns = {}
        self.timings = []
        self.surprises = []

    def column(self, i):
        if i not in self._columns:
            self._columns[i] = self._column(i)
        column = self._columns[i]
        for u in self._updates:
            column = column - u * u[i]
        return column

    def spread(self):
        return math.sqrt(
            (H["prior_n"] * self.scale + sum(self.surprises)) / (H["prior_n"] + len(self.surprises))
        )

    def expected(self):
        return self.mean + H["risk"] * np.sqrt(self.variance) * self.spread()

    def update(self, i, samples):
        y = math.log(statistics.median(samples))
        column = self.column(i)
        total = column[i] + H["noise"] ** 2
        z2 = (y - self.mean[i]) ** 2 / total
        self.surprises.append(min(z2, 9 * self.scale))
        self.mean += column * (y - self.mean[i]) / total
        u = column / math.sqrt(total)
        self.variance -= u * u
        self._updates.append(u)
        self.timings.append((i, y))

    def expected_gains(self, leader):
        column = self.column(leader)
        sd = (
            np.sqrt(np.maximum(self.variance + column[leader] - 2 * column, 1e-10))
            * self.spread()
            * 0.8
        )
        gains = sd * tail_gain((self.mean[leader] - self.mean) / sd)
        gains[[i for i, _ in self.timings]] = 0
        return gains
