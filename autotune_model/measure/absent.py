"""A card that is not here: its tactics can be listed and predicted, but not run."""

import logging
from collections.abc import Sequence

from autotune_model.runners.base import UnsupportedError
from autotune_model.runners.unified import UnifiedRunner
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.device import Device
from autotune_model.tactics.errors import InputError, TacticFailedError
from autotune_model.tactics.problem import Problem

logger = logging.getLogger(__name__)


class AbsentGpu:
    """It is its own bench, on which every tactic is ready and right."""

    def __init__(self, device: Device, allowed_backends: str | None) -> None:
        self._runner = UnifiedRunner(allowed_backends=allowed_backends)
        self.setup = self._runner.setup(device)
        if missing := sorted(set(self.setup.allowed_backends) - set(self.setup.versions)):
            logger.warning("Left out, as not installed or in need of a GPU: %s", ", ".join(missing))

    def candidates(self, problem: Problem) -> Sequence[Candidate]:
        try:
            return self._runner.candidates(problem, self.setup.device, assume_compiler=True)
        except UnsupportedError as error:
            raise InputError(str(error)) from None

    def bench(self, problem: Problem) -> "AbsentGpu":
        return self

    def is_compiled(self, candidate: Candidate) -> bool:
        return True

    def compile_ahead(self, candidates: Sequence[Candidate]) -> None:
        """Nothing is compiled for a card that is not here."""

    def prepare(self, candidate: Candidate) -> None:
        """Nor is anything loaded."""

    def measure(self, candidate: Candidate, best_us: float | None) -> Sequence[float]:
        raise TacticFailedError(f"there is no {self.setup.device.name} to time it on")

    def check(self, candidate: Candidate) -> bool:
        return True

    def prepare_quantizer(self, dtype_name: str) -> None:
        """Nothing is served either."""

    def close(self) -> None:
        """It holds nothing that needs freeing."""
