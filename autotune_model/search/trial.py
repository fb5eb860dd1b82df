"""The state of one problem's search: what was timed, what failed, and which tactic leads."""

import logging
import math
import statistics
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Generic, NamedTuple, Protocol, TypeVar, cast

import numpy as np

from autotune_model.cost_models.arrays import Floats, Ints, numbered
from autotune_model.cost_models.general.belief import WalkBelief
from autotune_model.cost_models.learning.belief import Belief, PaceChange
from autotune_model.search.prices import Prices
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.errors import TacticFailedError

logger = logging.getLogger(__name__)

# With more noise than this, the model's view of a timed tactic is better than its own timing.
NOISY_SD = 0.01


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


class BatchBench(Protocol):
    """A bench that can also launch many tactics back to back, for little more than they take."""

    def cost_us(self, latency_us: Floats, launches: Floats) -> Floats:
        """What each timing would add to a batch."""

    def measure_batch(
        self, candidates: Sequence[Candidate], launches: Sequence[int], expected_us: Sequence[float]
    ) -> Sequence[float | TacticFailedError]:
        """The mean latency over each one's launches. ``expected_us`` is zero where unknown."""


class Request(NamedTuple):
    number: int  # Of the candidate.
    reason: str
    launches: int = 1  # Only a BatchBench heeds it.


class Timing(NamedTuple):
    number: int  # Of the candidate.
    samples_us: tuple[float, ...]
    predicted_us: float
    uncertainty: float
    reason: str


AnyBelief = TypeVar("AnyBelief", Belief, WalkBelief)


