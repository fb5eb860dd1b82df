"""What a backend implements, and TensorRT-LLM's ``TunableRunner`` protocol on top of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from torch import Tensor

from autotune_model.runners.kernel_spec import KernelSpec
from autotune_model.tactics.candidate import Candidate, SubTactic
from autotune_model.tactics.device import Device
from autotune_model.tactics.problem import Problem

# Called as launch(act_fp4, weight, act_sf, weight_scale, alpha, bias, out), with validated
# operands and their device current. It fills ``out``, and never synchronises.
Launch = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor], None]

# Decoded operands of one call may take this much memory. Past it, work in slabs or decline.
MAX_SCRATCH_BYTES = 512 << 20


class UnsupportedError(ValueError):
    """A backend or tactic cannot run this problem here. The message says why."""


class Runner(ABC):
    backend: str

    @abstractmethod
    def candidates(self, problem: Problem, device: Device) -> Sequence[Candidate]:
        """Every tactic worth trying, the default first. Compiles nothing.

        Raises UnsupportedError rather than return none.
        """

    @abstractmethod
    def bind(self, problem: Problem, device: Device, sub_tactic: SubTactic) -> Launch:
        """Do all the host work that depends only on the problem, compiling if need be.

        Raises UnsupportedError, before compiling, if the tactic cannot run the problem.
        """

    def kernels(
        self, problem: Problem, device: Device, sub_tactic: SubTactic
    ) -> Sequence[KernelSpec]:
        """The compiled kernels that ``bind`` will load."""
        return ()
