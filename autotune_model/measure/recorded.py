"""The rig that answers from a recorded sweep, for machines with no GPU."""

from collections.abc import Sequence

from autotune_model.measure.replay import Recording
from autotune_model.measure.rig import Listing
from autotune_model.tactics.candidate import Candidate, Tactic
from autotune_model.tactics.problem import Problem
from autotune_model.tactics.setup import Setup


class RecordedRig:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._problems = set(recording.problems())

    def facts(self) -> Setup:
        versions = {each.backend: each.version for each in self.recording.sweep.candidates}
        recording = self.recording
        return Setup(recording.device, recording.timing_mode, tuple(sorted(versions)), versions)

    def listing(self, problem: Problem) -> Listing:
        candidates = self.recording.candidates(problem) if problem in self._problems else []
        return Listing(candidates, frozenset(self.recording.compiled))

    def compile_ahead(self, problem: Problem, tactics: Sequence[Tactic]) -> None:
        """A recording has nothing to wait for."""

    def prepare(self, problem: Problem, tactic: Tactic) -> None:
        self.recording.row(problem, Candidate(*tactic))

    def prepare_quantizer(self, dtype_name: str) -> None:
        """A recording quantises nothing."""

    def measure(self, problem: Problem, tactic: Tactic, best_us: float | None) -> Sequence[float]:
        return self.recording.bench(problem).measure(self._candidate(problem, tactic), best_us)

    def check(self, problem: Problem, tactic: Tactic) -> bool:
        return self.recording.bench(problem).check(self._candidate(problem, tactic))

    def close(self) -> None:
        """It holds nothing that needs freeing."""

    def _candidate(self, problem: Problem, tactic: Tactic) -> Candidate:
        row = self.recording.row(problem, Candidate(*tactic))
        return self.recording.sweep.measurement(row).candidate