class Trial(Generic[AnyBelief]):
    """Candidates go by their position in the list."""

    def __init__(
        self, belief: AnyBelief, candidates: Sequence[Candidate], bench: Bench, prices: Prices
    ) -> None:
        self.belief: AnyBelief = belief
        self.prices = prices
        self.candidates = candidates
        self.timings: list[Timing] = []
        self.failures: dict[int, str] = {}
        self.is_working = np.ones(len(candidates), dtype=bool)
        self.needs_compile = ~np.array([bench.is_compiled(each) for each in candidates])
        self.latency_us = np.full(len(candidates), math.inf)  # Finite once timed.
        self.is_untimed = self.is_working.copy()  # And working.
        self.bench = bench
        self.batch_bench = cast(BatchBench, bench) if hasattr(bench, "measure_batch") else None
        _, self._compile_key = numbered([each.compile_key for each in candidates])
        self.compile_price = prices.of_compiles(self._compile_key)
        self._hinted: set[int] = set()
        self._samples_us: dict[int, list[Sequence[float]]] = {}  # Of each of its timings.
        self._best_us = math.inf

    @property
    def untimed(self) -> Ints:
        return np.flatnonzero(self.is_untimed)

    def standings(self) -> list[int]:
        """The timed tactics that work, best first. Within the noise, the runner's order decides."""
        timed = sorted(self._samples_us.keys() - self.failures.keys())
        if not timed:
            return []
        if isinstance(self.belief, WalkBelief):
            scores = self.belief.cautious_mean.take(timed).tolist()
        else:
            noise_sd = self.belief.calibration.noise_sd
            if noise_sd > NOISY_SD:
                scores = self.belief.mean.take(timed).tolist()
            else:
                scores = np.log(self.latency_us.take(timed)).tolist()
            tied = min(scores) + min(noise_sd, NOISY_SD) / 2
            scores = [score if score > tied else tied for score in scores]
        return [number for _, number in sorted(zip(scores, timed, strict=True))]

    def times_timed(self, number: int) -> int:
        return len(self._samples_us.get(number, ()))

    def compile_ahead(self, numbers: Ints) -> None:
        new = [i for i in numbers[self.needs_compile[numbers]].tolist() if i not in self._hinted]
        if new:
            self._hinted.update(new)
            self.bench.compile_ahead([self.candidates[number] for number in new])

    def measure(self, batch: Sequence[Request]) -> None:
        numbers = [request.number for request in batch]
        predicted_us = np.exp(self.belief.mean.take(numbers)).tolist()
        uncertainties = self.belief.sd.take(numbers).tolist()
        compiled = {self._compile_key[number] for number in numbers if self.needs_compile[number]}
        results: Iterable[Sequence[float] | TacticFailedError]
        if self.batch_bench:
            is_guess = isinstance(self.belief, WalkBelief) and self.belief.is_first
            latencies = self.batch_bench.measure_batch(
                [self.candidates[number] for number in numbers],
                [request.launches for request in batch],
                [0.0] * len(batch) if is_guess and not self.timings else predicted_us,
            )
            results = (each if isinstance(each, Exception) else [each] for each in latencies)
        else:
            results = map(self._samples, numbers)
        for request, result, *predicted in zip(
            batch, results, predicted_us, uncertainties, strict=True
        ):
            self._record(request, result, *predicted)
        if compiled:
            waiting = self._keys_to_compile()
            for key in compiled:
                self.needs_compile &= self._compile_key != key
            for number in np.flatnonzero(self.needs_compile).tolist() if self._hinted else ():
                self.needs_compile[number] = not self.bench.is_compiled(self.candidates[number])
            count = waiting - self._keys_to_compile()
            self.prices.compiles += count
            if count > len(compiled):  # A pool added others, and so uses the allowance up quickly.
                self.compile_price = self.prices.of_compiles(self._compile_key)

    def _keys_to_compile(self) -> int:
        return len(set(self._compile_key[self.needs_compile].tolist()))

    def _samples(self, number: int) -> Sequence[float] | TacticFailedError:
        if number in self.failures:
            return TacticFailedError(self.failures[number])
        best_us = self._best_us
        # A repeat is a finalist's, so it must not be cut short.
        may_stop_early = best_us < math.inf and math.isinf(self.latency_us[number])
        try:
            return self.bench.measure(self.candidates[number], best_us if may_stop_early else None)
        except TacticFailedError as error:
            return error

    def _record(
        self,
        request: Request,
        samples: Sequence[float] | TacticFailedError,
        predicted_us: float,
        uncertainty: float,
    ) -> None:
        number = request.number
        if isinstance(samples, TacticFailedError):
            return self._fail(number, str(samples))
        if not len(samples) or not all(0 < sample < math.inf for sample in samples):
            return self._fail(number, f"its timer gave {list(samples)}")
        self.timings.append(
            Timing(number, tuple(samples), predicted_us, uncertainty, request.reason)
        )
        latency_us = statistics.median(samples)
        taken: list[Sequence[float]] = self._samples_us.setdefault(number, [])
        taken.append(samples)
        self.latency_us[number] = self._undisturbed_us(taken) if len(taken) > 1 else latency_us
        self.is_untimed[number], self._best_us = False, min(self._best_us, latency_us)
        if isinstance(self.belief, WalkBelief):
            return self.belief.update(number, latency_us, request.launches)
        if change := self.belief.update(number, latency_us):
            self._change_pace(change, number)
        return None

    def _change_pace(self, change: PaceChange, witness: int) -> None:
        latest = self._samples_us[witness][-1]
        for number in change.earlier:
            taken = self._samples_us[number]
            taken[:] = [[us * change.factor for us in samples] for samples in taken]
            self.latency_us[number] = self._undisturbed_us(taken)
        self._samples_us[witness], self.latency_us[witness] = [latest], statistics.median(latest)
        self._best_us = float(self.latency_us.min(where=self.is_working, initial=math.inf))

    def _undisturbed_us(self, timings: Sequence[Sequence[float]]) -> float:
        if isinstance(self.belief, Belief):
            limit_us = min(map(statistics.median, timings)) * math.exp(self.belief.disturbance)
            timings = [each for each in timings if statistics.median(each) < limit_us]
        return statistics.median(chain.from_iterable(timings))

    def passes_check(self, number: int) -> bool:
        try:
            if not self.bench.check(self.candidates[number]):
                raise TacticFailedError("its result differs from the reference")
        except TacticFailedError as error:
            self._fail(number, str(error))
            return False
        return True

    def _fail(self, number: int, reason: str) -> None:
        logger.debug("%s failed: %s", self.candidates[number].tactic, reason)
        self.failures[number] = reason
        self.is_working[number] = self.is_untimed[number] = False
        self._best_us = float(self.latency_us.min(where=self.is_working, initial=math.inf))
