"""Chooses batches of timings for tactics that have no roofline, pricing each by its seconds."""

import math

import numpy as np

from autotune_model.cost_models.arrays import Floats
from autotune_model.cost_models.general.belief import LEAST_NOISE_SD, WalkBelief
from autotune_model.search.trial import BatchBench, Request, Trial

REFERENCE_US = 300.0
LEAST_TIMING_US = 60.0  # The events around a timing take 2.5 us, and part its launches.
ROUND_US = 500.0  # To plan a batch, and wait for it.
MAX_LAUNCHES = 16
MAX_BATCH = 10
MAX_REQUESTS_OF_ONE_TACTIC = 4
MAX_FIRST_SWEEP = 128  # Tactics. A layer's first bucket is its cheapest, and shows them all.
ANCHOR_TIMINGS = 3  # They show how noisy the timer is here.
SECOND_CHANCE = math.log(4)  # A first timing may have been disturbed by up to this.


class BatchPlanner:
    """For one problem. ``generosity`` divides the price of a timing."""

    def __init__(self, trial: Trial[WalkBelief], generosity: float) -> None:
        self._trial = trial
        self._belief = trial.belief
        self._generosity = generosity
        self._bench = trial.bench if isinstance(trial.bench, BatchBench) else None
        self._requests = np.zeros(len(trial.candidates))
        self._openings = [self._anchor, self._first_sweep, self._second_sweep]

    def next_batch(self, leader: int) -> list[Request]:
        batch: list[Request] = []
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
        count = ANCHOR_TIMINGS if self._is_noisy else 1
        return [Request(leader, "the best prediction", launches)] * count

    def _first_sweep(self, leader: int) -> list[Request]:
        trial = self._trial
        ready = trial.untimed[~trial.needs_compile[trial.untimed]]
        if self._belief.is_informed or len(ready) > MAX_FIRST_SWEEP:
            return []
        return [Request(number, "nothing is known of it") for number in ready.tolist()]

    def _second_sweep(self, leader: int) -> list[Request]:
        """Or one disturbed timing would hide a tactic from all later buckets."""
        if self._belief.is_informed or not self._is_noisy or self._bench is None:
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
        """Each pick is taken as made, so that the next asks something else."""
        trial, belief = self._trial, self._belief
        floor = belief.floor
        log_us = np.maximum(belief.mean, floor)
        ahead = belief.mean[leader] - log_us
        is_open = trial.is_working & (self._requests < MAX_REQUESTS_OF_ONE_TACTIC)
        may_repeat_leader = self._is_noisy and is_open[leader]
        if not self._is_noisy:
            is_open &= np.isinf(trial.latency_us)
        is_open[leader] = False
        constants, is_untimed = belief.constants, np.isinf(trial.latency_us)
        may_win = floor < belief.mean[leader]
        # Any tactic may leap ahead, as when a tile is filled at last.
        leap_gain = constants.leap_gain * abs(belief.e_folds) * is_untimed
        leap_gain *= np.exp(np.minimum(ahead, 0) / constants.leap_size)
        unexplored = 1 - belief.likeness_with(list(belief.timings))
        certain_gain = np.maximum(ahead, 0) * is_untimed
        latency_us, least_launches = np.exp(log_us), self._least_launches(leader)
        price_per_us = self._price_per_us(latency_us, leader)
        compile_price = trial.compile_price * trial.needs_compile
        variance, with_leader = belief.variance.copy(), belief.covariance_with(leader)
        told = np.zeros((MAX_BATCH, len(variance)))  # A row for each pick.
        batch: list[Request] = []
        profit = 0.0
        for row in told:
            own, leaders = variance - with_leader, variance[leader] - with_leader
            apart = np.maximum(own + leaders, 1e-10)
            launches = self._launches(apart, least_launches)
            noise = belief.noise_variance(launches)
            learnt = own**2 / (variance + noise)
            if may_repeat_leader:
                learnt += leaders**2 / (variance[leader] + noise)
            gains = belief.gain_from_learning(ahead, np.minimum(learnt, apart)) * may_win
            gains += certain_gain + leap_gain * unexplored
            prices = price_per_us * self._cost_us(latency_us, launches) + compile_price
            returns = gains * is_open / prices
            number = rival = int(returns.argmax())
            if returns[rival] < 1:
                break
            profit += gains[rival] - prices[rival]
            if may_repeat_leader and leaders[rival] > own[rival]:
                number = leader
            elif not self._is_noisy:
                is_open[number] = False
            reason = f"expected to gain {gains[rival]:.2%}"
            batch.append(Request(number, reason, int(launches[rival])))
            if trial.needs_compile[number]:
                break  # Its result is known long before another compile would end.
            covariance = belief.covariance_with(number) - told[:, number] @ told
            row += covariance / math.sqrt(max(covariance[number], 0) + noise[rival])
            variance -= row**2
            with_leader -= row * row[leader]
            certain_gain[:] = 0
            np.minimum(unexplored, 1 - belief.likeness_with([number]), out=unexplored)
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
