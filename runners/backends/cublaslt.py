"""The ``cublaslt`` backend: each algorithm that cuBLASLt suggests, on NVFP4 or on decoded operands.

A sub-tactic is the operands' type followed by the algorithm's whole configuration. A position in
the library's list would name another kernel at another M; this names the same one, or is refused.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import torch
from nvmath.bindings import cublasLt as lt

from autotune_model.runners.backends.batched_experts import bind_batched, default_tile_rows
from autotune_model.runners.backends.cublaslt_matmul import Algorithm, Matmul
from autotune_model.runners.backends.decode import VERSION as DECODE_VERSION
from autotune_model.runners.backends.decode import decode_kernel, decode_kernels
from autotune_model.runners.backends.pieces import (
    Piece,
    Plan,
    along_tokens,
    bind_pieces,
    plan_pieces,
)
from autotune_model.runners.base import Launch, Runner, UnsupportedError
from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.runners.nvfp4 import W4A16
from autotune_model.tactics.candidate import Candidate, SubTactic
from autotune_model.tactics.device import Device
from autotune_model.tactics.geometry import Geometry
from autotune_model.tactics.grouped_form import GROUPED_GEMM
from autotune_model.tactics.problem import Problem

_FIRST_FP4_SM_VERSION = 100


class CublasLtRunner(Runner):
    """It asks the library about the current GPU, which must be the ``device`` it is given."""

    backend = "cublaslt"
    dtypes = ("nvfp4", W4A16)

    def candidates(self, problem: Problem, device: Device) -> Sequence[Candidate]:
        if _is_batched(problem):
            return [_batched_candidate(default_tile_rows(problem))]
        for plan in _plans(problem, device):
            if found := _candidates(plan, _current_gpu()):
                return found
        raise UnsupportedError("cuBLASLt has no algorithm for it")

    def bind(self, problem: Problem, device: Device, sub_tactic: SubTactic) -> Launch:
        if _is_batched(problem):
            return bind_batched(problem, device, sub_tactic)
        plan, algorithm = _parse(problem, device, sub_tactic)
        gpu = _current_gpu()
        return bind_pieces(plan, device, lambda piece: _matmul(plan, piece, gpu).bind(algorithm))

    def kernels(
        self, problem: Problem, device: Device, sub_tactic: SubTactic
    ) -> Sequence[KernelSpec]:
        if _is_batched(problem):
            return decode_kernels(device, problem.output_dtype)
        return _parse(problem, device, sub_tactic)[0].kernels(device)

    def all_kernels(self, arch: str, layer: Problem) -> Iterable[tuple[SubTactic, KernelSpec]]:
        dtype = _decoded_dtype(layer.output_dtype)
        yield ("decode", dtype), decode_kernel(arch, dtype)

    def is_last_resort(self, problem: Problem) -> bool:
        return _is_batched(problem)  # On an H100 it is 5 to 25 times slower than our kernel.

    def version(self, device: Device) -> str:
        _current_gpu()
        return _version()


def _is_batched(problem: Problem) -> bool:
    return (problem.op, problem.dtype) == (GROUPED_GEMM, W4A16)


@cache
def _batched_candidate(tile_rows: int) -> Candidate:
    geometry = Geometry(tile_m=tile_rows, tensor_cores=True, predecode_weight=True)
    return Candidate("cublaslt", ("bmm", tile_rows), geometry, "autotune_model.bmm", _version())


def _current_gpu() -> int:
    if not torch.cuda.is_available():
        raise UnsupportedError("cuBLASLt lists its algorithms only on a GPU")
    return torch.cuda.current_device()


@cache
def _version() -> str:
    return f"{lt.get_version()}-{DECODE_VERSION}"


def _decoded_dtype(output_dtype: str) -> str:
    """cuBLASLt writes a 16-bit type only from operands of that type."""
    return "float16" if output_dtype == "float16" else "bfloat16"


def _plans(problem: Problem, device: Device) -> Iterator[Plan]:
    """The best first. Decoding is the last resort of a GPU with FP4 tensor cores."""
    # The epilogue's bias runs along the contiguous dimension, and is 16 bits wide for FP4. With
    # rows that are not a multiple of 16 bytes, only the library's slow kernels offer it.
    fused_bias = problem.form == ("bias",) and problem.output_dtype != "float32"
    fused_bias &= problem.n % 8 == 0
    if device.sm_version >= _FIRST_FP4_SM_VERSION and problem.dtype != W4A16:
        with suppress(UnsupportedError):
            yield plan_pieces(problem, None, fused_bias)
    yield plan_pieces(problem, _decoded_dtype(problem.output_dtype), fused_bias)


def _parse(problem: Problem, device: Device, sub_tactic: SubTactic) -> tuple[Plan, Algorithm]:
    match sub_tactic:
        case (str(input_dtype), *fields) if [*map(type, fields)] == [int] * len(Algorithm._fields):
            for plan in _plans(problem, device):
                if _input_dtype(plan) == input_dtype:
                    return plan, Algorithm._make(fields)
            raise UnsupportedError(f"cuBLASLt cannot run {problem} on {input_dtype} operands")
    raise UnsupportedError(
        f"A cublaslt tactic is (operand type, {', '.join(Algorithm._fields)}), not {sub_tactic!r}"
    )


def _input_dtype(plan: Plan) -> str:
    return plan.decoded_dtype or "nvfp4"


@lru_cache(maxsize=1024)
def _matmul(plan: Plan, piece: Piece, gpu: int) -> Matmul:
    dtypes = _input_dtype(plan), plan.written_dtype
    return Matmul(gpu, piece, plan.problem.k, *dtypes, plan.fused_bias)


@lru_cache(maxsize=1024)
def _candidates(plan: Plan, gpu: int) -> tuple[Candidate, ...]:
    matmuls = [_matmul(plan, piece, gpu) for piece in plan.pieces()]
    found = []
    options = (plan.transposed, plan.decodes_act)
    for position, algorithm in enumerate(dict.fromkeys(matmuls[0].suggestions())):
        with suppress(UnsupportedError):
            for matmul in matmuls:
                matmul.configure(algorithm)
            found.append(_candidate(_input_dtype(plan), algorithm, position, *options))
    return tuple(found)


@cache
def _candidate(
    input_dtype: str, algorithm: Algorithm, position: int, transposed: bool, decodes_act: bool
) -> Candidate:
    # The library's M, which its names give first, runs along the output's contiguous dimension.
    tile = _sizes(lt.MatmulTile, algorithm.tile)
    cluster = _sizes(lt.ClusterShape, algorithm.cluster)
    stages = _sizes(lt.MatmulStages, algorithm.stages)
    geometry = Geometry(
        tile_m=tile[1],
        tile_n=tile[0],
        tile_k=stages[0],
        cluster_m=cluster[1],
        cluster_n=cluster[0],
        split_k=algorithm.split_k if algorithm.split_k > 0 else None,
        stages=stages[1],
        list_position=position,
    )
    return Candidate(
        CublasLtRunner.backend,
        (input_dtype, *algorithm),
        along_tokens(geometry, transposed, decoded=(decodes_act, input_dtype != "nvfp4")),
        family="autotune_model.cublaslt",
        version=_version(),
    )


def _sizes(enumeration: Any, value: int) -> list[int | None]:
    """From names such as TILE_128x64 and STAGES_64xAUTO. Newer libraries have unnamed values."""
    try:
        name = enumeration(value).name
    except ValueError:
        name = ""
    return [*map(int, re.findall(r"\d+", name)), None, None]
