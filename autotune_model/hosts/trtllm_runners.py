"""What TensorRT-LLM's NVFP4 runners compute, read from class names, shapes and tactics alone."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache

from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.decoders import trtllm as decoders
from autotune_model.tactics.problem import Problem

UNIFIED = "unified"  # Its tactics name their backends.
GROUPED = "grouped"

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
    """UNIFIED, GROUPED or a backend's name. None for a runner of another op."""
    if "BlockScaledContiguous" in runner_name and "GroupedGemm" in runner_name:
        return GROUPED
    return _KINDS.get(runner_name)


def problem_of(
    shapes: Sequence[Sequence[int]], output_dtype: str, has_bias: bool = False
) -> Problem | None:
    """From the shapes of the activation and the weight. None unless both are packed FP4."""
    form = ("bias",) if has_bias else ()
    match [tuple(shape) for shape in shapes[:2]]:
        case [(m, half_k), (n, weight_half_k)] if half_k == weight_half_k:
            return Problem(m, n, 2 * half_k, output_dtype=output_dtype, form=form)
        case [(m, half_k), (experts, n, weight_half_k)] if half_k == weight_half_k:
            return Problem(m, n, 2 * half_k, "nvfp4", output_dtype, "grouped_gemm", experts)
    return None


def candidates_of(
    runner_name: str,
    tactics: Sequence[object],
    sm_version: int,
    version: str,
    counts: Mapping[str, int] | None = None,
) -> list[Candidate]:
    """``counts`` gives the length of each backend's full list, where ``tactics`` is not that."""
    kind = kind_of(runner_name)
    pairs = [_backend_and_rest(kind or runner_name, as_key(tactic)) for tactic in tactics]
    counts = Counter(backend for backend, _ in pairs) if counts is None else counts
    # Each grouped runner has a kernel of its own.
    family = runner_name if kind == GROUPED else ""
    return [
        _candidate(backend, sub_tactic, family, version, sm_version, counts.get(backend, 0))
        for backend, sub_tactic in pairs
    ]


def as_key(tactic: object) -> Hashable:
    """Hosts allow any Python literal, so a form that we have not met may hold a list."""
    try:
        hash(tactic)
    except TypeError:
        return repr(tactic)
    return tactic


def _backend_and_rest(kind: str, tactic: Hashable) -> tuple[str, Hashable]:
    match tactic:
        case (str(backend), sub_tactic) if kind == UNIFIED:
            return backend, sub_tactic
    return "cutedsl" if kind == GROUPED else kind, tactic


@lru_cache(maxsize=8192)
def _candidate(
    backend: str, sub_tactic: Hashable, grouped: str, version: str, sm_version: int, count: int
) -> Candidate:
    if grouped:
        geometry = decoders.decode_grouped(sub_tactic)
    else:
        geometry = decoders.decode(backend, sub_tactic, sm_version, count)
    family = f"trtllm-{grouped or backend}"
    compile_key = f"{family} {sub_tactic!r}" if backend == "cutedsl" else None
    return Candidate(backend, sub_tactic, geometry, family, version, compile_key)
