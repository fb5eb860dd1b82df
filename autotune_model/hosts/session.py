"""Our search inside one host: what it has learnt, what it has saved, and whether it has failed."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from autotune_model.tactics import settings
from autotune_model.tactics.candidate import Candidate, TimingMode
from autotune_model.tactics.device import Device
from autotune_model.tactics.errors import InputError, TacticFailedError
from autotune_model.tactics.measurement import Measurement
from autotune_model.tactics.problem import Problem

# numpy and pyarrow are imported only when there is something to tune. So a start from a warm
# cache pays nothing, and a rank on which they are broken still takes its part in collectives.
if TYPE_CHECKING:
    from autotune_model.search import Effort, Search

logger = logging.getLogger(__package__)


@dataclass(frozen=True, slots=True)
class Profile:
    """What a host is about to sweep: one bucket of one layer."""

    problem: Problem
    candidates: Sequence[Candidate]
    device: Device
    timing_mode: TimingMode
    # Whether the kernels at a position are on disk, although this process has yet to run them.
    is_prebuilt: Callable[[int], bool] = lambda position: False


@dataclass
class _Tally:
    problems: int = 0
    tactics: int = 0
    timings: int = 0
    compiled: set[str | None] = field(default_factory=set)
    uncompiled: set[str | None] = field(default_factory=set)
    measurements: list[Measurement] = field(default_factory=list)


class Session:
    def __init__(self) -> None:
        self.has_failed = False
        self._searches: dict[tuple[Device, TimingMode, Effort], Search] = {}
        self._ready: set[str | None] = {None}  # Compile keys.
        self._tally = _Tally()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """An error of ours costs one warning, and leaves all later tuning to the host."""
        try:
            yield
        except Exception as error:
            if not self.has_failed:
                logger.warning(
                    "autotune-model is standing aside, and the host will time every tactic: %s: %s",
                    type(error).__name__,
                    error,
                    exc_info=logger.isEnabledFor(logging.DEBUG),
                )
            self.has_failed = True

    def tune(self, profile: Profile, time_ms: Callable[[int], float]) -> int | None:
        """The winner's position, or None if all failed. ``time_ms`` gives inf for a failure."""
        search = self._search(profile.device, profile.timing_mode)
        positions = {each.compile_key: i for i, each in enumerate(profile.candidates)}
        unready = positions.keys() - self._ready
        self._ready |= {key for key in unready if profile.is_prebuilt(positions[key])}
        bench = _HostBench(profile.candidates, time_ms, self._ready, self._tally)
        try:
            outcome = search.tune(profile.problem, profile.candidates, bench)
        except TacticFailedError:
            return None
        self._tally.problems += 1
        self._tally.tactics += len(profile.candidates)
        self._tally.uncompiled |= {each.compile_key for each in profile.candidates} - self._ready
        self._tally.measurements += outcome.measurements
        return bench.position(outcome.chosen)

    def finish(self) -> None:
        """Say what was saved since the last call, and keep the timings for the next model."""
        tally, self._tally = self._tally, _Tally()
        if not tally.problems or self.has_failed:
            return
        from autotune_model.cost_models.timing_store import TimingStore

        logger.info(
            "autotune-model tuned %d problems with %d timings and %d compiles, "
            "saving %d timings and %d compiles",
            tally.problems,
            tally.timings,
            len(tally.compiled),
            max(0, tally.tactics - tally.timings),
            len(tally.uncompiled - self._ready),
        )
        for name in {each.device_name for each in tally.measurements}:
            rows = [each for each in tally.measurements if each.device_name == name]
            TimingStore(settings.timings_dir(), name).append(rows)

    def _search(self, device: Device, mode: TimingMode) -> "Search":
        from autotune_model.cost_models.predictor import Predictor
        from autotune_model.cost_models.tables import shipped_tables
        from autotune_model.cost_models.timing_store import TimingStore
        from autotune_model.search import Search

        effort = effort_named(settings.host_switch())
        if (device, mode, effort) not in self._searches:
            stored = TimingStore(settings.timings_dir(), device.name).tables()
            predictor = Predictor(device, [*shipped_tables(device.name), *stored], mode)
            self._searches[device, mode, effort] = Search(predictor, effort)
        return self._searches[device, mode, effort]


def effort_named(switch: str) -> "Effort":
    from autotune_model.search import EFFORTS

    name: Any = "default" if switch in ("1", "true", "yes", "on") else switch
    if name not in EFFORTS:
        raise InputError(
            f"{settings.HOST_SWITCH} must be 0, 1 or one of {', '.join(EFFORTS)}, not {switch!r}"
        )
    return EFFORTS[EFFORTS.index(name)]


class _HostBench:
    """The search's view of the host's timer, which compiles a tactic when it first runs it."""

    def __init__(
        self,
        candidates: Sequence[Candidate],
        time_ms: Callable[[int], float],
        ready: set[str | None],
        tally: _Tally,
    ) -> None:
        self._positions = {id(each): position for position, each in enumerate(candidates)}
        self._time_ms = time_ms
        self._ready = ready
        self._tally = tally
        self._timed: set[int] = set()

    def position(self, candidate: Candidate) -> int:
        return self._positions[id(candidate)]

    def is_compiled(self, candidate: Candidate) -> bool:
        return candidate.compile_key in self._ready

    def compile_ahead(self, candidates: Sequence[Candidate]) -> None:
        """Hosts compile only in the foreground, where a wrong guess would cost seconds."""

    def measure(self, candidate: Candidate, best_us: float | None) -> Sequence[float]:
        self._timed.add(id(candidate))
        self._tally.timings += 1
        if not self.is_compiled(candidate):
            self._tally.compiled.add(candidate.compile_key)
            self._ready.add(candidate.compile_key)
        latency_ms = self._time_ms(self.position(candidate))
        if not 0 < latency_ms < math.inf:
            raise TacticFailedError("the host could not time it")
        return (1e3 * latency_ms,)

    def check(self, candidate: Candidate) -> bool:
        """A host answers for its own kernels' results, but its cache takes only measured times."""
        if id(candidate) not in self._timed:
            self.measure(candidate, None)
        return True
