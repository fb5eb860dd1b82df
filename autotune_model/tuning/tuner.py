"""Tunes layers over their token buckets, and saves each winner as it is found. No torch."""

import logging
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from autotune_model.cost_models.predictor import Predictor
from autotune_model.cost_models.tables import Table
from autotune_model.cost_models.timing_store import TimingStore
from autotune_model.measure.gpu import Gpu, NoRoomError
from autotune_model.measure.guarded import GuardedBench
from autotune_model.measure.stopwatch import Stopwatch
from autotune_model.search import EFFORTS, Effort, Outcome, Search
from autotune_model.store.field import field_of, mark_of, marks_in
from autotune_model.store.gpu_store import Store
from autotune_model.store.winners import Winner
from autotune_model.tactics import settings
from autotune_model.tactics.buckets import token_buckets
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.errors import InputError, TacticFailedError
from autotune_model.tactics.measurement import Measurement
from autotune_model.tactics.problem import Problem, sizes_of
from autotune_model.tuning.sweep import sound_samples

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Tuned:
    outcome: Outcome
    candidate_count: int | None  # None for a saved winner, which is not searched for.
    expected_us: float | None = None  # Only in a plan.

    @property
    def was_cached(self) -> bool:
        return self.candidate_count is None


@dataclass(frozen=True, slots=True)
class Options:
    effort: Effort = "default"
    budget_s: float | None = None
    retune: bool = False  # Ignore saved winners.
    tables: Sequence[Table] | None = None  # In place of the shipped tables and stored timings.
    is_plan: bool = False  # Also predict the latency of each pick.


