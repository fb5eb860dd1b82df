"""Runs and times tactics on a GPU of this process."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from autotune_model import timing
from autotune_model.measure.gpu import GpuLostError, NoRoomError, ShortOfMemoryError
from autotune_model.runners.base import AnyLaunch, UnsupportedError
from autotune_model.runners.live_device import live_device
from autotune_model.runners.quantize import ready_quantizer
from autotune_model.runners.routing import ready_routing
from autotune_model.runners.unified import UnifiedRunner
from autotune_model.runners.workloads import WORKLOADS, Workload
from autotune_model.tactics.candidate import Candidate, Tactic
from autotune_model.tactics.device import Device
from autotune_model.tactics.errors import InputError, TacticFailedError
from autotune_model.tactics.problem import Problem, layer_of, sizes_of
from autotune_model.tactics.setup import Setup

# On an H100 a sample takes about 4 us more than its launches, so they are repeated to fill this.
SAMPLE_US = 120.0
MAX_LAUNCHES = 16
AGREEMENT = 1.01  # Two samples this close need no third.
# A graph's first replay can take 50 us more (seen on an H200), enough to make a winner look like
# a clear loser, so it is discarded. Past this length it counts, and two samples are enough.
LONG_LAUNCH_US = 400.0
CLEAR_LOSS = 1.15  # One sample this far behind the best is not noise.


@dataclass
class _Layer:
    """Everything that one layer's problems share."""

    problem: Problem
    workload: Workload
    fastest_us: dict[int, float] = field(default_factory=dict)  # Of each M timed so far.


@dataclass
class _Stage:
    """Everything that one problem's tactics share."""

    problem: Problem
    layer: _Layer
    arguments: Sequence[Any]
    rotation: list[Sequence[torch.Tensor]]
    checker: Callable[[AnyLaunch], bool]
    samplers: dict[Tactic, timing.Sampler] = field(default_factory=dict)


class LiveGpu:
    """It holds one layer's operands at a time, until ``close``, after which it can go on."""

    def __init__(self, gpu: torch.device, setup: Setup) -> None:
        self.setup = setup
        self.runner = UnifiedRunner(allowed_backends=setup.allowed_backends)
        self.has_run: set[Hashable] = set()
        self._gpu = gpu
        self._compiled_keys: dict[Problem, set[str]] = {}  # By layer.
        self._launches: dict[tuple[Problem, Tactic], AnyLaunch] = {}
        self._timer: timing.Timer | None = None
        self._layer: _Layer | None = None
        self._stage: _Stage | None = None

    def candidates(self, problem: Problem) -> Sequence[Candidate]:
        try:
            return self.runner.candidates(problem, self.setup.device)
        except UnsupportedError as error:
            raise InputError(str(error)) from None

    def bench(self, problem: Problem) -> "LiveBench":
        return LiveBench(self, problem, self._compiled_keys.setdefault(layer_of(problem), set()))

    def prepare_quantizer(self, dtype_name: str) -> None:
        ready_quantizer(self._gpu.index, dtype_name)
        ready_routing(self._gpu.index)

    def close(self) -> None:
        has_run = self._timer is not None
        self._stage = self._layer = self._timer = None
        self._launches.clear()
        if has_run:  # Frameworks size their KV cache by what the driver says is free.
            torch.cuda.empty_cache()

    def launch(self, problem: Problem, tactic: Tactic) -> AnyLaunch:
        if (problem, tactic) not in self._launches:
            self._launches[problem, tactic] = self.runner.bind(problem, self.setup.device, tactic)
        return self._launches[problem, tactic]

    def set_stage(self, problem: Problem) -> tuple[timing.Timer, _Stage]:
        if self._timer is None or self._stage is None or self._stage.problem != problem:
            self._stage = None
            self._launches = {key: it for key, it in self._launches.items() if key[0] == problem}
            with self._making_room(problem):
                self._timer = self._timer or timing.Timer(self.setup.timing_mode)
                if self._layer is None or self._layer.problem != layer_of(problem):
                    self._layer = None  # Free the last layer's weights first.
                    workload = WORKLOADS[problem.op](layer_of(problem), self._gpu)
                    self._layer = _Layer(layer_of(problem), workload)
                self._stage = _stage_for(problem, self._layer, self.setup.device)
        return self._timer, self._stage

    @contextmanager
    def _making_room(self, problem: Problem) -> Iterator[None]:
        try:
            with torch.cuda.device(self._gpu.index):
                yield
        except torch.OutOfMemoryError:
            self.close()
            raise NoRoomError(f"too little GPU memory to time {sizes_of(problem)}") from None

    @contextmanager
    def blaming(self, tactic: Tactic) -> Iterator[None]:
        with torch.cuda.device(self._gpu.index):
            try:
                yield
            except torch.OutOfMemoryError:
                raise ShortOfMemoryError(f"{tactic} ran out of GPU memory") from None
            except Exception as error:  # Each library, and a user's runner, has its own classes.
                cause = str(error).partition("\n")[0] or type(error).__name__
                if not _context_works(self._gpu):
                    self._timer = None  # So that closing makes no CUDA call.
                    raise GpuLostError(f"{tactic} ruined the CUDA context: {cause}") from error
                raise TacticFailedError(f"{tactic}: {cause}") from error


