"""One problem's thousands of configs, where nothing is known but their own timings so far."""

import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from autotune_model.cost_models.arrays import Floats, Ints
from autotune_model.cost_models.general.likeness import MAX_QUESTIONS, trait_columns
from autotune_model.cost_models.general.traits import parts_of
from autotune_model.cost_models.learning.gaussian_process import (
    Conditioned,
    Covariance,
    Embedded,
    Term,
    between,
    expected_gain,
)
from autotune_model.tactics.candidate import Candidate

NOISE_VARIANCE = 0.01
FIT_STEPS, FIT_RATE = 12, 0.15
WEIGHT_SD = 0.9  # Of the logarithm of a feature's weight in the distance.
TYPICAL_DISTANCE = 0.5  # Squared, between two configs, until timings say more.


class SpaceModel:
    """The Gaussian process on the timings' ranks, which learns how much each trait matters.

    Ranks, since most configs are many times too slow, and how many times says nothing.
    """

    def __init__(self, candidates: Sequence[Candidate], distance: float = TYPICAL_DISTANCE) -> None:
        traits = [
            {
                f"{role} {name}": value
                for role, part in parts_of(each).items()
                for name, value in part.items()
            }
            for each in candidates
        ]
        self._groups = [each for column in trait_columns(traits) for each in _features(column)]
        self._points = np.vstack([np.ones(len(candidates)), *self._groups])
        ends = np.cumsum([1, *map(len, self._groups)]).tolist()
        self._layout = {str(i): range(ends[i], ends[i + 1]) for i in range(len(self._groups))}
        self._start = math.log(distance / max(len(self._groups), 1))
        self._log_weights = np.full(len(self._groups), self._start)

    @property
    def has_traits(self) -> bool:
        return bool(self._groups)

    def predict(self, timed: Ints, latency_us: Floats) -> tuple[Floats, Floats]:
        """Each config's score, lower for faster, and its variance. A failure's latency is inf."""
        told, scores, _ = self._conditioned(timed, latency_us)
        variance = np.maximum(1 - told.explained_variance, 1e-9)
        return told.shift, variance * (told.weights @ scores / len(timed))

    def likeliest(self, timed: Ints, latency_us: Floats, count: int) -> list[int]:
        """Other configs, by expected gain. Each pick is taken as timed, so the next differs."""
        told, scores, points = self._conditioned(timed, latency_us)
        ahead, variance = scores.min() - told.shift, 1 - told.explained_variance
        scale = told.weights @ scores / len(timed)
        picks: list[int] = []
        explained = np.zeros((count, len(ahead)))
        for row in explained:
            gains = expected_gain(ahead, np.maximum(variance * scale, 1e-12))
            gains[timed] = gains[picks] = -math.inf
            pick = np.array([gains.argmax()])
            shared = between(points, points, pick) - told.explained_with(pick)
            shared -= explained[:, pick].T @ explained
            row[:] = shared[0] / np.sqrt(np.maximum(variance[pick], 0) + NOISE_VARIANCE)
            variance = variance - row * row
            picks.append(pick.item())
        return picks

    def _conditioned(self, timed: Ints, latency_us: Floats) -> tuple[Conditioned, Floats, Embedded]:
        scores = np.log(1 + np.searchsorted(np.sort(latency_us), latency_us) + len(timed) / 10)
        scores = (scores - scores.mean()) / (scores.std() or 1)
        self._fit(timed, scores)
        lengths = dict(zip(self._layout, np.exp(-self._log_weights / 2).tolist(), strict=True))
        covariance = Covariance(Term({"one": 1.0}, lengths), {**self._layout, "one": [0]})
        points = covariance.embed(self._points)
        across = between(points, points, timed)
        known = across[:, timed] + NOISE_VARIANCE * np.eye(len(timed))
        return Conditioned(known, across, scores), scores, points

    def _fit(self, timed: Ints, scores: Floats) -> None:
        """Some steps up the marginal likelihood, from the last weights."""
        apart = np.array(
            [np.square(each[:, timed, None] - each[:, None, timed]).sum(0) for each in self._groups]
        )
        for _ in range(FIT_STEPS):
            weights = np.exp(self._log_weights)
            alike = 1 / (1 + np.tensordot(weights, apart, 1))
            inverse = np.linalg.inv(alike + NOISE_VARIANCE * np.eye(len(timed)))
            solved = inverse @ scores
            pull = np.outer(solved, solved) * len(timed) / (solved @ scores + 1e-9) - inverse
            slope = -weights * np.tensordot(apart, pull * alike**2) / 2
            slope -= (self._log_weights - self._start) / WEIGHT_SD**2
            self._log_weights += FIT_RATE * slope.clip(-2, 2)


def _features(column: Sequence[Hashable]) -> Iterator[Floats]:
    """[feature, config], scaled so that two configs are typically a distance of 1 apart."""
    values = list(dict.fromkeys(column))
    place = {value: number for number, value in enumerate(values)}
    views: list[Floats] = []
    if len(values) <= MAX_QUESTIONS:
        views.append(np.eye(len(values)))
    if len(values) > 2 and all(isinstance(value, int | float) for value in values):
        views.append(np.argsort(np.argsort(np.array(values)))[None].astype(float))
        if all(isinstance(value, int) for value in values):  # GPUs favour powers of two.
            views.append(np.array([[bin(value).count("1") == 1 for value in values]]) * 1.0)  # type: ignore[arg-type]
    for view in views:
        features = view[:, [place[value] for value in column]]
        if spread := math.sqrt(2 * features.var(axis=1).sum()):
            yield features / spread
