"""What a backend implements, and TensorRT-LLM's ``TunableRunner`` protocol on top of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.runners.live_device import live_device
from autotune_model.runners.operands import empty_output, problem_of
from autotune_model.tactics.candidate import Candidate, SubTactic
from autotune_model.tactics.device import Device
from autotune_model.tactics.problem import Problem

# Called as launch(act, weight, act_sf, weight_scale, alpha, bias, out), with validated
# operands and their device current. It fills ``out``, and never synchronises. With a 16-bit
# activation, ``act_sf`` is None.
Launch = Callable[[Tensor, Tensor, Any, Tensor, Tensor, Tensor | None, Tensor], None]
AnyLaunch = Callable[..., None]  # Of any op, whose arguments may differ from those.

# Decoded operands of one call may take this much memory. Past it, work in slabs or decline.
MAX_SCRATCH_BYTES = 512 << 20

DEFAULT_TACTIC = -1


class UnsupportedError(ValueError):
    """A backend or tactic cannot run this problem here. The message says why."""


class Runner(ABC):
    """A backend. Subclasses write ``candidates`` and ``bind``, and inherit the protocol."""

    backend: str
    dtypes: tuple[str, ...] = ("nvfp4",)  # Of the problems that it is asked about.
    output_dtype = torch.bfloat16  # Of ``forward``, unless the call names another.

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

    def all_kernels(self, arch: str, layer: Problem) -> Iterable[tuple[SubTactic, KernelSpec]]:
        """Every kernel that ``kernels`` could name at any sizes, each with a tactic that uses it.

        A dense GEMM's come in every form.
        """
        return ()

    def is_last_resort(self, problem: Problem) -> bool:
        """Whether its tactics are too slow to list beside those of an earlier backend."""
        return False

    def version(self, device: Device) -> str:
        """Changes whenever the kernels do, which makes their stored winners misses."""
        return ""

    def get_valid_tactics(
        self, inputs: Sequence[Tensor], profile: object = None, **kwargs: Any
    ) -> list[SubTactic]:
        """``inputs`` are act_fp4, weight, act_sf, weight_scale and alpha. Compiles nothing."""
        problem = self._problem_of(inputs, **kwargs)
        return self.valid_tactics(problem, _device_of(inputs[0]))

    def forward(
        self,
        inputs: Sequence[Tensor],
        *,
        tactic: SubTactic = DEFAULT_TACTIC,
        do_preparation: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        """Run exactly that tactic, or raise. Takes ``bias``, ``column_major``, ``output_dtype``."""
        problem = self._problem_of(inputs, **kwargs)
        act_fp4, weight, act_sf, weight_scale, alpha = inputs
        device = _device_of(act_fp4)
        out = empty_output(problem, act_fp4.device, batched=act_fp4.dim() == 3)
        if out.numel():
            with torch.cuda.device_of(act_fp4):
                launch = _bound(self, problem, device, tactic)
                launch(act_fp4, weight, act_sf, weight_scale, alpha, kwargs.get("bias"), out)
        return out

    def __call__(self, inputs: Sequence[Tensor], **kwargs: Any) -> Tensor:
        return self.forward(inputs, **kwargs)

    def unique_id(self) -> Hashable:
        return (self.backend, str(self.output_dtype))

    def valid_tactics(self, problem: Problem, device: Device) -> list[SubTactic]:
        """What ``bind`` takes, the default first."""
        return [candidate.sub_tactic for candidate in self.candidates(problem, device)]

    def resolve(self, problem: Problem, device: Device, tactic: SubTactic) -> SubTactic:
        """The tactic that -1 stands for. Any other stands for itself."""
        return self.valid_tactics(problem, device)[0] if tactic == DEFAULT_TACTIC else tactic

    def _problem_of(self, inputs: Sequence[Tensor], **kwargs: Any) -> Problem:
        act_fp4, weight, act_sf, weight_scale, alpha = inputs
        options = {"output_dtype": self.output_dtype, **kwargs}
        return problem_of(act_fp4, weight, act_sf, weight_scale, alpha, **options)


@lru_cache(maxsize=4096)
def _bound(runner: Runner, problem: Problem, device: Device, tactic: SubTactic) -> Launch:
    return runner.bind(problem, device, runner.resolve(problem, device, tactic))


def _device_of(tensor: Tensor) -> Device:
    if not tensor.is_cuda:
        raise UnsupportedError(f"Runners need CUDA tensors, and act_fp4 is on {tensor.device}")
    return live_device(tensor.get_device())