class LiveBench:
    def __init__(self, gpu: LiveGpu, problem: Problem, compiled_keys: set[str]) -> None:
        self.problem = problem
        self._gpu = gpu
        self._compiled_keys = compiled_keys
        self._asked_keys: set[str] = set()  # Each asking reads the disk.

    def is_compiled(self, candidate: Candidate) -> bool:
        key = candidate.compile_key
        if key is None or key in self._compiled_keys:
            return True
        if key not in self._asked_keys:
            self._asked_keys.add(key)
            if self._gpu.runner.is_compiled(self.problem, self._gpu.setup.device, candidate.tactic):
                self._compiled_keys.add(key)
        return key in self._compiled_keys

    def compile_ahead(self, candidates: Sequence[Candidate]) -> None:
        for each in candidates:
            self._gpu.runner.compile_ahead(self.problem, self._gpu.setup.device, each.tactic)

    def prepare(self, candidate: Candidate) -> None:
        with self._gpu.blaming(candidate.tactic):
            self._gpu.launch(self.problem, candidate.tactic)
        if candidate.compile_key is not None:
            self._compiled_keys.add(candidate.compile_key)

    def measure(self, candidate: Candidate, best_us: float | None) -> Sequence[float]:
        with suppress(ShortOfMemoryError):
            return self._samples_us(candidate.tactic, best_us)
        self._gpu.close()  # During a capture, torch cannot take back the memory that it has cached.
        return self._samples_us(candidate.tactic, best_us)

    def check(self, candidate: Candidate) -> bool:
        tactic = candidate.tactic
        if self._is_right(tactic):
            return True
        # Some tactic may have written over the operands. If it was this one, it fails the second.
        self._gpu.close()
        is_right = self._is_right(tactic) and self._is_right(tactic)
        self._gpu.close()
        return is_right

    def _samples_us(self, tactic: Tactic, best_us: float | None) -> list[float]:
        timer, stage = self._gpu.set_stage(self.problem)
        with self._gpu.blaming(tactic):
            is_new = tactic not in stage.samplers
            if is_new:
                stage.samplers[tactic] = timer.sampler(self._calls(stage, tactic))
            sample = stage.samplers[tactic]
            first_us = sample()
            if is_new and first_us < LONG_LAUNCH_US:
                first_us = sample()
            fastest_us = stage.layer.fastest_us
            fastest_us[self.problem.m] = min(first_us, fastest_us.get(self.problem.m, math.inf))
            if best_us is not None and first_us > CLEAR_LOSS * best_us:
                return [first_us]
            samples_us = [first_us, sample()]
            if first_us < LONG_LAUNCH_US and max(samples_us) > AGREEMENT * min(samples_us):
                samples_us.append(sample())
            return samples_us

    def _is_right(self, tactic: Tactic) -> bool:
        _, stage = self._gpu.set_stage(self.problem)
        with self._gpu.blaming(tactic):
            return stage.checker(self._gpu.launch(self.problem, tactic))

    def _calls(self, stage: _Stage, tactic: Tactic) -> list[timing.Call]:
        launch = self._gpu.launch(stage.problem, tactic)
        act, _, act_scales, _, *rest = stage.arguments
        calls: list[timing.Call] = [
            partial(launch, act, weight, act_scales, weight_scales, *rest)
            for weight, weight_scales in stage.rotation
        ]
        # A first launch loads code and creates handles, which a capture may not allow.
        first_use = (layer_of(stage.problem), tactic)
        if first_use not in self._gpu.has_run:
            calls[0]()
            self._gpu.has_run.add(first_use)
        return calls


def numbered_gpu(local_rank: int, allowed_backends: str | None) -> LiveGpu:
    """For a process that has a GPU to itself."""
    if not torch.cuda.is_available():
        raise InputError("this needs a CUDA GPU, and torch finds none")
    if local_rank >= (count := torch.cuda.device_count()):
        raise InputError(f"rank {local_rank} has no GPU of its own: this machine has {count}")
    torch.cuda.set_device(local_rank)
    setup = UnifiedRunner(allowed_backends=allowed_backends).setup(live_device(local_rank))
    return LiveGpu(torch.device("cuda", local_rank), setup)


def _context_works(gpu: torch.device) -> bool:
    for _ in range(2):  # The first try may only collect the error that a refused launch left.
        with suppress(RuntimeError):
            return bool(torch.ones(1, device=gpu).item())
    return False


def _stage_for(problem: Problem, layer: _Layer, device: Device) -> _Stage:
    weights = layer.workload.weights
    arguments = layer.workload.arguments(problem)
    checker = layer.workload.checker(arguments)  # Before any tactic has touched them.
    is_dense = problem.op == "gemm"
    share_read = 1.0 if is_dense else min(1.0, problem.m / problem.groups)  # Of the experts.
    rows = problem.m * problem.groups if is_dense else problem.m
    # One count serves all of a problem's tactics, so that they share the fixed cost equally.
    floor_us = max(
        1e6 * 2 * rows * problem.n * problem.k / (device.fp4_flops or device.fp16_flops),
        1e6 * share_read * sum(each.nbytes for each in weights) / device.memory_bytes_per_s,
        min((us for m, us in layer.fastest_us.items() if m < problem.m), default=0.0),
    )
    launches = min(MAX_LAUNCHES, math.ceil(SAMPLE_US / floor_us))
    rotation = timing.cold_rotation(weights, launches, share_read)
    return _Stage(problem, layer, arguments, rotation, checker)
