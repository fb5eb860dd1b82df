"""Removes the part of a timing that comes from the runner's own dummy data.

The fused MoE runners of both hosts step through 16 random routings, one for each launch. At a few
tokens these differ by 4%, and by 50% under expert parallelism, alike for every tactic.
"""

import math
import statistics
from collections.abc import Sequence

PERIOD = 16
LAP = PERIOD + 3  # The last few show whether the first come round again.
NOTABLE_SD = 0.015
QUIET_LAPS = 3  # At the start, before giving up: one token always takes the same number of experts.


class Cycles:
    """For one op's buckets, in order. Once launches are alike, no more laps are timed."""

    def __init__(self) -> None:
        self._laps = 0
        self._is_notable = self._was_ever_notable = False

    def start_layer(self) -> None:
        """An op whose first layer showed no cycle has none."""
        if self._was_ever_notable:
            self._laps = 0

    @property
    def wants_lap(self) -> bool:
        return self._is_notable or self._laps < QUIET_LAPS

    def factors(self, latencies_us: Sequence[float], first_launch: int) -> list[float] | None:
        """From a lap of one tactic: how much longer each place in the cycle takes than the mean."""
        self._laps += 1
        if not all(0 < each < math.inf for each in latencies_us):
            return None
        mean_us = statistics.fmean(latencies_us[-PERIOD:])
        excess = [each / mean_us - 1 for each in latencies_us]
        variance = statistics.fmean(each**2 for each in excess[-PERIOD:])
        noise = statistics.median(
            (a - b) ** 2 for a, b in zip(excess, excess[PERIOD:], strict=False)
        )
        cyclic = max(variance - noise, 0.0)
        self._is_notable = cyclic > NOTABLE_SD**2
        self._was_ever_notable |= self._is_notable
        if not self._is_notable:
            return None
        by_place = {(first_launch + i) % PERIOD: each for i, each in enumerate(excess)}
        return [1 + by_place[place] * cyclic / variance for place in range(PERIOD)]


def mean_factor(factors: Sequence[float], first_launch: int, launches: int) -> float:
    return sum(factors[(first_launch + i) % PERIOD] for i in range(launches)) / launches
