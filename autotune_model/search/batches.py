"""Chooses batches of timings for tactics that have no roofline, pricing each by its seconds."""

import math
from typing import Any

import numpy as np

from autotune_model.cost_models.arrays import Floats
from autotune_model.cost_models.general.belief import LEAST_NOISE_SD, SLOW_OUTLIER, WalkBelief
from autotune_model.search.large_space import SpaceExplorer
from autotune_model.search.trial import Request, Trial

REFERENCE_US = 300.0
LEAST_TIMING_US = 60.0  # The events around a timing take 2.5 us, and part its launches.
ROUND_US = 500.0  # To plan a batch, and wait for it.
MAX_LAUNCHES = 16
MAX_BATCH, MAX_RIVALS = 12, 32
MAX_REQUESTS_OF_ONE_TACTIC = 4
MAX_FIRST_SWEEP = 128  # Tactics. A layer's first bucket is its cheapest, and shows them all.
LARGE_SPACE = 512
ANCHOR_TIMINGS = 3  # They show how noisy the timer is here.
SECOND_CHANCE = math.log(3.5)  # A first timing may have been disturbed by up to this.


class BatchPlanner:
    """For one problem. ``generosity`` divides the price of a timing."""

    def __init__(self, trial: Trial[WalkBelief], generosity: float) -> None:
        self._trial = trial
        self._belief = trial.belief
        self._generosity = generosity
        self._bench = trial.batch_bench
        self._requests = np.zeros(len(trial.candidates))
        self._openings = [self._anchor, self._first_sweep, self._second_sweep]
        belief, self._explorer = trial.belief, None
        if len(trial.candidates) > LARGE_SPACE and not (belief.is_informed or belief.is_sum):
            self._explorer = SpaceExplorer(trial, generosity)

    def next_batch(self, leader: int) -> list[Request]:
        batch = self._explorer.next_batch() if self._explorer else []
        while not batch and (self._openings or not self._belief.timings):
            batch = (self._openings.pop(0) if self._openings else self._anchor)(leader)
        batch = batch or self._most_profitable(leader)
        for request in batch:
            self._requests[request.number] += 1
        return batch

    @property
    def _is_noisy(self) -> bool:
        return self._belief.launch_noise_sd > LEAST_NOISE_SD

    def _anchor(self, leader: int) -> list[Request]:
        """The last winner shows how much longer this bucket takes."""
        launches = 1 if self._belief.is_first else self._least_launches(leader)
        is_short = self._belief.is_first or self._belief.mean[leader] < math.log(REFERENCE_US / 2)
        count = (ANCHOR_TIMINGS if is_short else 2) if self._is_noisy else 1
        return [Request(leader, "the best prediction", launches)] * count

    def _first_sweep(self, leader: int) -> list[Request]:
        trial = self._trial
        if self._belief.is_informed:
            return []
        ready = trial.untimed[~trial.needs_compile[trial.untimed]]
        if self._belief.is_sum and len(ready):
            ready = self._belief.spanning(ready)
        elif len(ready) > MAX_FIRST_SWEEP:
            ready = ready[:0]
        # Nothing else would tell of a backend whose tactics all need compiling.
        unmet = {trial.candidates[number].backend: number for number in trial.untimed.tolist()}
        for number in (*ready.tolist(), *self._belief.timings):
            unmet.pop(trial.candidates[number].backend, None)
        numbers = [*ready.tolist(), *unmet.values()]
        return [Request(number, "nothing is known of it") for number in numbers]

    def _second_sweep(self, leader: int) -> list[Request]:
        """Or one disturbed timing would hide a tactic from all later buckets."""
        if self._belief.is_informed or self._explorer or not (self._is_noisy and self._bench):
            return []
        behind = np.log(self._trial.latency_us / self._trial.latency_us[leader])
        launches = self._least_launches(leader)
        close = np.flatnonzero((behind < SECOND_CHANCE) & self._trial.is_working)
        return [
            Request(number, "to confirm its first timing", launches) for number in close.tolist()
        ]

    def _least_launches(self, leader: int) -> int:
        if self._bench is None:
            return 1
        return min(
            max(round(LEAST_TIMING_US / math.exp(self._belief.mean[leader])), 1), MAX_LAUNCHES
        )

    def _most_profitable(self, leader: int) -> list[Request]:
        """Best first. Each pick is taken as made, so that one that it would settle is left out."""
        trial, belief, constants = self._trial, self._belief, self._belief.constants
        floor, is_untimed = belief.floor, np.isinf(trial.latency_us)
        log_us = np.maximum(belief.mean, floor)
        ahead, may_win = belief.mean[leader] - log_us, floor < belief.mean[leader]
        is_open = trial.is_working & (self._requests < MAX_REQUESTS_OF_ONE_TACTIC)
        may_repeat_leader = bool(self._is_noisy and is_open[leader])
        is_open &= is_untimed | self._is_noisy
        is_open[leader] = False
        if self._explorer:  # It has had its say, and only ties are left to settle.
            is_open &= ~is_untimed & (ahead > -SLOW_OUTLIER)
        # Any tactic may leap ahead, as when a tile is filled at last.
        leap = constants.leap_gain * abs(belief.e_folds) * is_untimed
        leap *= np.exp(np.minimum(ahead, 0) / constants.leap_size)
        unexplored = belief.unexplored
        variance, with_leader = belief.variance, belief.covariance([leader])[0]
        apart = np.maximum(variance + variance[leader] - 2 * with_leader, 1e-10)
        launches = self._launches(apart, self._least_launches(leader))
        noise = belief.noise_variance(launches)
        latency_us = np.exp(log_us)
        price_per_us = self._price_per_us(latency_us, leader)
        prices = price_per_us * self._cost_us(latency_us, launches)
        prices += trial.compile_price * trial.needs_compile

        def learnt(own: Any, shared: Any, leaders: Any, noise: Any, ahead: Any) -> Any:
            """The gain from timing a rival, or the leader beside it. Of numbers or of arrays."""
            moved = (own - shared) ** 2 / (own + noise)
            moved += may_repeat_leader * (leaders - shared) ** 2 / (leaders + noise)
            return belief.gain_from_learning(ahead, moved)

        gains = learnt(variance, with_leader, variance[leader], noise, ahead) * may_win
        certain = np.maximum(ahead, 0) * is_untimed
        returns = (gains + certain + leap * unexplored) * is_open / prices
        rivals = np.argsort(-returns)[: min(np.count_nonzero(returns >= 1), MAX_RIVALS)]
        if not len(rivals):
            return []
        numbers = [leader, *rivals.tolist()]
        covariance, alike = (
            belief.covariance(numbers)[:, numbers],
            belief.likeness(numbers)[:, numbers],
        )
        unexplored = unexplored[numbers]
        columns = np.array([ahead, may_win, certain, leap, noise, launches, prices])[:, rivals]
        batch: list[Request] = []
        profit = 0.0
        for place, column in enumerate(columns.T.tolist(), start=1):
            lead, can_win, sure_gain, leap_gain, its_noise, its_launches, price = column
            for _ in range(2):  # The leader first, if the gap's uncertainty is mostly its own.
                own, shared, leaders = (
                    covariance.item(*at) for at in ((place, place), (0, place), (0, 0))
                )
                gain = learnt(max(own, 0), shared, max(leaders, 0), its_noise, lead) * can_win
                gain += sure_gain * (not batch) + leap_gain * unexplored.item(place)
                if gain < price:
                    break
                profit += gain - price
                chosen = 0 if may_repeat_leader and leaders > own and can_win else place
                reason = f"expected to gain {gain:.2%}"
                batch.append(Request(numbers[chosen], reason, int(its_launches)))
                row = covariance[chosen]
                covariance = covariance - row[:, None] * (row / (max(row[chosen], 0) + its_noise))
                unexplored = np.minimum(unexplored, 1 - alike[chosen])
                if chosen:
                    break
            # After a compile, its result is known long before another would end.
            if len(batch) >= MAX_BATCH or (batch and trial.needs_compile[batch[-1].number]):
                break
        return batch if self._bench is None or profit > ROUND_US * price_per_us else []

    def _launches(self, apart: Floats, least: int) -> Floats:
        """Enough for the noise to be no larger than what is to be found out."""
        if self._bench is None:
            return np.ones(len(apart))
        wanted = np.rint(
            self._belief.constants.launch_factor * self._belief.launch_noise_sd**2 / apart
        )
        launches: Floats = np.minimum(np.maximum(wanted, least), MAX_LAUNCHES)
        return launches

    def _cost_us(self, latency_us: Floats, launches: Floats) -> Floats:
        return self._bench.cost_us(latency_us, launches) if self._bench else latency_us

    def _price_per_us(self, latency_us: Floats, leader: int) -> float:
        constants = self._belief.constants
        slowness = latency_us[leader] / REFERENCE_US
        price = constants.live_price if self._bench else constants.price
        exponent = constants.live_exponent if self._bench else constants.price_exponent
        if not self._bench:
            slowness *= (latency_us.mean() / latency_us[leader] / 2) ** constants.spread_exponent
        return float(price / self._generosity / REFERENCE_US / slowness**exponent)
