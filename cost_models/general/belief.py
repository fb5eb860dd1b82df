"""A layer's log latencies as a random walk over its buckets, in which alike tactics move alike."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from autotune_model.cost_models.arrays import Floats, Ints
from autotune_model.cost_models.general.constants import Constants
from autotune_model.cost_models.general.likeness import MAX_PRECOMPUTED, Likeness
from autotune_model.cost_models.learning.gaussian_process import expected_gain

LEAST_NOISE_SD = 0.003  # No number of launches removes it.
FIRST_NOISE_SD = 0.02
EARLIER_NOISE_WEIGHT = 2  # The last bucket's noise counts for this many repeats.
SLOW_OUTLIER = 0.1  # A repeat this much slower than another, beyond the noise, was disturbed.
LARGEST_GAP = 0.5
CAUTION = 0.3  # Standard deviations charged to a would-be winner.
MAX_TIMED = 192  # Of one problem's tactics, the fastest that the model learns from.
_LOG_SCALES = np.array([-1.8, -0.9, 0.0, 0.9, 1.8])


@dataclass(frozen=True)
class Walk:
    """After some buckets. The covariance is level + spread x likeness + the signed factors."""

    likeness: Likeness
    mean: Floats
    variance: Floats
    floor: Floats
    factors: Floats  # [row, tactic]
    signs: Floats
    folded: Floats | None  # For few tactics, the factors' products are summed as they come.
    tokens: int = 0  # Of the last bucket. Zero before the first.
    level: float = 0.0
    spread: float = 0.0
    launch_noise_sd: float = FIRST_NOISE_SD

    @classmethod
    def start(cls, likeness: Likeness, count: int) -> "Walk":
        zeros, no_rows = np.zeros(count), np.zeros((0, count))
        folded = np.zeros((count, count)) if count <= MAX_PRECOMPUTED else None
        return cls(likeness, zeros, zeros, zeros - math.inf, no_rows, np.zeros(0), folded)

    def rows(self, numbers: Ints, added_spread: float = 0.0) -> Floats:
        rows = (self.spread + added_spread) * self.likeness.rows(numbers) + self.level
        if self.folded is None:
            rows += (self.factors[:, numbers].T * self.signs) @ self.factors
        else:
            rows += self.folded[numbers]
        return rows

    def with_factors(self, factors: Floats, sign: float, **changes: Any) -> "Walk":
        if self.folded is not None:
            return replace(self, folded=self.folded + (sign * factors.T) @ factors, **changes)
        signs = np.append(self.signs, np.full(len(factors), sign))
        return replace(self, factors=np.vstack([self.factors, factors]), signs=signs, **changes)


@dataclass(frozen=True)
class _Solution:
    mean: Floats
    variance: Floats
    explained: Floats  # [timed tactic, tactic]
    spread: float  # Added by this bucket.


class WalkBelief:
    """One bucket. ``numbers`` are its candidates' places among all the layer's tactics."""

    def __init__(
        self, walk: Walk, tokens: int, numbers: Ints, hint: Floats | None, constants: Constants
    ) -> None:
        self.constants = constants
        self.is_first = not walk.tokens
        self.is_informed = not self.is_first or hint is not None
        self.is_sum = walk.likeness.is_sum
        self.numbers = numbers
        self.timings: dict[int, list[tuple[float, int]]] = {}  # Log latency and launches.
        self._tokens = max(tokens, 1)
        self.e_folds = math.log(self._tokens / (walk.tokens or self._tokens))
        self._last_mean = walk.mean
        # A bucket's level is its own, so a GPU that has slowed down changes no tactic's place.
        walk = replace(walk, level=walk.level + 1, variance=walk.variance + 1)
        if self.e_folds < 0:
            walk = replace(walk, floor=walk.floor - math.inf)
        if hint is not None:
            walk = walk.with_factors(
                constants.hint_sd * hint[None],
                1,
                mean=walk.mean + constants.hint_weight * hint,
                variance=walk.variance + (constants.hint_sd * hint) ** 2,
            )
        self._walk = walk

    def update(self, index: int, latency_us: float, launches: int = 1) -> None:
        self.timings.setdefault(index, []).append((math.log(latency_us), launches))
        self._solve_again()

    def forget(self, index: int) -> None:
        """A tactic that turned out to fail must not pass for a fast one."""
        self.timings.pop(index, None)
        self._solve_again()

    def _solve_again(self) -> None:
        if "launch_noise_sd" in vars(self) or "_solution" in vars(self):
            for stale in (
                "_solution",
                "_growth",
                "_undercut",
                "launch_noise_sd",
                "mean",
                "variance",
            ):
                vars(self).pop(stale, None)

    @cached_property
    def mean(self) -> Floats:
        return self._solution.mean[self.numbers]

    @cached_property
    def variance(self) -> Floats:
        return self._solution.variance[self.numbers]

    @property
    def sd(self) -> Floats:
        return np.sqrt(self.variance)

    @property
    def cautious_mean(self) -> Floats:
        return self.mean + CAUTION * self.sd

    @property
    def floor(self) -> Floats:
        """Below which a tactic not yet timed here cannot be."""
        floor = self._walk.floor[self.numbers]
        timed = list(self.timings)
        if timed and not self.is_first:
            floor -= self._undercut
        floor[timed] = -math.inf
        return floor

    @cached_property
    def _undercut(self) -> float:
        """A tactic below its floor shows that the last bucket ran slow, or suited it badly."""
        timed = self.numbers[list(self.timings)]
        return max(float((self._walk.floor[timed] - self._solution.mean[timed]).max()), 0.0)

    def spanning(self, indices: Ints) -> Ints:
        """The fewest of these whose timings tell them all."""
        return indices[self._walk.likeness.spanning(self.numbers[indices])]

    @property
    def unexplored(self) -> Floats:
        """From 0 for a timed tactic to 1 for one that is like none of them."""
        return 1 - self._walk.likeness.nearest(self.numbers[list(self.timings)])[self.numbers]

    def likeness(self, indices: Sequence[int]) -> Floats:
        """Of these with each candidate."""
        return self._walk.likeness.rows(self.numbers[indices])[:, self.numbers]

    @cached_property
    def launch_noise_sd(self) -> float:
        """Of a timing of one launch. Hosts vary their dummy routing from launch to launch."""
        squares = [
            (b - a) ** 2 / (1 / m + 1 / n)
            for timings in self.timings.values()
            for (a, m), (b, n) in pairwise(timings)
        ]
        earlier = self._walk.launch_noise_sd**2
        if not squares:
            return math.sqrt(earlier)
        most = 20 * max(statistics.median(squares), earlier / 4)
        total = sum(min(square, most) for square in squares)
        # A timer that repeats itself exactly, as a recording does, needs no more proof.
        weight = EARLIER_NOISE_WEIGHT if total else 0
        return math.sqrt((weight * earlier + total) / (weight + len(squares)))

    def noise_variance(self, launches: Floats) -> Floats:
        return self.launch_noise_sd**2 / launches + LEAST_NOISE_SD**2

    def covariance(self, indices: Sequence[int]) -> Floats:
        """Of these with each candidate."""
        numbers, solution = self.numbers[indices], self._solution
        rows = self._walk.rows(numbers, solution.spread)
        rows -= solution.explained[:, numbers].T @ solution.explained
        return rows[:, self.numbers]

    def expected_gains(self, leader: int) -> Floats:
        """For each tactic, the mean amount by which it beats the leader."""
        apart = self.variance + self.variance[leader] - 2 * self.covariance([leader])[0]
        ahead = self.mean[leader] - np.maximum(self.mean, self.floor)
        gains = np.maximum(ahead, 0) + self.gain_from_learning(ahead, np.maximum(apart, 0))
        possible: Floats = np.minimum(gains, np.maximum(self.mean[leader] - self.floor, 0))
        return possible

    def gain_from_learning(self, ahead: Any, variance: Any) -> Any:
        """What a choice between two gains when their gap moves by Student's t of this variance."""
        return expected_gain(-abs(ahead), self.constants.tail * variance + 1e-24)

    def next_walk(self) -> Walk:
        walk, solution = self._walk, self._solution
        lowest = solution.mean - self.constants.floor_sds * np.sqrt(solution.variance)
        floor = np.maximum(walk.floor - self._undercut, lowest)
        timed = self.numbers[list(self.timings)]
        floor[timed] = lowest[timed]
        return walk.with_factors(
            solution.explained,
            -1,
            mean=solution.mean,
            variance=solution.variance,
            floor=floor - self.constants.floor_slip,
            tokens=self._tokens,
            spread=walk.spread + solution.spread,
            launch_noise_sd=self.launch_noise_sd,
        )

    @cached_property
    def _solution(self) -> _Solution:
        walk, constants = self._walk, self.constants
        if not self.timings:
            spread = self._drift_sd(self.e_folds / 2) ** 2
            no_rows = walk.factors[:0]
            return _Solution(walk.mean + self.e_folds / 2, walk.variance + spread, no_rows, spread)
        results = sorted((*self._result(index), index) for index in self.timings)[:MAX_TIMED]
        measured, launches, indices = map(np.array, zip(*results, strict=True))
        timed, growth = self.numbers[indices], self._growth
        prior = walk.mean + growth
        if not self.is_first and growth > 0:
            anchor = self.numbers[self._anchor()]
            unlike = 1 - walk.likeness.rows(np.array([anchor]))[0]
            gap = np.minimum(self._last_mean - self._last_mean[anchor], LARGEST_GAP)
            prior -= growth * (constants.unlike_relief * unlike + constants.loser_relief * gap)
        errors, old, alike = measured - prior[timed], walk.rows(timed), walk.likeness.rows(timed)
        known = old[:, timed] + np.diag(self.noise_variance(launches))
        spread = self._spread(self._drift_sd(growth), known, alike[:, timed], errors)
        whitening = np.linalg.inv(np.linalg.cholesky(known + spread * alike[:, timed]))
        explained = whitening @ (old + spread * alike)
        variance = walk.variance + spread - np.einsum("ij,ij->j", explained, explained)
        mean = prior + whitening @ errors @ explained
        return _Solution(mean, np.maximum(variance, 1e-10), explained, spread)

    def _spread(self, drift_sd: float, known: Floats, alike: Floats, errors: Floats) -> float:
        """The mean over several scales, each weighed by how well it explains the timings."""
        if len(errors) == 1:
            return drift_sd**2
        spreads = drift_sd**2 * np.exp(2 * _LOG_SCALES)
        # Bordered by the errors, one factorisation gives both the determinant and the distance.
        bordered = np.empty((len(spreads), len(errors) + 1, len(errors) + 1))
        bordered[:, :-1, :-1] = known + spreads[:, None, None] * alike
        bordered[:, -1, :-1] = bordered[:, :-1, -1] = errors
        bordered[:, -1, -1] = 1e12
        lower = np.linalg.cholesky(bordered)
        misfit = (lower[:, -1, :-1] ** 2 + 2 * np.log(lower.diagonal(0, 1, 2)[:, :-1])).sum(axis=1)
        misfit += (_LOG_SCALES / self.constants.scale_sd) ** 2
        weights = np.exp((misfit.min() - misfit) / 2)
        return float(weights @ spreads / weights.sum())

    def _drift_sd(self, growth: float) -> float:
        constants = self.constants
        if self.is_first:
            return constants.first_sd
        e_folds = max(abs(self.e_folds), 0.1)
        return constants.sd_per_growth * abs(growth) + constants.sd_per_e_fold * e_folds

    def _anchor(self) -> int:
        """Of the timed tactics, the one that was best at the last bucket."""
        timed = list(self.timings)
        return timed[self._last_mean[self.numbers[timed]].argmin()]

    @cached_property
    def _growth(self) -> float:
        anchor = self._anchor()
        return self._result(anchor)[0] - float(self._last_mean[self.numbers[anchor]])

    def _result(self, index: int) -> tuple[float, int]:
        """A tactic's timings as one."""
        timings = self.timings[index]
        if len(timings) == 1:
            return timings[0]
        least, fewest = min(timings)
        limit = least + SLOW_OUTLIER + 4 * self.launch_noise_sd / math.sqrt(fewest)
        sound = [(log_us, launches) for log_us, launches in timings if log_us <= limit]
        launches = sum(count for _, count in sound)
        return math.log(sum(math.exp(each) * count for each, count in sound) / launches), launches
