"""The state of one problem's search: what was timed, what failed, and which tactic leads."""

import logging
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from autotune_model.cost_models.arrays import Ints, numbered
from autotune_model.cost_models.learning.belief import Belief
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


class Timing(NamedTuple):
    number: int  # Of the candidate.
    samples_us: tuple[float, ...]
    predicted_us: float
    uncertainty: float
    reason: str


class Trial:
    """Candidates go by their position in the list."""

    def __init__(
        self, belief: Belief, candidates: Sequence[Candidate], bench: Bench, prices: Prices
    ) -> None:
        self.belief = belief
        self.prices = prices
        self.candidates = candidates
        self.timings: list[Timing] = []
        self.failures: dict[int, str] = {}
        self.is_working = np.ones(len(candidates), dtype=bool)
        self.needs_compile = ~np.array([bench.is_compiled(each) for each in candidates])
        self.latency_us = np.full(len(candidates), math.inf)  # Finite once timed.
        self._bench = bench
        keys, self._compile_key = numbered([each.compile_key for each in candidates])
        self.compile_price = prices.of_compiles(keys, self._compile_key)
        self._hinted: set[int] = set()

    @property
    def untimed(self) -> Ints:
        return np.flatnonzero(self.is_working & np.isinf(self.latency_us))

    def standings(self) -> Ints:
        """The timed tactics that work, best first. Within the noise, the runner's order decides."""
        timed = np.flatnonzero(self.is_working & np.isfinite(self.latency_us))
        noise_sd = self.belief.calibration.noise_sd
        score = self.belief.mean[timed] if noise_sd > NOISY_SD else np.log(self.latency_us[timed])
        tied = score.min(initial=math.inf) + min(noise_sd, NOISY_SD) / 2
        return timed[np.argsort(np.maximum(score, tied), kind="stable")]

    def times_timed(self, number: int) -> int:
        return sum(timing.number == number for timing in self.timings)

    def compile_ahead(self, numbers: Ints) -> None:
        new = [i for i in numbers[self.needs_compile[numbers]].tolist() if i not in self._hinted]
        if new:
            self._hinted.update(new)
            self._bench.compile_ahead([self.candidates[number] for number in new])

    def measure(self, number: int, reason: str) -> None:
        best_us = float(self.latency_us.min(where=self.is_working, initial=math.inf))
        # A repeat is a finalist's, so it must not be cut short.
        is_contest = best_us < math.inf and math.isinf(self.latency_us[number])
        try:
            samples = self._bench.measure(self.candidates[number], best_us if is_contest else None)
            if not len(samples) or not all(0 < sample < math.inf for sample in samples):
                raise TacticFailedError(f"its timer gave {list(samples)}")
        except TacticFailedError as error:
            self._fail(number, str(error))
            return
        predicted = math.exp(self.belief.mean[number]), float(self.belief.sd[number])
        self.timings.append(Timing(number, tuple(samples), *predicted, reason))
        self.latency_us[number] = statistics.median(
            sample for each in self.timings if each.number == number for sample in each.samples_us
        )
        self.needs_compile &= self._compile_key != self._compile_key[number]
        self.belief.update(number, statistics.median(samples))

    def passes_check(self, number: int) -> bool:
        try:
            if not self._bench.check(self.candidates[number]):
                raise TacticFailedError("its result differs from the reference")
        except TacticFailedError as error:
            self._fail(number, str(error))
            return False
        return True

    def _fail(self, number: int, reason: str) -> None:
        logger.debug("%s failed: %s", self.candidates[number].tactic, reason)
        self.failures[number] = reason
        self.is_working[number] = False
