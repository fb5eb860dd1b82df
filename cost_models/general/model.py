"""Keeps a walk for each layer, and lends it what other layers and stored timings have shown."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from autotune_model.cost_models.arrays import Floats, Ints
from autotune_model.cost_models.general.belief import Walk, WalkBelief
from autotune_model.cost_models.general.constants import Constants, shipped_constants
from autotune_model.cost_models.general.likeness import Likeness
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.measurement import Measurement
from autotune_model.tactics.problem import Problem, layer_of

MAX_FACTORS = 2048  # Then a layer's walk starts over, which bounds the time of a decision.
LEAST_SHARED = 0.5  # Of a layer's tactics, for another layer to be a hint.

_Timings = dict[int, list[tuple[float, int]]]  # By a tactic's number in its layer.


@dataclass
class _Layer:
    constants: Constants
    numbers: dict[Hashable, int] = field(default_factory=dict)
    candidates: list[Candidate] = field(default_factory=list)
    history: list[tuple[int, _Timings]] = field(default_factory=list)
    means: dict[int, Floats] = field(default_factory=dict)  # By tokens.
    walk: Walk | None = None
    # The nearest other layer, and each of this one's tactics' number there, or -1.
    guide: "tuple[_Layer, Ints] | None" = None
    _listed: Sequence[Candidate] = ()
    _listed_numbers: Ints = field(default_factory=lambda: np.zeros(0, dtype=np.int64))

    def meet(self, candidates: Sequence[Candidate]) -> Ints:
        """Their numbers. A new tactic changes what is alike, and so voids the walk."""
        if candidates != self._listed:
            identities = list(_identities(candidates))
            for identity, candidate in zip(identities, candidates, strict=True):
                if self.numbers.setdefault(identity, len(self.numbers)) == len(self.candidates):
                    self.candidates.append(candidate)
                    self.walk = None
            self._listed = list(candidates)
            self._listed_numbers = np.array([self.numbers[each] for each in identities])
        return self._listed_numbers

    def belief(self, tokens: int, numbers: Ints) -> WalkBelief:
        walk = self.walk or self.retrace()
        return WalkBelief(walk, tokens, numbers, self._hint(walk.tokens, tokens), self.constants)

    def retrace(self) -> Walk:
        count = len(self.candidates)
        self.walk = Walk.start(Likeness(self.candidates, self.constants), count)
        for tokens, timings in self.history:
            belief = self.belief(tokens, np.arange(count))
            belief.timings = timings
            self.advance(tokens, belief)
        return self.walk

    def advance(self, tokens: int, belief: WalkBelief) -> None:
        self.walk = belief.next_walk()
        self.means[tokens] = self.walk.mean
        if len(self.walk.signs) > MAX_FACTORS:
            self.walk, self.history = Walk.start(self.walk.likeness, len(self.candidates)), []

    def _hint(self, last_tokens: int, tokens: int) -> Floats | None:
        if self.guide is None:
            return None
        guide, theirs = self.guide
        change = guide._mean_near(tokens) - (guide._mean_near(last_tokens) if last_tokens else 0)
        is_shared = theirs >= 0
        hint: Floats = (change[theirs] - np.median(change[theirs[is_shared]])) * is_shared
        return hint

    def _mean_near(self, tokens: int) -> Floats:
        if self.walk is None:
            self.retrace()
        return self.means[min(self.means, key=lambda m: abs(math.log((m + 1) / (tokens + 1))))]


class GeneralModel:
    """``stored`` gives an op's timings from tables, the most trusted last."""

    def __init__(self, stored: Callable[[str], Iterable[Measurement]] = lambda op: ()) -> None:
        self.constants = dict(shipped_constants())
        self._stored = stored
        self._layers: dict[Problem, _Layer] = {}
        self._guides: dict[str, list[tuple[Problem, _Layer]]] = {}  # By op.

    def belief(self, problem: Problem, candidates: Sequence[Candidate]) -> WalkBelief:
        key = layer_of(problem)
        layer = self._layers.get(key) or self._layers.setdefault(key, self._new(candidates))
        numbers = layer.meet(candidates)
        if layer.walk is None:
            layer.guide = self._guide(key, layer)
        return layer.belief(problem.m, numbers)

    def learn(self, problem: Problem, belief: WalkBelief) -> None:
        if not belief.timings:
            return
        layer = self._layers[layer_of(problem)]
        if not layer.means:
            self._guides[problem.op].append((layer_of(problem), layer))
        timings = {int(belief.numbers[index]): each for index, each in belief.timings.items()}
        layer.history.append((problem.m, timings))
        layer.advance(problem.m, belief)

    def _new(self, candidates: Sequence[Candidate]) -> _Layer:
        are_configs = not any(each.kernels for each in candidates) and any(
            each.parameters or isinstance(each.sub_tactic, tuple) for each in candidates
        )
        return _Layer(self.constants["parameters" if are_configs else "signature"])

    def _guide(self, key: Problem, layer: _Layer) -> tuple[_Layer, Ints] | None:
        if key.op not in self._guides:
            self._guides[key.op] = self._recall(key.op)
        newest_first = self._guides[key.op][::-1]
        for _, other in sorted(newest_first, key=lambda it: _distance(key, it[0])):
            if other is layer:
                return layer.guide and _matched(layer, layer.guide[0])
            if matched := _matched(layer, other):
                return matched
        return None

    def _recall(self, op: str) -> list[tuple[Problem, _Layer]]:
        rows: dict[Hashable, list[Measurement]] = defaultdict(list)
        for each in self._stored(op):
            rows[each.device_name, each.timing_mode, layer_of(each.problem)].append(each)
        return [(layer_of(each[0].problem), self._recalled(each)) for each in rows.values()]

    def _recalled(self, rows: Sequence[Measurement]) -> _Layer:
        candidates = list(dict.fromkeys(each.candidate for each in rows))
        layer = self._new(candidates)
        number_of = dict(zip(candidates, layer.meet(candidates).tolist(), strict=True))
        by_tokens: dict[int, _Timings] = defaultdict(dict)
        for each in rows:
            timing = math.log(each.latency_us), 1
            by_tokens[each.problem.m][number_of[each.candidate]] = [timing]
        layer.history = sorted(by_tokens.items())
        return layer


def _matched(layer: _Layer, other: _Layer) -> tuple[_Layer, Ints] | None:
    theirs = np.array([other.numbers.get(identity, -1) for identity in layer.numbers])
    is_enough = np.count_nonzero(theirs >= 0) > LEAST_SHARED * min(len(theirs), len(other.numbers))
    return (other, theirs) if is_enough else None


def _identities(candidates: Sequence[Candidate]) -> Iterable[Hashable]:
    """A signature holds in every version of a host. An index holds only in its own."""
    sharing = Counter(each.kernels for each in candidates)
    for each in candidates:
        if each.kernels and sharing[each.kernels] == 1:
            yield each.family, each.kernels
        else:
            yield each.family, each.version, each.tactic, each.kernels, each.parameters


def _distance(a: Problem, b: Problem) -> float:
    """In e-folds of their sizes. Other operands or options count for more than any size."""
    sizes_a, sizes_b = (
        {"n": each.n, "k": each.k, "groups": each.groups, **dict(each.sizes)} for each in (a, b)
    )
    ratios = [(size + 1) / (sizes_b.get(name, 0) + 1) for name, size in sizes_a.items()]
    return (
        sum(abs(math.log(each)) for each in ratios) + 10 * (a.dtype != b.dtype) + (a.form != b.form)
    )
