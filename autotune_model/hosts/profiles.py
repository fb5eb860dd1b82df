"""Describes to the search what a host is about to sweep, from its live runners and tensors."""

import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch

from autotune_model.hosts import trtllm_runners
from autotune_model.hosts.session import Profile
from autotune_model.runners.base import Runner
from autotune_model.runners.live_device import live_device
from autotune_model.tactics.candidate import Candidate, TimingMode
from autotune_model.tactics.decoders import flashinfer as flashinfer_decoders
from autotune_model.tactics.device import Device
from autotune_model.tactics.problem import Problem

_FLASHINFER_BACKENDS = {
    "CutlassFp4GemmRunner": "cutlass",
    "CudnnFp4GemmRunner": "cudnn",
    "CuteDSLFp4GemmRunner": "cute-dsl",
    "B12xFp4GemmRunner": "b12x",
}
_COMPILED_ON_FIRST_USE = ("cute-dsl", "b12x")


def is_nvfp4_runner(runner: object) -> bool:
    """Whether it is one of ours, or one of TensorRT-LLM's that we know."""
    return isinstance(runner, Runner) or trtllm_runners.kind_of(type(runner).__name__) is not None


def trtllm_profile(
    runner: Any, tactics: Sequence[Any], inputs: Sequence[Any], config: Any, has_bias: bool
) -> Profile | None:
    """None for operands that are not NVFP4, which some of these runners also take."""
    act, weight = inputs[:2]
    # Some grouped runners take the experts' weights in several parts.
    if isinstance(weight, list | tuple):
        weight_shape = (sum(len(part) for part in weight), *weight[0].shape[1:])
    else:
        weight_shape = weight.shape
    output_dtype = _dtype_name(getattr(runner, "output_dtype", torch.bfloat16))
    problem = trtllm_runners.problem_of([act.shape, weight_shape], output_dtype, has_bias)
    if problem is None:
        return None
    device = device_of(act)
    if isinstance(runner, Runner):
        return _own_profile([(runner, tactic) for tactic in tactics], problem, device, config)
    candidates = trtllm_runners.candidates_of(
        type(runner).__name__, tactics, device.sm_version, _version_of("tensorrt_llm")
    )
    return Profile(problem, candidates, device, _timing_mode(config))


def flashinfer_profile(
    entries: Sequence[tuple[Any, Any]], inputs: Sequence[Any], config: Any
) -> Profile:
    """``entries`` are (runner, tactic) pairs, runner by runner."""
    device = device_of(inputs[0])
    m, half_k = inputs[0].shape
    if all(isinstance(runner, Runner) for runner, _ in entries):
        output_dtype = _dtype_name(entries[0][0].output_dtype)
        problem = Problem(m, inputs[1].shape[0], 2 * half_k, output_dtype=output_dtype)
        return _own_profile(entries, problem, device, config)
    _, weight_transposed, _, _, _, output_dtype, _, _, is_nvfp4, *_ = inputs
    problem = Problem(
        m,
        weight_transposed.shape[1],
        2 * half_k,
        output_dtype=_dtype_name(output_dtype),
        form=() if is_nvfp4 else ("mxfp4",),
    )
    names = [type(runner).__name__ for runner, _ in entries]
    counts, version = Counter(names), _version_of("flashinfer")
    starts = {name: names.index(name) for name in counts}
    candidates = [
        _flashinfer_candidate(
            name,
            trtllm_runners.as_key(tactic),
            version,
            device.sm_version,
            counts[name],
            index - starts[name],
        )
        for index, (name, (_, tactic)) in enumerate(zip(names, entries, strict=True))
    ]
    return Profile(problem, candidates, device, _timing_mode(config))


def device_of(tensor: torch.Tensor) -> Device:
    return live_device(tensor.get_device())


@lru_cache(maxsize=8192)
def _flashinfer_candidate(
    runner_name: str, tactic: Hashable, version: str, sm_version: int, count: int, position: int
) -> Candidate:
    backend = _FLASHINFER_BACKENDS.get(runner_name, runner_name)
    geometry = flashinfer_decoders.decode(backend, tactic, sm_version, count, position)
    family = f"flashinfer-{backend}"
    compile_key = f"{family} {tactic!r}" if backend in _COMPILED_ON_FIRST_USE else None
    return Candidate(backend, tactic, geometry, family, version, compile_key)


def _own_profile(
    entries: Sequence[tuple[Runner, Any]], problem: Problem, device: Device, config: Any
) -> Profile:
    """Our runners, and those that users add, describe their own tactics."""
    from autotune_model.runners.compile.kernel_cache import kernel_cache

    described: dict[tuple[int, Hashable], Candidate] = {}
    for runner in {id(runner): runner for runner, _ in entries}.values():
        for each in runner.candidates(problem, device):
            # A unified runner's tactics name their backend.
            tactic = each.sub_tactic if each.backend == runner.backend else each.tactic
            described[id(runner), tactic] = each
    candidates = [described[id(runner), tactic] for runner, tactic in entries]

    def is_prebuilt(position: int) -> bool:
        runner, tactic = entries[position]
        return all(map(kernel_cache().is_compiled, runner.kernels(problem, device, tactic)))

    return Profile(problem, candidates, device, _timing_mode(config), is_prebuilt)


def _timing_mode(config: Any) -> TimingMode:
    if not config.use_cuda_graph:
        return "eager"
    return "graph_cold" if config.use_cold_l2_cache else "graph_warm"


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _version_of(package: str) -> str:
    return str(getattr(sys.modules[package], "__version__", ""))
