"""The Gaussian process. Points are columns of named features, and its covariance is data."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from autotune_model.cost_models.arrays import Floats, Ints

EVERY = slice(None)

_Gaps = TypeVar("_Gaps", float, Floats)

# The rows of each name. A name may stand for several features, which then share a constant.
Layout = Mapping[str, Sequence[int]]


class Term(NamedTuple):
    """A sum of features with unknown coefficients, which change from place to place.

    Between two points, the coefficients' correlation is 1 / (1 + squared distance).
    """

    sd: Mapping[str, float]  # Of each feature's coefficient.
    length: Mapping[str, float]  # The change in each feature that is a distance of 1.
    scale: str | None = None  # A feature that multiplies the whole term.
    within: str | None = None  # Points that differ in this label share nothing.


class Embedded(NamedTuple):
    """Points as one term sees them: [row, point]."""

    amplitudes: Floats
    # One product of these two gives 1 + each pair's squared distance.
    left: Floats | None
    right: Floats | None
    labels: Floats | None


class Covariance:
    """One term, ready for points whose features lie in a given order."""

    def __init__(self, term: Term, layout: Layout) -> None:
        self._amplitudes, self._sd = spread(term.sd, layout)
        coordinates, length = spread(term.length, layout)
        self._has_place = bool(term.length)
        self._coordinates = np.append([0, 0], coordinates)  # Two spare rows come first.
        self._per_length = 1 / np.vstack([[1], [1], length])
        self._scale = layout[term.scale][0] if term.scale else None
        self._within = layout[term.within][0] if term.within else None

    def embed(self, points: Floats) -> Embedded:
        amplitudes = points.take(self._amplitudes, axis=0)
        amplitudes *= self._sd
        if self._scale is not None:
            amplitudes *= points[self._scale]
        labels = None if self._within is None else points[self._within]
        if labels is not None and not np.count_nonzero(labels - labels[0]):
            labels = None
        if not self._has_place:
            return Embedded(amplitudes, None, None, labels)
        left = points.take(self._coordinates, axis=0)
        left *= self._per_length
        right = left * -2
        left[0] = right[1] = np.einsum("ij,ij->j", left[2:], left[2:]) + 0.5
        left[1] = right[0] = 1
        return Embedded(amplitudes, left, right, labels)

    def coefficients(self, embedded: Embedded, weights: Floats) -> tuple[Ints, Floats]:
        """Of a term with no lengths: its features' rows, and their expected coefficients.

        ``weights`` are the posterior's on the first points, [point, case].
        """
        return self._amplitudes, self._sd * (embedded.amplitudes[:, : len(weights)] @ weights)


def spread(values: Mapping[str, float], layout: Layout) -> tuple[Ints, Floats]:
    """The rows that these names stand for, and each row's value as a column."""
    rows = [row for name in values for row in layout[name]]
    column = [value for name, value in values.items() for _ in layout[name]]
    return np.array(rows, dtype=np.int64), np.array(column).reshape(-1, 1)


def between(one: Embedded, other: Embedded, a: slice | Ints = EVERY, b: slice = EVERY) -> Floats:
    """The covariance of points ``a`` of the one with points ``b`` of the other."""
    result: Floats = np.dot(one.amplitudes[:, a].T, other.amplitudes[:, b])
    if one.left is not None and other.right is not None:
        result /= one.left[:, a].T @ other.right[:, b]
    if one.labels is not None and other.labels is not None:
        result *= one.labels[a, None] == other.labels[b]
    return result


def among(terms: Sequence[Embedded], a: slice | Ints, b: slice = EVERY) -> Floats:
    """The sum of the terms' covariances, within one set of points."""
    total = between(terms[0], terms[0], a, b)
    for term in terms[1:]:
        total += between(term, term, a, b)
    return total


def variance(terms: Sequence[Embedded]) -> Floats:
    amplitudes = np.concatenate([term.amplitudes for term in terms])
    total: Floats = np.einsum("ij,ij->j", amplitudes, amplitudes)
    return total


class Conditioned:
    """What some timings say of other points.

    ``known`` is their covariance with noise, and ``across`` is [timing, other point].
    """

    def __init__(self, known: Floats, across: Floats, errors: Floats) -> None:
        self._across = across
        inverse = np.linalg.inv(known)
        self._gains = inverse @ across
        self.weights: Floats = inverse @ errors
        self.shift: Floats = self.weights @ across
        self.explained_variance: Floats = np.einsum("ij,ij->j", self._gains, across)

    def explained_with(self, indices: Ints) -> Floats:
        """What the covariance of these other points with all of them falls by."""
        return self._gains.T[indices] @ self._across


def expected_gain(ahead: _Gaps, variance: _Gaps) -> _Gaps:
    """The mean of a gap's positive part, under Student's t with 4 degrees of freedom."""
    both = ahead * ahead + variance
    gain: _Gaps = (ahead + both / (both + variance) ** 0.5) * 0.5
    return gain
