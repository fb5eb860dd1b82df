"""What TensorRT-LLM's NVFP4 runners compute, read from class names, shapes and tactics alone."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

from autotune_model.hosts.sweep import Gemm, as_key
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.decoders import trtllm as decoders
from autotune_model.tactics.problem import Problem

UNIFIED = "unified"  # Its tactics name their backends.

_KINDS = {
    "NVFP4GemmUnifiedRunner": UNIFIED,
    "NVFP4GemmInplaceUnifiedRunner": UNIFIED,
    "FP4GemmRunner": "cutlass",
    "CublasLtFP4GemmRunner": "cublaslt",
    "CuteDSLNVFP4BlackwellLinear": "cutedsl",
    "CuteDSLNVFP4BlackwellRunner": "cutedsl",
    "CuteDSLNVFP4RubinLinear": "cutedsl",
}


def kind_of(runner_name: str) -> str | None:
    """UNIFIED or a backend's name. None for a runner of another op."""
    return _KINDS.get(runner_name)


def nvfp4_gemm(
    runner: Any, tactics: Sequence[object], inputs: Sequence[Any], has_bias: bool, version: str
) -> Gemm | None:
    """None for any other op, and for operands that are not NVFP4, which some runners also take."""
    if kind_of(name := type(runner).__name__) is None:
        return None
    output_dtype = str(getattr(runner, "output_dtype", "bfloat16")).removeprefix("torch.")
    problem = problem_of([each.shape for each in inputs[:2]], output_dtype, has_bias)
    return Gemm(problem, candidates_of(name, tactics, version)) if problem else None


def problem_of(
    shapes: Sequence[Sequence[int]], output_dtype: str, has_bias: bool = False
) -> Problem | None:
    """From the shapes of the activation and the weight. None unless both are packed FP4."""
    form = ("bias",) if has_bias else ()
    match [tuple(shape) for shape in shapes[:2]]:
        case [(m, half_k), (n, weight_half_k)] if half_k == weight_half_k:
            return Problem(m, n, 2 * half_k, output_dtype=output_dtype, form=form)
    return None


def candidates_of(runner_name: str, tactics: Sequence[object], version: str) -> list[Candidate]:
    kind = kind_of(runner_name) or runner_name
    return [_candidate(kind, as_key(tactic), version) for tactic in tactics]


@lru_cache(maxsize=8192)
def _candidate(backend: str, sub_tactic: Hashable, version: str) -> Candidate:
    match sub_tactic:
        case (str(name), rest) if backend == UNIFIED:
            backend, sub_tactic = name, rest
    family = f"trtllm-{backend}"
    compile_key = f"{family} {sub_tactic!r}" if backend == "cutedsl" else None
    geometry = decoders.decode(backend, sub_tactic)
    return Candidate(backend, sub_tactic, geometry, family, version, compile_key)
