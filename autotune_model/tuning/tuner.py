"""Tunes layers over their token buckets, and saves each winner as it is found. No torch."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from autotune_model.cost_models.predictor import Predictor
from autotune_model.cost_models.tables import Table, shipped_tables
from autotune_model.cost_models.timing_store import TimingStore
from autotune_model.measure.gpu import Gpu, NoRoomError
from autotune_model.measure.guarded import GuardedBench
from autotune_model.measure.stopwatch import Stopwatch
from autotune_model.search import Effort, Outcome, Search
from autotune_model.store.gpu_store import Store
from autotune_model.store.winners import Winner
from autotune_model.tactics import settings
from autotune_model.tactics.buckets import token_buckets
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.errors import TacticFailedError
from autotune_model.tactics.measurement import Measurement
from autotune_model.tactics.problem import Problem, sizes_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Tuned:
    outcome: Outcome
    candidate_count: int | None  # None for a saved winner, whose rivals are not even listed.

    @property
    def was_cached(self) -> bool:
        return self.candidate_count is None


@dataclass(frozen=True, slots=True)
class Options:
    effort: Effort = "default"
    budget_s: float | None = None
    retune: bool = False  # Ignore saved winners.
    tables: Sequence[Table] | None = None  # In place of the shipped tables and stored timings.


class Tuner:
    """One warm-up, in which each problem teaches the predictor about the next."""

    def __init__(self, gpu: Gpu, store: Store, options: Options) -> None:
        self.stopwatch = Stopwatch()
        self.results: dict[Problem, Tuned] = {}
        self.gpu = gpu
        self.store = store
        self._options = options
        self._unstored: list[Measurement] = []
        self._timings = TimingStore(settings.timings_dir(), store.setup.device.name)

    @cached_property
    def _search(self) -> Search:
        """A warm-up that finds every winner saved reads no table."""
        setup, options = self.store.setup, self._options
        with self.stopwatch.charging("loading"):
            tables = options.tables
            if tables is None:
                tables = [*shipped_tables(setup.device.name), *self._timings.tables()]
            predictor = Predictor(setup.device, tables, setup.timing_mode)
        return Search(predictor, options.effort, options.budget_s)

    def tune_layer(self, layer: Problem, max_tokens: int) -> Iterator[Tuned]:
        """Tune the buckets, and any M between them where another tactic is expected to win."""
        single_token, *others = buckets = [replace(layer, m=m) for m in token_buckets(max_tokens)]
        is_new = any(each.m.bit_count() == 1 and not self.is_settled(each) for each in buckets)
        try:
            yield from map(self.tune, others)
            if is_new:
                outcomes = [self.results[each].outcome for each in others]
                with self.stopwatch.charging("deciding"):
                    between = self._search.extra_buckets(outcomes, self._candidates)
            else:
                saved = (winner.problem for winner in self.store.winners_of(layer).values())
                between = [each for each in saved if each.m < max_tokens and each not in buckets]
                between = list(filter(self.is_settled, between))
            yield from map(self.tune, between)
            # Last, so that a run that is killed before the extra buckets leaves the layer "new".
            yield self.tune(single_token)
        finally:
            self.store_timings()

    def tune(self, problem: Problem) -> Tuned:
        """Raises TacticFailedError if no tactic works."""
        if problem not in self.results:
            self.results[problem] = self._from_cache(problem) or self._searched(problem)
        return self.results[problem]

    def store_timings(self) -> None:
        if self.store.on_disk:
            with self.stopwatch.charging("saving"):
                self._timings.append(self._unstored)
        self._unstored = []

    def is_settled(self, problem: Problem) -> bool:
        return problem in self.results or self._saved_winner(problem) is not None

    def _saved_winner(self, problem: Problem) -> Winner | None:
        winner = self.store.winners_of(problem).get(problem.m)
        is_timed = winner is not None and winner.latency_us is not None
        return winner if is_timed and not self._options.retune else None

    def _from_cache(self, problem: Problem) -> Tuned | None:
        """A hit readies its kernels too, or the first request would have to compile them."""
        if (winner := self._saved_winner(problem)) is None:
            return None
        try:
            with self.stopwatch.charging("loading"):
                self.gpu.bench(problem).prepare(Candidate(*winner.tactic))
        except TacticFailedError as error:
            logger.warning("A saved winner no longer runs, and is replaced: %s", error)
            return None
        return Tuned(Outcome(problem, Candidate(*winner.tactic), winner.latency_us, (), ()), None)

    def _searched(self, problem: Problem) -> Tuned:
        bench = self._bench(problem)
        try:
            with self.stopwatch.charging("deciding"):
                outcome = self._search.tune(problem, bench.candidates, bench)
        except (NoRoomError, TacticFailedError) as error:
            if not (isinstance(error, NoRoomError) or bench.was_short_of_memory):
                raise
            logger.warning("Using the predicted tactic, unsaved: %s", error)
            predicted = self._search.predictor.rank(problem, bench.candidates)[0]
            outcome = Outcome(problem, predicted, None, (), ())
        for failure in outcome.failures:
            tactic = failure.candidate.tactic
            logger.warning("%s failed at %s: %s", tactic, sizes_of(problem), failure.reason)
        # With more memory another tactic might have won, so this one is served but not saved.
        latency_us = None if bench.was_short_of_memory else outcome.latency_us
        allowed = self.store.setup.allowed_backends
        with self.stopwatch.charging("saving"):
            self.store.add(Winner(problem, allowed, outcome.chosen.tactic, latency_us))
        self._unstored += outcome.measurements
        return Tuned(outcome, len(bench.candidates))

    def _bench(self, problem: Problem) -> GuardedBench:
        return GuardedBench(self.gpu, problem, self.store.quarantine, self.stopwatch)

    def _candidates(self, problem: Problem) -> Sequence[Candidate]:
        return self._bench(problem).candidates
