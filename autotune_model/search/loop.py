"""The one search: time the tactic most worth timing, until no other is likely to win."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from autotune_model.cost_models.arrays import Floats, Ints
from autotune_model.cost_models.general.belief import WalkBelief
from autotune_model.cost_models.learning.belief import Belief
from autotune_model.cost_models.predictor import Predictor, has_roofline
from autotune_model.search.batches import BatchPlanner
from autotune_model.search.between_buckets import extra_buckets, hopeless_tactics
from autotune_model.search.prices import EFFORTS, THOROUGH, Effort, Prices
from autotune_model.search.trial import NOISY_SD, Bench, Request, Trial
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.errors import InputError, TacticFailedError
from autotune_model.tactics.measurement import Measurement
from autotune_model.tactics.problem import Problem, sizes_of

__all__ = ["EFFORTS", "Bench", "Effort", "Failure", "Outcome", "Search"]

COMPILE_AHEAD = 3
SHORTLIST = 4  # As many as hosts compile at once.
BATCH = 4  # Where more timings cost next to nothing.
BESIDE_SHARE = 0.5  # Of a timing, that such a one counts for.
SWEEP_LAUNCHES = 10
TIMING_US = 120.0
NEAR_TIE = 0.06
MAX_TIMINGS_OF_ONE_TACTIC = 3
PROBLEMS_PER_NOISE_CHECK = 24
_BESIDE = "it costs little beside another"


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
    # For each measurement, the prediction just before it.
    predicted_us: tuple[float, ...] = ()
    uncertainties: tuple[float, ...] = ()


class Search:
    """Tunes the problems of one warm-up, each teaching the predictor about the next.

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
        self._prices: dict[tuple[str, str], Prices] = defaultdict(lambda: Prices(effort))
        self._hopeless: dict[Problem, list[Candidate]] = {}
        self._budget_s = math.inf if budget_s is None else budget_s
        self._deadline_s: float | None = None
        self._max_timings = math.inf if max_timings is None else max_timings
        if effort == "predict":
            self._max_timings = 0

    def tune(self, problem: Problem, candidates: Sequence[Candidate], bench: Bench) -> Outcome:
        """Raises TacticFailedError only if every candidate fails."""
        trial, winner = self.run_trial(problem, candidates, bench)
        device_name, mode = self.predictor.device.name, self.predictor.timing_mode
        sound = [timing for timing in trial.timings if trial.is_working[timing.number]]
        latency_us = float(trial.latency_us[winner])
        return Outcome(
            problem,
            candidates[winner],
            latency_us if latency_us < math.inf else None,
            tuple(
                Measurement(device_name, problem, candidates[i], statistics.median(us), us, mode)
                for i, us, *_ in sound
            ),
            tuple(Failure(candidates[number], why) for number, why in trial.failures.items()),
            tuple(timing.predicted_us for timing in sound),
            tuple(timing.uncertainty for timing in sound),
        )

    def run_trial(
        self, problem: Problem, candidates: Sequence[Candidate], bench: Bench
    ) -> tuple[Trial[Any], int]:
        """What ``tune`` sums up: the finished trial, and the number of its winner."""
        if not candidates:
            raise TacticFailedError(f"there is no tactic for {sizes_of(problem)}")
        if self._deadline_s is None:
            self._deadline_s = time.monotonic() + self._budget_s
        prices = self._prices[problem.op, problem.dtype]
        trial: Trial[Any]
        if has_roofline(problem, candidates):
            trial = Trial(self.predictor.belief(problem, candidates), candidates, bench, prices)
            prices.open_problem(trial.belief)
            next_batch = partial(self._next_by_roofline, trial)
        else:
            belief = self.predictor.general.belief(problem, candidates)
            trial = Trial(belief, candidates, bench, prices)
            planner = BatchPlanner(trial, THOROUGH if self.effort == "thorough" else 1.0)
            next_batch = partial(self._next_by_likeness, trial, planner)
        if (width := getattr(bench, "compile_width", 0)) and self.effort != "exhaustive":
            from autotune_model.search.rounds import RoundPlanner, fitting

            fits = not problem.is_gemm or fitting(self.predictor.device, problem, candidates)
            generosity = THOROUGH if self.effort == "thorough" else 1.0
            rounds = RoundPlanner(trial, width, generosity, fits)
            next_batch = partial(lambda: rounds.next_batch(self._leader(trial)))
        while trial.is_working.any():
            if self.may_time(trial) and (batch := next_batch()):
                trial.measure(batch[: int(min(self._max_timings - len(trial.timings), len(batch)))])
            elif trial.passes_check(winner := self._leader(trial)):
                self._learn_from(problem, trial, winner)
                return trial, winner
        reasons = "; ".join(list(dict.fromkeys(trial.failures.values()))[:3])
        raise TacticFailedError(f"no tactic works for {sizes_of(problem)}: {reasons}")

    def extra_buckets(
        self, outcomes: Sequence[Outcome], candidates_of: Callable[[Problem], Sequence[Candidate]]
    ) -> list[Problem]:
        """Problems between one layer's tuned buckets, where a new tactic should win."""
        winners = {outcome.problem: outcome.chosen.tactic for outcome in outcomes}
        return extra_buckets(self.predictor, winners, candidates_of, self._hopeless)

    def may_time(self, trial: Trial[Any]) -> bool:
        return len(trial.timings) < self._max_timings and not self._is_late()

    def _learn_from(self, problem: Problem, trial: Trial[Any], winner: int) -> None:
        if isinstance(trial.belief, WalkBelief):
            trial.prices.problems += 1
            for number in trial.failures:
                trial.belief.forget(number)
            self.predictor.general.learn(problem, trial.belief)
            return
        is_blind = trial.belief.expectations.is_blind
        chosen_timings = sum(
            BESIDE_SHARE if timing.reason == _BESIDE else 1
            for timing in trial.timings
            if not is_blind[timing.number]
        )
        trial.prices.close_problem(chosen_timings)
        self._hopeless[problem] = hopeless_tactics(trial.belief, trial.candidates, winner)
        self.predictor.learn(problem, trial.belief, trial.is_working)

    def _is_late(self) -> bool:
        return self._deadline_s is not None and time.monotonic() >= self._deadline_s

    def _leader(self, trial: Trial[Any]) -> int:
        """The best timed tactic, or the best predicted while none is timed."""
        if standings := trial.standings():
            return standings[0]
        cost = trial.belief.cautious_mean
        if self._is_late():  # Any tactic that is ready comes first.
            cost = cost + 1e3 * trial.needs_compile
        elif self._max_timings and self.effort != "exhaustive":
            # The surer a prediction, the likelier its favourite is compiled sooner or later.
            cost = cost + trial.prices.residual * trial.compile_price * trial.needs_compile
        return int(np.where(trial.is_working, cost, math.inf).argmin())

    def _next_by_likeness(self, trial: Trial[WalkBelief], planner: BatchPlanner) -> list[Request]:
        if self.effort == "exhaustive":
            trial.compile_ahead(trial.untimed)
            return [
                Request(i, "every tactic is timed", SWEEP_LAUNCHES) for i in trial.untimed.tolist()
            ]
        leader = self._leader(trial)
        batch = planner.next_batch(leader)
        if batch and trial.needs_compile[last := batch[-1].number]:
            trial.compile_ahead(self._shortlist(trial, last, trial.belief.expected_gains(leader)))
        return batch

    def _next_by_roofline(self, trial: Trial[Belief]) -> list[Request]:
        if (step := self._next_timing(trial)) is None:
            return []
        launches = 1
        if trial.batch_bench:
            # One count for all of a problem's tactics, which then share the fixed cost equally.
            least_us = (
                trial.timings[0].predicted_us
                if trial.timings
                else math.exp(trial.belief.mean.min())
            )
            launches = min(max(round(TIMING_US / least_us), 2), SWEEP_LAUNCHES)
        batch = [Request(*step, launches)]
        if trial.batch_bench:
            gains = trial.belief.expected_gains(self._leader(trial))
            if trial.needs_compile[step[0]]:
                trial.compile_ahead(self._shortlist(trial, step[0], gains))
            wanted = self._worth_timing(trial, gains)
            beside = wanted[~trial.needs_compile[wanted] & (wanted != step[0])]
            count = len(beside) if self.effort == "exhaustive" else BATCH - 1
            batch += [Request(number, _BESIDE, launches) for number in beside[:count].tolist()]
        return batch

    def _shortlist(self, trial: Trial[Any], first: int, gains: Floats) -> Ints:
        """With the likeliest of other kernels, which a pool compiles in the same time."""
        others = np.flatnonzero(trial.needs_compile & trial.is_working)
        ranked = [first, *others[np.argsort(-gains[others], kind="stable")].tolist()]
        best_of_key: dict[str | None, int] = {}
        for number in ranked:
            best_of_key.setdefault(trial.candidates[number].compile_key, number)
        return np.array(list(best_of_key.values())[:SHORTLIST])

    def _next_timing(self, trial: Trial[Belief]) -> tuple[int, str] | None:
        is_exhaustive = self.effort == "exhaustive"
        if not (is_exhaustive and len(trial.untimed)):
            for number in trial.belief.unconfirmed - trial.failures.keys():
                return number, "to confirm a surprise"
        leader = self._leader(trial)
        is_first = math.isinf(trial.latency_us[leader])
        if is_first and not trial.needs_compile[leader]:
            return leader, "the best prediction"
        gains = trial.belief.expected_gains(leader)
        wanted = self._worth_timing(trial, gains)
        ahead = wanted if is_exhaustive else wanted[:COMPILE_AHEAD]
        if is_first:
            trial.compile_ahead(np.append(leader, ahead[ahead != leader]))
            return leader, "the best prediction"
        if not len(wanted):
            return None if is_exhaustive else self._repeat(trial, gains)
        trial.compile_ahead(ahead)
        number = int(wanted[0])
        if trial.belief.expectations.is_blind[number]:
            return number, "nothing is known of it"
        return number, f"expected to gain {gains[number]:.2%}"

    def _worth_timing(self, trial: Trial[Belief], gains: Floats) -> Ints:
        """The untimed tactics that should repay their timing and compile, the best first."""
        wanted, profit = trial.is_untimed, gains
        if self.effort != "exhaustive":
            profit = gains - trial.compile_price * trial.needs_compile
            is_blind = trial.belief.expectations.is_blind
            wanted = wanted & ((profit > trial.prices.of_timing) | is_blind)
        (numbers,) = wanted.nonzero()
        return numbers[(-profit[numbers]).argsort(kind="stable")]

    def _repeat(self, trial: Trial[Belief], gains: Floats) -> tuple[int, str] | None:
        """Repeats settle ties under a noisy timer, and now and then test whether it is one."""
        finalists = trial.standings()[:2]
        if len(finalists) < 2:
            return None
        calibration = trial.belief.calibration
        number = min(finalists, key=trial.times_timed)
        times_timed = trial.times_timed(number)
        is_unsettled = (
            calibration.noise_sd > NOISY_SD and gains[finalists[1]] > trial.prices.of_timing
        )
        if is_unsettled and times_timed < MAX_TIMINGS_OF_ONE_TACTIC:
            return number, "to settle a tie"
        is_due = calibration.repeats < 3 + trial.prices.problems // PROBLEMS_PER_NOISE_CHECK
        leader_us, second_us = trial.latency_us[finalists]
        if is_due and times_timed == 1 and second_us < leader_us * (1 + NEAR_TIE):
            return number, "to measure the timer's noise"
        return None
