"""How alike tactics are, from 0 to 1. Alike tactics gain and lose together."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from autotune_model.cost_models.arrays import Floats, Ints, numbered
from autotune_model.cost_models.general.constants import Constants
from autotune_model.cost_models.general.traits import Traits, parts_of
from autotune_model.tactics.candidate import Candidate

MAX_PRECOMPUTED = 512  # Tactics. Past this, rows are computed when asked for.
MAX_QUESTIONS = 32  # Of one trait. More names than this are identities, and make nothing alike.
NAMED_OWN_SHARE = 0.6  # Of the variance of a tactic that is known only by such a name.
_OPPOSITE = bytes.maketrans(b"\0\1", b"\1\0")

_Column = tuple[Hashable, ...]  # One trait of each tactic, or None where it lacks it.


class Likeness:
    def __init__(self, candidates: Sequence[Candidate], constants: Constants) -> None:
        self._parts = [_Part(*each, constants) for each in _summands(candidates)]
        weights = np.sqrt([part.variant.max() + 1 for part in self._parts])
        self._weights = weights / weights.sum()
        self._all: Floats | None = None
        if len(candidates) <= MAX_PRECOMPUTED:
            self._all = self.rows(np.arange(len(candidates)))

    @property
    def is_sum(self) -> bool:
        return len(self._parts) > 1

    def spanning(self, numbers: Ints) -> Ints:
        """Places among these that hold each variant of each part: all, unless tactics are sums."""
        firsts = [np.unique(part.variant[numbers], return_index=True)[1] for part in self._parts]
        return np.flatnonzero(np.bincount(np.concatenate(firsts)))

    def nearest(self, numbers: Ints) -> Floats:
        """Each tactic's likeness to the nearest of these, part by part."""
        if self._all is not None and not self.is_sum:
            by_part = [self._all[numbers].max(axis=0)]
        else:
            by_part = [part.nearest(numbers) for part in self._parts]
        nearest: Floats = self._weights @ by_part
        return nearest

    def rows(self, numbers: Ints) -> Floats:
        if self._all is not None:
            return self._all[numbers]
        weighted = zip(self._weights, self._parts, strict=True)
        rows: Floats = np.sum([weight * part.rows(numbers) for weight, part in weighted], axis=0)
        return rows


class _Part:
    def __init__(self, columns: Sequence[_Column], variant: Ints, constants: Constants) -> None:
        self.variant = variant
        self._own = constants.own_share
        self._marks, weights = _marks(columns, len(variant))
        weights **= constants.step_exponent
        share = self._marks.mean(axis=0)
        mean_distance = 2 * share * (1 - share) @ weights
        self._weighted = self._marks * (weights * constants.decay / max(mean_distance, 1e-9))
        self._size = self._weighted.sum(axis=1)
        # Only a name tells some apart, which does not make them the same.
        if not len(weights) or any(map(_is_identity, columns)):
            self._own = NAMED_OWN_SHARE

    def rows(self, numbers: Ints) -> Floats:
        shared = self._weighted[numbers] @ self._marks.T
        alike = np.exp(2 * shared - self._size[numbers, None] - self._size)
        is_same = self.variant[numbers, None] == self.variant
        rows: Floats = (1 - self._own) * alike + self._own * is_same
        return rows

    def nearest(self, numbers: Ints) -> Floats:
        chunks = np.array_split(numbers, 1 + len(numbers) // MAX_PRECOMPUTED)
        nearest: Floats = np.max([self.rows(each).max(axis=0) for each in chunks], axis=0)
        return nearest


def _summands(candidates: Sequence[Candidate]) -> list[tuple[Sequence[_Column], Ints]]:
    """Tactics that combine a few parts in many ways are sums, so a + b timings tell a x b."""
    parts = list(map(parts_of, candidates))
    roles = dict.fromkeys(role for each in parts for role in each)
    by_role = [trait_columns([each.get(role, {}) for each in parts]) for role in roles]
    varied = [(each, numbered(zip(*each, strict=True))[1]) for each in by_role if each]
    if len(varied) > 1 and all(len(candidates) > 2 * (each.max() + 1) for _, each in varied):
        return list(varied)
    # Each is its own variant, as tactics may differ in arguments that no signature shows.
    return [([column for each in by_role for column in each], np.arange(len(candidates)))]


def trait_columns(traits: Sequence[Traits]) -> list[_Column]:
    """Those in which the tactics differ, each once."""
    named: Traits = {}
    for each in traits:
        named.update(each)
    names = list(named)
    columns = dict.fromkeys(zip(*(map(each.get, names) for each in traits), strict=True))
    return [column for column in columns if column.count(column[0]) < len(column)]


def _marks(columns: Sequence[_Column], count: int) -> tuple[Floats, Floats]:
    """Yes-or-no questions that tell the tactics apart, [tactic, question], and their weights."""
    found: dict[bytes, float] = {}
    for column in columns:
        for answers, weight in _questions(column):
            key = bytes(map(answers.__getitem__, column))
            key = key.translate(_OPPOSITE) if key[0] else key
            found[key] = max(found.get(key, 0.0), weight)
    marks = np.frombuffer(b"".join(found), dtype=bool).reshape(len(found), count)
    return marks.T.astype(float), np.array(list(found.values()))


def _is_identity(column: _Column) -> bool:
    return sum(isinstance(value, str) for value in set(column)) > MAX_QUESTIONS


def _questions(column: _Column) -> Iterator[tuple[dict[Hashable, bool], float]]:
    """Each as its answer for each value. A number is asked whether it has reached each step."""
    values = list(dict.fromkeys(column))
    given = [value for value in values if value is not None]
    if len(given) < len(values):
        yield {value: value is None for value in values}, 1.0
    steps = sorted(value for value in given if isinstance(value, int | float))
    if len(steps) == len(given):
        sizes: dict[Hashable, float] = {step: step for step in steps}
        sizes[None] = steps[len(steps) // 2]
        for step in steps[1 :: 1 + len(steps) // MAX_QUESTIONS]:
            yield {value: size >= step for value, size in sizes.items()}, 1 / (len(steps) - 1)
    elif 1 < len(given) <= MAX_QUESTIONS:
        for asked in given:
            yield {value: value == asked for value in values}, 0.5
