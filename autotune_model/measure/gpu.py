"""What hands out benches: this process's GPU, a worker process's, or a recording. No torch."""

from collections.abc import Sequence
from typing import Protocol

from autotune_model.search.trial import Bench
from autotune_model.tactics.candidate import Candidate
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


class GpuBench(Bench, Protocol):
    def prepare(self, candidate: Candidate) -> None:
        """Wait for the tactic's kernels, so that timing, checking and serving it are short."""


class Gpu(Protocol):
    @property
    def setup(self) -> Setup: ...

    def candidates(self, problem: Problem) -> Sequence[Candidate]:
        """The tactics that can run here. Raises InputError if there is none."""

    def bench(self, problem: Problem) -> GpuBench:
        """It costs nothing until it is used, and outlives ``close`` and a worker's crash."""

    def prepare_quantizer(self, dtype_name: str) -> None:
        """Wait for the kernel that quantises activations, which a first request needs too."""

    def close(self) -> None: ...
