"""The steps that run a host's tactics on this rank. Every rank of a group takes the same steps."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch

from autotune_model.hosts import capture
from autotune_model.hosts.cycles import LAP, Cycles, mean_factor
from autotune_model.hosts.short_timer import ShortTimer
from autotune_model.hosts.sweep import Sweep
from autotune_model.tactics.kernel_launch import Signature


class FirstLaunch(NamedTuple):
    has_run: bool
    seconds: float
    kernels: Signature


class Launcher:
    """Tactics go by their position in the sweep. One that raises is inf, and its error is kept."""

    def __init__(self, sweep: Sweep, short_timer: Callable[[], ShortTimer], cycles: Cycles) -> None:
        self.errors: dict[int, Exception] = {}
        self._sweep = sweep
        self._short_timer = short_timer
        self._has_run: set[int] = set()
        self._cycles = cycles
        self._launches = 0  # Of this bucket so far, captured or run.
        self._in_graph: bool | None = None
        self._factors: list[float] | None = None
        # Several runners, or several copies of the inputs, would have cycles of their own.
        self._may_lap = cycles.wants_lap and not sweep.timer.is_cold
        self._may_lap &= sweep.entries[0].runner is sweep.entries[-1].runner

    def prepare(self, positions: Sequence[int], compiles: bool) -> None:
        self._sweep.prepare([self._sweep.entries[position] for position in positions], compiles)

    def first_launches(self, positions: Sequence[int], captures: bool) -> list[FirstLaunch]:
        found = []
        with self._sweep.timer.scope():
            for position in positions:
                began_s = time.perf_counter()
                has_run = self._warm_up(position)
                seconds = time.perf_counter() - began_s
                kernels = self._signature(position) if has_run and captures else ()
                found.append(FirstLaunch(has_run, seconds, kernels))
        return found

    def short_timings(
        self, positions: Sequence[int], launches: Sequence[int], expected_us: Sequence[float]
    ) -> list[float]:
        """In us, and nan where only the host's timer will do."""
        lap, self._may_lap = LAP * self._may_lap, False
        counts = [1] * lap + [*launches]
        timed = self._timed(
            [positions[0]] * lap + [*positions], counts, [expected_us[0]] * lap + [*expected_us]
        )
        if lap and timed[lap - 1][1] - timed[0][1] == lap - 1:
            self._factors = self._cycles.factors([us for us, _ in timed[:lap]], timed[0][1])
        return [
            us / mean_factor(self._factors, first, count) if self._factors else us
            for (us, first), count in zip(timed[lap:], launches, strict=True)
        ]

    def _timed(
        self, positions: Sequence[int], launches: Sequence[int], expected_us: Sequence[float]
    ) -> list[tuple[float, int]]:
        """Each one's latency, and the number of its first launch."""
        firsts = [0] * len(positions)

        def launch(group: int, copy: int) -> None:
            firsts[group] = self._launches - copy
            self._launch(positions[group], copy)

        if self._in_graph is None:  # For the whole bucket, whose timings must be comparable.
            self._in_graph = bool(self._short_timer().needs_graph(min(expected_us)))
        is_graph = self._in_graph
        with self._sweep.timer.scope():
            for position in positions if is_graph else ():
                self._warm_up(position)  # A first launch sets up what a capture may not.
            groups = [
                [partial(launch, group, copy) for copy in range(count)]
                for group, count in enumerate(launches)
            ]
            sound = set(positions) - self.errors.keys()
            try:
                latencies_us = self._short_timer().time_us(groups, expected_us, is_graph)
            finally:  # In a graph, the capture is to blame, and the host may do better.
                broken = sound & self.errors.keys() if is_graph else ()
                for position in broken:
                    del self.errors[position]
        return [
            (math.nan if broken else math.inf if position in self.errors else us, first)
            for position, us, first in zip(positions, latencies_us, firsts, strict=True)
        ]

    def host_timing(self, position: int) -> float:
        try:
            return 1e3 * self._sweep.timer.time_ms(self._sweep.entries[position])
        except Exception as error:
            self.errors[position] = error.with_traceback(None)  # Its frames hold the inputs.
            # As both hosts do, so that a pending CUDA error is not blamed on the next tactic.
            with suppress(Exception):
                torch.cuda.synchronize()
            return math.inf

    def _warm_up(self, position: int) -> bool:
        if position not in self._has_run:
            self._has_run.add(position)
            self._launch(position, -1)
        return position not in self.errors

    def _launch(self, position: int, copy: int) -> None:
        if position not in self.errors:
            try:
                self._call(position, copy)
            except Exception as error:  # Each library has its own classes.
                self.errors[position] = error.with_traceback(None)

    def _call(self, position: int, copy: int) -> None:
        self._launches += 1
        self._sweep.launch(self._sweep.entries[position], copy)

    def _signature(self, position: int) -> Signature:
        launch = partial(self._call, position, -1)
        if not (kernels := capture.signature_of(launch)):
            with suppress(Exception):  # It collects any error that a broken capture left pending.
                launch()
        return kernels