class Tuner:
    """One warm-up, in which each problem teaches the predictor about the next."""

    def __init__(self, gpu: Gpu, store: Store, options: Options) -> None:
        self.stopwatch = Stopwatch()
        self.results: dict[Problem, Tuned] = {}
        self.gpu = gpu
        self.store = store
        self._options = options
        self.short_of_memory = 0  # Problems whose winners went unsaved for that reason.
        self._is_final: dict[Problem, bool] = {}
        self._deadline_s = math.inf
        self._unstored: list[Measurement] = []
        self._timings = TimingStore(settings.timings_dir(), store.setup.device.name)

    @cached_property
    def _search(self) -> Search:
        """A warm-up that finds every winner saved reads no table."""
        setup, options = self.store.setup, self._options
        with self.stopwatch.charging("loading"):
            if options.tables is None:
                predictor = Predictor.with_tables(setup.device, setup.timing_mode, self._timings)
            else:
                predictor = Predictor(setup.device, options.tables, setup.timing_mode)
        return Search(predictor, options.effort, options.budget_s)

    def tune_layer(self, layer: Problem, max_tokens: int) -> Iterator[Tuned]:
        """Tune the buckets, and any M between them where another tactic is expected to win."""
        single_token, *others = buckets = [replace(layer, m=m) for m in token_buckets(max_tokens)]
        is_new = any(each.m.bit_count() == 1 and not self.is_settled(each) for each in buckets)
        try:
            yield from map(self.tune, others)
            saved = (winner.problem for winner in self.store.winners_of(layer).values())
            between = [each for each in saved if each.m < max_tokens and each not in buckets]
            between = list(filter(self._saved_winner, between))
            if is_new:
                outcomes = [self.results[each].outcome for each in others]
                with self.stopwatch.charging("deciding"):
                    extra = self._search.extra_buckets(outcomes, self._candidates)
                between = sorted({*between, *extra})
            yield from map(self.tune, between)
            # Last, so that a run that is killed before the extra buckets leaves the layer "new".
            yield self.tune(single_token)
        finally:
            self.store_timings()

    def tune(self, problem: Problem) -> Tuned:
        """Raises TacticFailedError if no tactic works."""
        if problem not in self.results:
            saved = self._from_cache(problem) if self.is_settled(problem) else None
            self.results[problem] = saved or self._searched(problem)
        return self.results[problem]

    def store_timings(self) -> None:
        if self.store.on_disk:
            with self.stopwatch.charging("saving"):
                self._timings.append(self._unstored)
                self.store.cache.flush()
        self._unstored = []

    def is_settled(self, problem: Problem) -> bool:
        """Whether it needs no search."""
        if problem in self.results:
            return True
        if problem not in self._is_final:
            winner = None if self._options.retune else self._saved_winner(problem)
            self._is_final[problem] = winner is not None and not self._may_be_beaten(winner)
        return self._is_final[problem]

    def _saved_winner(self, problem: Problem) -> Winner | None:
        winner = self.store.winners_of(problem).get(problem.m)
        return winner if winner is not None and winner.latency_us is not None else None

    def _may_be_beaten(self, winner: Winner) -> bool:
        """Whether we would now search harder, or have a working tactic that it never met."""
        effort = self._options.effort
        if effort == "predict" or self._is_late():
            return False
        if winner.effort in EFFORTS[: EFFORTS.index(effort)]:
            return True
        if not winner.field:
            return False
        try:
            bench, met = self._bench(winner.problem), marks_in(winner.field)
            # Most of those failed then and still do, which must not cost a search at each start.
            return any(_works(bench, each) for each in bench.candidates if mark_of(each) not in met)
        except (InputError, NoRoomError):
            return False

    def _is_late(self) -> bool:
        return time.monotonic() >= self._deadline_s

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
        bench, search = self._bench(problem), self._search
        if self._deadline_s == math.inf and self._options.budget_s is not None:
            self._deadline_s = time.monotonic() + self._options.budget_s
        try:
            with self.stopwatch.charging("deciding"):
                outcome = search.tune(problem, bench.candidates, bench)
        except (NoRoomError, TacticFailedError) as error:
            if not (isinstance(error, NoRoomError) or bench.was_short_of_memory):
                raise
            logger.warning("Using the predicted tactic, unsaved: %s", error)
            bench.was_short_of_memory = True
            predicted = search.predictor.rank(problem, bench.candidates)[0]
            outcome = Outcome(problem, predicted, None, (), ())
        for failure in outcome.failures:
            tactic = failure.candidate.tactic
            logger.warning("%s failed at %s: %s", tactic, sizes_of(problem), failure.reason)
        self._unstored += outcome.measurements
        # With more memory another tactic might have won, so this one is served but not saved.
        is_timed = outcome.latency_us is not None and not bench.was_short_of_memory
        if not is_timed and not self._options.retune and (saved := self._from_cache(problem)):
            return saved
        self.short_of_memory += bench.was_short_of_memory
        outcome = self._settled(outcome, bench, is_timed)
        if not self._options.is_plan:
            return Tuned(outcome, len(bench.candidates))
        predictions = search.predictor.predict(problem, bench.candidates)
        expected = predictions[bench.candidates.index(outcome.chosen)]
        return Tuned(outcome, len(bench.candidates), expected.latency_us)

    def _settled(self, outcome: Outcome, bench: GuardedBench, is_timed: bool) -> Outcome:
        """Store the faster of the search's pick and any saved winner."""
        problem = outcome.problem
        failed = {each.candidate for each in outcome.failures}
        working = [each for each in bench.candidates if each not in failed]
        earlier_field = ""
        if is_timed and (earlier := self._saved_winner(problem)):
            for incumbent in (each for each in working if each.tactic == earlier.tactic):
                outcome, earlier_field = _against(incumbent, outcome, bench), earlier.field
        winner = Winner(
            problem,
            self.store.setup.allowed_backends,
            outcome.chosen.tactic,
            outcome.latency_us if is_timed else None,
            "predict" if self._is_late() else self._options.effort,
            field_of(working, earlier_field),
        )
        with self.stopwatch.charging("saving"):
            self.store.add(winner)
        return outcome

    def _bench(self, problem: Problem) -> GuardedBench:
        return GuardedBench(self.gpu, problem, self.store.quarantine, self.stopwatch)

    def _candidates(self, problem: Problem) -> Sequence[Candidate]:
        return self._bench(problem).candidates


def _works(bench: GuardedBench, candidate: Candidate) -> bool:
    return bool(sound_samples(bench, candidate, None, must_check=True))


def _against(incumbent: Candidate, outcome: Outcome, bench: GuardedBench) -> Outcome:
    """A second search must not lose what the first one found, so that is timed too."""
    if any(each.candidate == incumbent for each in outcome.measurements):
        return outcome
    samples_us = sound_samples(bench, incumbent, outcome.latency_us, must_check=True)
    if samples_us and (latency_us := statistics.median(samples_us)) < (outcome.latency_us or 0):
        return replace(outcome, chosen=incumbent, latency_us=latency_us)
    return outcome
