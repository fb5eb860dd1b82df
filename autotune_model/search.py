"""The one search: time the tactic most worth timing, until no other is likely to win."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Literal, Protocol, get_args

import numpy as np

from autotune_model.cost_models.belief import Belief
from autotune_model.cost_models.predictor import Predictor
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.errors import InputError, TacticFailedError
from autotune_model.tactics.measurement import Measurement
from autotune_model.tactics.problem import Problem

logger = logging.getLogger(__name__)

Effort = Literal["predict", "default", "thorough", "exhaustive"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)

# What one more timing must be expected to save, as a share of the latency.
WORTHWHILE_GAIN = {"predict": math.inf, "default": 0.002, "thorough": 0.0003, "exhaustive": 0.0}
COMPILE_PRICE = 2.5  # A tactic that must first be compiled has to promise this many times more.
COMPILE_AHEAD = 4
TIE = 0.002  # Closer than this, the runner's own order decides.
BUCKET_GAIN = 0.03  # What an extra bucket must be expected to save.


class Bench(Protocol):
    """A way to time the tactics of one problem: a GPU, a recording, or a host's own timer."""

    def is_compiled(self, candidate: Candidate) -> bool: ...

    def compile_ahead(self, candidates: Sequence[Candidate]) -> None:
        """A hint that these are likely to be timed next, the likeliest first."""

    def measure(self, candidate: Candidate, best_us: float | None) -> Sequence[float]:
        """Samples in microseconds. May stop early when far behind ``best_us``.

        Raises TacticFailedError. May be called again for the same candidate, to settle a tie.
        """

    def check(self, candidate: Candidate) -> bool:
        """Whether the would-be winner's result is right. May raise TacticFailedError."""


@dataclass(frozen=True, slots=True)
class Failure:
    candidate: Candidate
    reason: str


@dataclass(frozen=True, slots=True)
class Outcome:
    problem: Problem
    chosen: Candidate
    latency_us: float | None  # None if the choice is a prediction.
    measurements: tuple[Measurement, ...]  # In the order taken, repeats included.
    failures: tuple[Failure, ...]
    predicted_us: tuple[float, ...] = ()  # For each measurement, the prediction just before it.


