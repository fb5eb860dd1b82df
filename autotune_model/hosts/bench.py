"""The search's view of a host's sweep."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from autotune_model.hosts.launcher import FirstLaunch
from autotune_model.hosts.ranks import Ranks
from autotune_model.hosts.sweep import Sweep
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.errors import TacticFailedError

COMPILE_S = 0.1  # Loading a kernel that is on disk takes less.
QUICK_ROUNDS = 2  # After so many with nothing to compile, the rest are taken to be on disk too.


class StepAsideError(Exception):
    """The host must sweep this op itself, for the reason given."""


@dataclass
class Compiles:
    """What an op's runners have compiled in this process. Only a clock can tell."""

    ready: set[str | None] = field(default_factory=lambda: {None})
    count: int = 0
    rounds: int = 0
    seconds: float = 0.0
    quick_rounds: int = 0  # In a row.


class SweepRun:
    """Runs one sweep's tactics, by position, and keeps their timings for the host."""

    def __init__(
        self,
        sweep: Sweep,
        ranks: Ranks,
        compiles: Compiles,
        has_short_timer: bool,
        is_nested: Callable[[], bool],
    ) -> None:
        self.sweep = sweep
        self.compiles = compiles
        self.has_short_timer = has_short_timer
        self.samples_us: dict[int, list[float]] = {}
        self.timings = 0
        self._ranks = ranks
        self._is_nested = is_nested
        self._prepared: set[int] = set()

    def latency_us(self, position: int) -> float:
        """inf if the tactic was never timed, or ever failed."""
        samples = self.samples_us.get(position, [math.inf])
        return statistics.median(samples) if math.inf not in samples else math.inf

    def prepare(self, positions: Sequence[int], compiles: bool = False) -> None:
        if new := [each for each in dict.fromkeys(positions) if each not in self._prepared]:
            self._prepared.update(new)
            if not self._step("prepare", new, compiles):
                raise StepAsideError("its runner failed to prepare")

    def first_launches(self, positions: Sequence[int], captures: bool) -> list[FirstLaunch]:
        self.prepare(positions)
        by_rank = self._step("first_launches", positions, captures)
        if not by_rank:
            raise RuntimeError("a first launch could not be made")
        found = []
        for position, own, *others in zip(positions, *by_rank, strict=True):
            found.append(own._replace(has_run=all(each.has_run for each in (own, *others))))
            if not found[-1].has_run:
                self.samples_us[position] = [math.inf]
        return found

    def compile(self, keys: Mapping[int, str | None]) -> None:
        """At once, where the runner has a pool."""
        began_s, positions = time.perf_counter(), list(keys)
        self.prepare(positions, compiles=True)
        in_pool = time.perf_counter() - began_s > COMPILE_S
        launches = self.first_launches(positions, captures=False)
        count = sum(in_pool or each.seconds > COMPILE_S for each in launches)
        compiles = self.compiles
        compiles.ready.update(keys.values())
        compiles.count += count
        compiles.rounds += 1 if in_pool else count
        compiles.seconds += (time.perf_counter() - began_s) * bool(count)
        compiles.quick_rounds = 0 if count else compiles.quick_rounds + 1

    def time_us(
        self, positions: Sequence[int], launches: Sequence[int], expected_us: Sequence[float]
    ) -> list[float]:
        """The mean over ranks, by our timer where it can run."""
        self.prepare(positions)
        by_rank = []
        if self.has_short_timer:
            by_rank = self._step("short_timings", positions, launches, expected_us)
        latencies_us = [sum(each) / len(each) for each in zip(*by_rank, strict=True)]
        if not by_rank or any(map(math.isnan, latencies_us)):
            # Two timers' results cannot be compared, so the batch is timed again.
            self.has_short_timer = False
            return [self.host_time_us(position) for position in positions]
        self.timings += len(positions)
        for position, latency_us in zip(positions, latencies_us, strict=True):
            self.samples_us.setdefault(position, []).append(latency_us)
        return latencies_us

    def host_time_us(self, position: int) -> float:
        self.prepare([position])
        self.timings += 1
        latency_us: float = max(self._step("host_timing", position), default=math.inf)
        self.samples_us.setdefault(position, []).append(latency_us)
        return latency_us

    def _step(self, step: str, *arguments: object) -> list[Any]:
        results = self._ranks.run(step, *arguments)
        if self._is_nested():
            raise StepAsideError("it tunes other ops inside it")
        return results


class HostBench:
    """Some of a sweep's tactics, under the host's own timer."""

    def __init__(self, run: SweepRun, candidates: Mapping[int, Candidate]) -> None:
        self._run = run
        self._positions = {id(each): position for position, each in candidates.items()}
        self._hinted: list[Candidate] = []

    def is_compiled(self, candidate: Candidate) -> bool:
        compiles = self._run.compiles
        return candidate.compile_key in compiles.ready or compiles.quick_rounds >= QUICK_ROUNDS

    def compile_ahead(self, candidates: Sequence[Candidate]) -> None:
        """Hosts compile in the foreground, so these wait for one that is sure to be timed."""
        self._hinted = list(dict.fromkeys([*candidates, *self._hinted]))

    def measure(self, candidate: Candidate, best_us: float | None) -> Sequence[float]:
        self._compile([candidate])
        latency_us = self._run.host_time_us(self._positions[id(candidate)])
        if not 0 < latency_us < math.inf:
            raise TacticFailedError("the host could not time it")
        return (latency_us,)

    def check(self, candidate: Candidate) -> bool:
        """A host answers for its own kernels' results, but its cache takes only measured times."""
        if self._positions[id(candidate)] not in self._run.samples_us:
            self.measure(candidate, None)
        return True

    def _compile(self, candidates: Sequence[Candidate]) -> None:
        ready, workers = self._run.compiles.ready, self._run.sweep.compile_workers
        wanted = {each.compile_key: each for each in candidates if each.compile_key not in ready}
        if wanted:
            for each in self._hinted:
                if len(wanted) % workers and each.compile_key not in ready:
                    wanted.setdefault(each.compile_key, each)
            self._run.compile({self._positions[id(each)]: key for key, each in wanted.items()})


class ShortBench(HostBench):
    """The same under our timer, which takes batches."""

    def __init__(
        self, run: SweepRun, candidates: Mapping[int, Candidate], cost_us: Callable[[Any, Any], Any]
    ) -> None:
        super().__init__(run, candidates)
        self.cost_us = cost_us

    def measure_batch(
        self, candidates: Sequence[Candidate], launches: Sequence[int], expected_us: Sequence[float]
    ) -> list[float | TacticFailedError]:
        self._compile(candidates)
        positions = [self._positions[id(each)] for each in candidates]
        return [
            us if 0 < us < math.inf else TacticFailedError("it could not be timed")
            for us in self._run.time_us(positions, launches, expected_us)
        ]
