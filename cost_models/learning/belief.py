"""What is believed about the log latencies of one problem's tactics, timing by timing."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from autotune_model.cost_models.arrays import Bools, Floats, Ints
from autotune_model.cost_models.learning.calibration import Calibration, Error
from autotune_model.cost_models.learning.gaussian_process import expected_gain
from autotune_model.tactics.candidate import Candidate

EARLIER_WEIGHT = 4.0  # Against this problem's surprises, earlier ones count as this many.
# The smallest token counts all time alike, and that must not breed confidence about larger ones.
LEAST_SURPRISE, MOST_SURPRISE = 0.6, 25.0
# An error this large, in standard deviations and in log latency, may be the timer's doing.
ODD_SDS, ODD_ERROR = 3.0, 0.15
CAUTION = 0.4  # An untimed pick is charged this many standard deviations.
CONTENDER_GAP = 0.2
FETCHED_AT_ONCE = 12  # Tactics' covariances with all the others.
MAX_RANK = 128  # Later timings speak only for their own tactic, which bounds the cost of each.
# Errors follow Student's t with 4 degrees of freedom, whose width is this share of its deviation.
T_WIDTH = math.sqrt(0.5)
T_90_PERCENT = 2.132 * T_WIDTH  # Standard deviations to each side that hold 90%.


class Expectations(NamedTuple):
    """Of each candidate, before any timing of its problem. Latencies are logarithms."""

    candidates: Sequence[Candidate]
    mean: Floats
    variance: Floats
    covariance_with: Callable[[Ints], Floats]
    level_sd: float  # Of this run's pace, which ``variance`` leaves out before its first timing.
    residual: Floats
    is_blind: Bools
    points: Floats  # [feature, candidate]
    log_factors: Floats  # [cost, family], as the earlier timings suggest.


class PaceChange(NamedTuple):
    """The GPU changed its pace during one problem."""

    earlier: set[int]  # The tactics that were timed before.
    factor: float  # On their latencies.


class _Suspicion(NamedTuple):
    """A timing so odd that the GPU may have changed its pace. The earlier leader will tell."""

    witness: int
    timings_before: int
    error: float


class Belief:
    """A Student's t process: a surprise moves the means and widens every uncertainty."""

    def __init__(self, expectations: Expectations, calibration: Calibration) -> None:
        self.expectations = expectations
        self.calibration = calibration
        self._covariances: dict[int, Floats] = {}
        self._explained = np.empty(
            (min(2 * len(expectations.mean), MAX_RANK), len(expectations.mean))
        )
        self._start()

    def _start(self) -> None:
        self.mean, self._variance = self.expectations.mean, self.expectations.variance
        self.timings: list[tuple[int, float]] = []
        self.errors: list[Error] = []
        self.scale = self.calibration.scale
        # Of the covariance, once the level is in question.
        self.added_factors: Floats | None = None
        self.unconfirmed: set[int] = set()  # Tactics to time again, after an odd timing.
        self._suspicion: _Suspicion | None = None
        self._latest: dict[int, float] = {}
        self._rank = 0
        self._gains: tuple[int, Floats] | None = None

    @property
    def sd(self) -> Floats:
        return np.sqrt(np.maximum(self._variance, 0) * self.scale)

    @property
    def initial_uncertainty(self) -> Floats:
        """The standard deviation before any timing, scaled so that recent intervals held."""
        sd = np.sqrt(np.maximum(self.expectations.variance, 1e-6))
        return sd * self.calibration.sds_to_hold_90_percent / T_90_PERCENT

    @property
    def cautious_mean(self) -> Floats:
        return self.mean + CAUTION * self.sd

    @property
    def disturbance(self) -> float:
        """The least gap between two timings of one tactic that the timer's noise cannot explain."""
        return self._odd(2 * self.calibration.noise_sd**2)

    def update(self, index: int, latency_us: float) -> PaceChange | None:
        """Of two timings of one tactic that are far apart, the slower was disturbed.

        Unless the tactics timed between them were off in the same way: then the pace has changed.
        """
        measured, earlier = math.log(latency_us), self._latest.get(index)
        if earlier is None:
            self._add(index, measured)
            return None
        suspicion, change, moved = self._suspicion, None, measured - earlier
        is_witness = suspicion is not None and suspicion.witness == index
        if abs(moved) < self.disturbance:
            self.calibration.add_repeat(moved)
            self._add(index, measured)
            if is_witness:
                self._suspicion = None
            elif suspicion and index in self.unconfirmed:
                self.unconfirmed.add(suspicion.witness)
        elif suspicion and is_witness and moved * suspicion.error > 0:
            before = self.timings[: suspicion.timings_before]
            change = PaceChange({number for number, _ in before}, math.exp(moved))
            since = self.timings[len(before) :]
            self._start_from([*((number, us + moved) for number, us in before), *since])
            self.unconfirmed.clear()
        elif moved < 0:
            sound = [timing for timing in self.timings if timing[0] != index]
            self._start_from([*sound, (index, measured)])
        self.unconfirmed.discard(index)
        return change

    def _start_from(self, timings: Sequence[tuple[int, float]]) -> None:
        unconfirmed = self.unconfirmed
        self._start()
        for timing in timings:
            self._add(*timing)
        self.unconfirmed &= unconfirmed
        self._suspicion = None

    def expected_gains(self, leader: int) -> Floats:
        """For each tactic, the mean amount by which it beats the leader."""
        if self._gains is None or self._gains[0] != leader:
            covariance = self._covariance_with(leader)
            apart = np.abs(self._variance - 2 * covariance + covariance[leader])
            ahead = self.mean[leader] - self.mean
            self._gains = leader, expected_gain(ahead, apart * self.scale + 1e-12)
        return self._gains[1]

    def _add(self, index: int, measured: float) -> None:
        error, noise = measured - float(self.mean[index]), self.calibration.noise_variance
        variance = max(float(self._variance[index]), 0) + noise
        if index not in self._latest:
            self._note_error(index, error, variance)
            variance = max(float(self._variance[index]), 0) + noise
        if self._rank < len(self._explained):
            explained = self._covariance_with(index) / math.sqrt(variance)
            self._explained[self._rank] = explained
            self._rank += 1
        else:
            explained = np.zeros(len(self.mean))
            explained[index] = (variance - noise) / math.sqrt(variance)
        self.mean = self.mean + explained * (error / math.sqrt(variance))
        self._variance = self._variance - explained * explained
        self.timings.append((index, measured))
        self._latest[index], self._gains = measured, None

    def _note_error(self, index: int, error: float, variance: float) -> None:
        was_contender = bool(self.mean[index] < self.mean.min() + CONTENDER_GAP)
        is_odd = abs(error) > self._odd(variance * self.scale)
        if is_odd and error > 0 and was_contender:
            self.unconfirmed.add(index)
        if is_odd and self.timings and not self._suspicion and (was_contender or error < 0):
            witness = min(self._latest, key=self._latest.__getitem__)
            self._suspicion = _Suspicion(witness, len(self.timings), error)
            if error < 0:  # A loss is timed again itself first.
                self.unconfirmed.add(witness)
        surprise = min(max(error**2 / variance, LEAST_SURPRISE), MOST_SURPRISE * self.scale)
        self.scale += (surprise - self.scale) / (EARLIER_WEIGHT + len(self._latest) + 1)
        if not self.timings and (is_odd or self.expectations.level_sd):
            self._question_the_level(index, error * is_odd)
            return
        first_error = error + self.mean[index] - self.expectations.mean[index]
        miss = abs(first_error) / math.sqrt(max(self.expectations.variance[index], 1e-6))
        self.errors.append(Error(abs(error), surprise, miss, was_contender))

    def _question_the_level(self, index: int, error: float) -> None:
        """The GPU may have changed its pace, or the order be wrong. The next timings will tell."""
        level = np.full(len(self.mean), math.hypot(error, self.expectations.level_sd))
        order = (self.mean - self.mean[index]).clip(0, max(error, 0))
        self.added_factors = np.array([level, order])
        self._variance = self._variance + level**2 + order**2

    def _odd(self, variance: float) -> float:
        return max(ODD_SDS * math.sqrt(variance), ODD_ERROR)

    def _covariance_with(self, index: int) -> Floats:
        if index not in self._covariances:
            # The likeliest to be timed next come along, as a few cost little more than one.
            hope = self.mean - self.sd
            hope[list(self._covariances)], hope[index] = math.inf, -math.inf
            count = min(FETCHED_AT_ONCE, len(hope))
            fetched = np.argpartition(hope, count - 1)[:count]
            rows = self.expectations.covariance_with(fetched)
            self._covariances.update(zip(fetched.tolist(), rows, strict=True))
        explained = self._explained[: self._rank]
        covariance: Floats = self._covariances[index] - explained[:, index] @ explained
        if self.added_factors is not None:
            covariance += self.added_factors[:, index] @ self.added_factors
        return covariance