class Search:
    """Tunes one problem after another, each teaching the predictor about the next.

    ``budget_s`` covers all problems and runs from the first; ``max_timings`` is for each.
    """

    def __init__(
        self,
        predictor: Predictor,
        effort: Effort = "default",
        budget_s: float | None = None,
        max_timings: int | None = None,
    ) -> None:
        if effort not in EFFORTS:
            raise InputError(f"effort must be one of {', '.join(EFFORTS)}, not {effort!r}")
        for name, limit in (("the time budget", budget_s), ("max_timings", max_timings)):
            if limit is not None and not limit >= 0:
                raise InputError(f"{name} must be zero or more, not {limit}")
        self.predictor = predictor
        self.effort = effort
        self._budget_s = math.inf if budget_s is None else budget_s
        self._max_timings = math.inf if max_timings is None else max_timings
        self._started_s: float | None = None

    def tune(self, problem: Problem, candidates: Sequence[Candidate], bench: Bench) -> Outcome:
        """Raises TacticFailedError only if every candidate fails."""
        if self._started_s is None:
            self._started_s = time.monotonic()
        trial = _Trial(self.predictor.belief(problem, candidates), candidates, bench)
        while len(trial.failures) < len(candidates):
            index = self._next_to_time(trial)
            if index is not None:
                trial.measure(index)
                continue
            leader = trial.leader()
            if trial.passes_check(leader):
                return self._outcome(problem, trial, leader)
        reasons = "; ".join(dict.fromkeys(trial.failures.values())) or "there is none"
        raise TacticFailedError(f"no tactic works for {problem}: {reasons}")

    def extra_buckets(
        self, outcomes: Sequence[Outcome], candidates_of: Callable[[Problem], Sequence[Candidate]]
    ) -> list[Problem]:
        """Problems half-way between one layer's tuned buckets, where a new tactic should win."""
        winners = {outcome.chosen.tactic for outcome in outcomes}
        extra = []
        for below, above in pairwise(sorted(outcome.problem for outcome in outcomes)):
            if above.m - below.m < 16:  # No kernel has tiles fine enough to tell.
                continue
            middle = replace(below, m=(below.m + above.m) // 2)
            candidates = candidates_of(middle)
            expected = self.predictor.belief(middle, candidates).mean
            is_winner = np.array([candidate.tactic in winners for candidate in candidates])
            if expected[is_winner].min(initial=math.inf) - expected.min() > BUCKET_GAIN:
                extra.append(middle)
        return extra

    def _next_to_time(self, trial: "_Trial") -> int | None:
        assert self._started_s is not None
        is_late = time.monotonic() - self._started_s >= self._budget_s
        if self.effort == "predict" or is_late or len(trial.timings) >= self._max_timings:
            return None
        untimed = trial.is_working & ~trial.is_timed
        if self.effort == "exhaustive":
            worth = np.where(untimed, 1 + np.exp(-trial.belief.mean), 0)
        else:
            worth = trial.expected_gains() / WORTHWHILE_GAIN[self.effort]
            worth[untimed & trial.belief.is_blind] += 1
        wanted = np.flatnonzero(worth >= 1)
        if not len(wanted):
            return None
        wanted = wanted[np.argsort(-worth[wanted], kind="stable")]
        trial.compile_ahead(wanted if self.effort == "exhaustive" else wanted[:COMPILE_AHEAD])
        return int(wanted[0])

    def _outcome(self, problem: Problem, trial: "_Trial", winner: int) -> Outcome:
        name, mode = self.predictor.device.name, self.predictor.timing_mode
        sound = [(i, samples) for i, samples in trial.timings if trial.is_working[i]]
        measurements = tuple(
            Measurement(name, problem, trial.candidates[i], statistics.median(each), each, mode)
            for i, each in sound
        )
        self.predictor.learn(trial.belief, trial.is_working)
        failures = tuple(Failure(trial.candidates[i], why) for i, why in trial.failures.items())
        predicted_us = tuple(
            us
            for us, (i, _) in zip(trial.predicted_us, trial.timings, strict=True)
            if trial.is_working[i]
        )
        return Outcome(
            problem,
            trial.candidates[winner],
            trial.latency_us(winner),
            measurements,
            failures,
            predicted_us,
        )


@dataclass
class _Trial:
    """The state of one problem's search. Candidates go by their index."""

    belief: Belief
    candidates: Sequence[Candidate]
    bench: Bench
    timings: list[tuple[int, tuple[float, ...]]] = field(default_factory=list)
    predicted_us: list[float] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.is_working = np.ones(len(self.candidates), dtype=bool)
        self.is_timed = np.zeros(len(self.candidates), dtype=bool)
        self._is_ready = np.array([self.bench.is_compiled(c) for c in self.candidates], dtype=bool)
        self._compile_keys = np.array([c.compile_key for c in self.candidates], dtype=object)
        self._hinted: set[int] = set()

    def latency_us(self, index: int) -> float | None:
        samples = [sample for i, each in self.timings if i == index for sample in each]
        return statistics.median(samples) if samples else None

    def leader(self) -> int:
        """The best timed tactic, or the best predicted while none is timed."""
        timed = self.is_working & self.is_timed
        if not timed.any():
            expected = self.belief.expected() + 0.01 * ~self._is_ready
            return int(np.where(self.is_working, expected, math.inf).argmin())
        mean = np.where(timed, self.belief.mean, math.inf)
        return int((mean <= mean.min() + TIE).argmax())

    def expected_gains(self):
        leader = self.leader()
        if not self.is_timed[leader]:
            return np.where(np.arange(len(self.candidates)) == leader, 1.0, 0.0)
        gains = self.belief.expected_gains(leader) * self.is_working
        return np.where(self._is_ready, gains, gains / COMPILE_PRICE)

    def compile_ahead(self, indices) -> None:
        new = [i for i in indices.tolist() if not self._is_ready[i] and i not in self._hinted]
        if new:
            self._hinted.update(new)
            self.bench.compile_ahead([self.candidates[i] for i in new])

    def measure(self, index: int) -> None:
        try:
            samples = tuple(
                self.bench.measure(self.candidates[index], self.latency_us(self.leader()))
            )
            if not samples or not all(0 < sample < math.inf for sample in samples):
                raise TacticFailedError(f"its timer gave {list(samples)}")
        except TacticFailedError as error:
            self._fail(index, str(error))
            return
        self.timings.append((index, samples))
        self.predicted_us.append(math.exp(self.belief.mean[index]))
        self.is_timed[index] = True
        self._is_ready |= self._compile_keys == self._compile_keys[index]
        self.belief.update(index, samples)

    def passes_check(self, index: int) -> bool:
        try:
            if not self.bench.check(self.candidates[index]):
                raise TacticFailedError("its result differs from the reference")
        except TacticFailedError as error:
            self._fail(index, str(error))
            return False
        return True

    def _fail(self, index: int, reason: str) -> None:
        logger.debug("%s failed: %s", self.candidates[index].tactic, reason)
        self.failures[index] = reason
        self.is_working[index] = False
