"""A bench that quarantines the tactics that crash on it, and accounts for its time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from autotune_model.measure.gpu import Gpu, GpuLostError, ShortOfMemoryError, TacticCrashedError
from autotune_model.measure.stopwatch import Stopwatch
from autotune_model.store.quarantine import Quarantine
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.problem import Problem


class GuardedBench:
    def __init__(
        self, gpu: Gpu, problem: Problem, quarantine: Quarantine, stopwatch: Stopwatch
    ) -> None:
        self.problem = problem
        with stopwatch.charging("listing"):
            self.candidates = quarantine.admitted(problem, gpu.candidates(problem), is_checked=True)
        self.was_short_of_memory = False
        self._bench = gpu.bench(problem)
        self._quarantine = quarantine
        self._stopwatch = stopwatch

    def is_compiled(self, candidate: Candidate) -> bool:
        return self._bench.is_compiled(candidate)

    def compile_ahead(self, candidates: Sequence[Candidate]) -> None:
        if missing := [each for each in candidates if not self.is_compiled(each)]:
            with self._stopwatch.charging("compiling"):
                self._bench.compile_ahead(missing)

    def measure(self, candidate: Candidate, best_us: float | None) -> Sequence[float]:
        with self._trying(candidate), self._stopwatch.charging("timing"):
            return self._bench.measure(candidate, best_us)

    def check(self, candidate: Candidate) -> bool:
        with self._trying(candidate), self._stopwatch.charging("checking"):
            is_right = self._bench.check(candidate)
        if not is_right:
            self._quarantine.distrust(self.problem, candidate)
        return is_right

    @contextmanager
    def _trying(self, candidate: Candidate) -> Iterator[None]:
        try:
            if not self.is_compiled(candidate):
                with self._stopwatch.charging("compiling"):
                    self._bench.prepare(candidate)
            yield
        except ShortOfMemoryError:
            self.was_short_of_memory = True
            raise
        except (TacticCrashedError, GpuLostError) as error:
            self._quarantine.add(self.problem, candidate, str(error))
            raise
