"""What FlashInfer's runners tell of their tactics before any has run."""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

from autotune_model.hosts import devices
from autotune_model.hosts.answer import Entry
from autotune_model.hosts.describe import dtype_name
from autotune_model.hosts.sweep import Gemm, as_key
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.decoders import flashinfer as decoders
from autotune_model.tactics.problem import Problem

_FP4_BACKENDS = {
    "CutlassFp4GemmRunner": "cutlass",
    "CudnnFp4GemmRunner": "cudnn",
    "CuteDSLFp4GemmRunner": "cute-dsl",
    "B12xFp4GemmRunner": "b12x",
}
_COMPILED_ON_FIRST_USE = ("cute-dsl", "b12x")


def fp4_gemm(entries: Sequence[Entry], inputs: Sequence[Any], version: str) -> Gemm | None:
    """Of ``mm_fp4``, whose CuTe DSL tactics must be ranked before they are compiled."""
    names = [type(runner).__name__ for runner, _ in entries]
    if _FP4_BACKENDS.keys().isdisjoint(names):
        return None
    act, weight_transposed, _, _, _, output_dtype, _, _, is_nvfp4, *_ = inputs
    (m, half_k), form = act.shape, () if is_nvfp4 else ("mxfp4",)
    problem = Problem(
        m, weight_transposed.shape[1], 2 * half_k, "nvfp4", dtype_name(output_dtype), form=form
    )
    sm_version = devices.named_device(inputs).sm_version
    counts = Counter(name for name, entry in zip(names, entries, strict=True) if entry.tactic != -1)
    positions: Counter[str] = Counter()
    candidates = []
    for name, (_, tactic) in zip(names, entries, strict=True):
        key = as_key(tactic)
        policy = decoders.l2_policy(key, m)
        where = (sm_version, counts[name], positions[name])
        candidates.append(_candidate(name, key, version, policy, *where))
        positions[name] += tactic != -1
    return Gemm(problem, candidates)


def factors(entries: Sequence[Entry], inputs: Sequence[Any]) -> dict[int, Any]:
    """By position, for trtllm-gen's MoE, where a tactic is one FC1 kernel and one FC2 kernel."""
    runners = {id(runner): runner for runner, _ in entries}.values()
    found = {
        (id(runner), as_key(each.tactic)): (
            *(("fc1.tile", each.tile_n), ("fc1.kernel", f"{each.tile_n}/{each.fc1}")),
            *(("fc2.tile", each.tile_n), ("fc2.kernel", f"{each.tile_n}/{each.fc2}")),
        )
        for runner in runners
        if hasattr(runner, "get_factorized_tactic_space")
        for each in runner.get_factorized_tactic_space(inputs).all_tactics()
    }
    keys = ((id(runner), as_key(tactic)) for runner, tactic in entries) if found else ()
    return {position: found[key] for position, key in enumerate(keys) if key in found}


@lru_cache(maxsize=8192)
def _candidate(
    runner_name: str,
    tactic: Hashable,
    version: str,
    l2_policy: str,
    sm_version: int,
    count: int,
    position: int,
) -> Candidate:
    backend = _FP4_BACKENDS.get(runner_name, runner_name)
    family = f"flashinfer-{backend}"
    if tactic == -1:
        return Candidate(backend, tactic, family=family, version=version)
    geometry = decoders.decode(backend, tactic, sm_version, count, position)
    compile_key = f"{family} {tactic!r} {l2_policy}" if backend in _COMPILED_ON_FIRST_USE else None
    return Candidate(backend, tactic, geometry, family, version, compile_key)
