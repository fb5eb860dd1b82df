"""Timings taken with a host's own timer, kept until the host's sweep asks for them."""

import math
import statistics
from collections.abc import Callable
from contextlib import suppress

import torch


class HostTimer:
    """Tactics go by their position in the list that is being tuned."""

    def __init__(self, time_ms: Callable[[int], float]) -> None:
        self._time_ms = time_ms
        self._errors: dict[int, Exception] = {}
        self.samples_ms: dict[int, list[float]] = {}

    def take(self, position: int) -> float:
        """One more timing, which is inf if the tactic fails."""
        try:
            sample_ms = self._time_ms(position)
        except Exception as error:
            self._errors[position] = error
            sample_ms = math.inf
            # As both hosts do, so that a pending CUDA error is not blamed on the next tactic.
            with suppress(Exception):
                torch.cuda.synchronize()
        self.samples_ms.setdefault(position, []).append(sample_ms)
        return sample_ms

    def latency_ms(self, position: int) -> float:
        """inf if the tactic was never timed, or ever failed."""
        samples = self.samples_ms.get(position, [math.inf])
        return statistics.median(samples) if all(map(math.isfinite, samples)) else math.inf

    def report(self, position: int) -> float:
        """What the host's timer would have done: a tactic that failed raises its error again."""
        if position in self._errors:
            raise self._errors.pop(position)
        return self.latency_ms(position)
