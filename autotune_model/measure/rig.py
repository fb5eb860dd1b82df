"""Where tactics are timed, and the search's ``Bench`` on top of it. No torch."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from autotune_model.store.quarantine import Quarantine
from autotune_model.tactics.candidate import Candidate, Tactic
from autotune_model.tactics.errors import TacticFailedError
from autotune_model.tactics.problem import Problem
from autotune_model.tactics.setup import Setup


class GpuLostError(RuntimeError):
    """A tactic ruined the CUDA context. Nothing more can run in this process."""


class TacticCrashedError(TacticFailedError):
    """A tactic took its worker process down. The next call starts another."""


class ShortOfMemoryError(TacticFailedError):
    """There was no room to try a tactic, which says nothing about its speed."""


class NoRoomError(RuntimeError):
    """There is no room for a problem's operands, so none of its tactics can be tried."""


@dataclass(frozen=True, slots=True)
class Listing:
    candidates: Sequence[Candidate]
    compiled_keys: frozenset[str]


class Rig(Protocol):
    """Each call stands alone, so a rig can be replaced between any two."""

    def facts(self) -> Setup: ...

    def listing(self, problem: Problem) -> Listing:
        """The tactics that can run here. Raises InputError if there is none."""

    def compile_ahead(self, problem: Problem, tactics: Sequence[Tactic]) -> None: ...

    def prepare(self, problem: Problem, tactic: Tactic) -> None:
        """Wait for the tactic's kernels, so that timing and checking it are short."""

    def prepare_quantizer(self, dtype_name: str) -> None:
        """Wait for the kernel that quantises activations, which a first request needs too."""

    def measure(self, problem: Problem, tactic: Tactic, best_us: float | None) -> Sequence[float]:
        """Samples in us: fewer for a tactic that is clearly slower than ``best_us``."""

    def check(self, problem: Problem, tactic: Tactic) -> bool: ...

    def close(self) -> None: ...


class Stopwatch:
    """Adds up where the time went. An inner activity's time is not charged to the outer."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._activity: str | None = None
        self._since_s = 0.0

    @contextmanager
    def charging(self, activity: str) -> Iterator[None]:
        outer = self._activity
        self._switch_to(activity)
        try:
            yield
        finally:
            self._switch_to(outer)

    def _switch_to(self, activity: str | None) -> None:
        now_s = time.perf_counter()
        if self._activity is not None:
            self.seconds[self._activity] += now_s - self._since_s
        self._activity, self._since_s = activity, now_s


class RigBench:
    """One problem on a rig. A tactic that crashes is quarantined, and never offered again."""

    def __init__(
        self, rig: Rig, problem: Problem, quarantine: Quarantine, stopwatch: Stopwatch
    ) -> None:
        self._rig = rig
        self.problem = problem
        self._quarantine = quarantine
        self._stopwatch = stopwatch
        with stopwatch.charging("listing"):
            listing = rig.listing(problem)
        self.candidates = quarantine.admitted(problem, listing.candidates)
        self._compiled_keys = set(listing.compiled_keys)
        self.was_short_of_memory = False

    def is_compiled(self, candidate: Candidate) -> bool:
        return candidate.compile_key is None or candidate.compile_key in self._compiled_keys

    def compile_ahead(self, candidates: Iterable[Candidate]) -> None:
        if missing := [each.tactic for each in candidates if not self.is_compiled(each)]:
            with self._stopwatch.charging("compiling"):
                self._rig.compile_ahead(self.problem, missing)

    def measure(self, candidate: Candidate, best_us: float | None) -> Sequence[float]:
        with self._trying(candidate), self._stopwatch.charging("timing"):
            return self._rig.measure(self.problem, candidate.tactic, best_us)

    def check(self, candidate: Candidate) -> bool:
        with self._trying(candidate), self._stopwatch.charging("checking"):
            is_right = self._rig.check(self.problem, candidate.tactic)
        if not is_right:
            self._quarantine.distrust(self.problem, candidate)
        return is_right

    @contextmanager
    def _trying(self, candidate: Candidate) -> Iterator[None]:
        try:
            self._compile(candidate)
            yield
        except ShortOfMemoryError:
            self.was_short_of_memory = True
            raise
        except (TacticCrashedError, GpuLostError) as error:
            self._quarantine.add(self.problem, candidate, str(error))
            raise

    def _compile(self, candidate: Candidate) -> None:
        if candidate.compile_key is not None and not self.is_compiled(candidate):
            with self._stopwatch.charging("compiling"):
                self._rig.prepare(self.problem, candidate.tactic)
            self._compiled_keys.add(candidate.compile_key)
