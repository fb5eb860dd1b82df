"""The ``cutlass`` backend: the kernels of ``nvidia-cutlass-operators``, with alpha added.

On Hopper it decodes both operands to bf16, and a sub-tactic is ``(tile, cluster, swizzle,
raster_m)``. On Blackwell and Rubin it runs on NVFP4, and one is ``(tile, cluster, two_cta)``.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

from autotune_model.runners.backends.decode import VERSION as DECODE_VERSION
from autotune_model.runners.backends.decode import decode_kernel
from autotune_model.runners.backends.pieces import (
    Multiply,
    Piece,
    Plan,
    along_tokens,
    bind_pieces,
    plan_pieces,
)
from autotune_model.runners.base import Launch, Runner, UnsupportedError
from autotune_model.runners.compile.kernel_cache import kernel_cache
from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.runners.live_device import max_active_clusters
from autotune_model.runners.operands import OUTPUT_DTYPES
from autotune_model.tactics.candidate import Candidate, SubTactic
from autotune_model.tactics.device import Device
from autotune_model.tactics.geometry import Geometry
from autotune_model.tactics.problem import Problem

# Change one with any change to its kernels' speed: stored timings and winners then lose their say.
HOPPER_VERSION, BLOCKSCALED_VERSION = "75458f16b9ae", "391ea9907afc"

_HOPPER = "sm_90a"
_KERNELS = {
    _HOPPER: "autotune_model.runners.kernels.cutlass_hopper",
    "sm_100a": "autotune_model.runners.kernels.cutlass_blockscaled",
    "sm_103a": "autotune_model.runners.kernels.cutlass_blockscaled",
    "sm_107a": "autotune_model.runners.kernels.cutlass_blockscaled",
}
_DECODED_DTYPE = "bfloat16"
_HOPPER_SHARED_BYTES = 227 << 10


class CutlassRunner(Runner):
    backend = "cutlass"

    def candidates(self, problem: Problem, device: Device) -> Sequence[Candidate]:
        plan = _plan(problem, device.arch)
        return _candidates(device.arch, plan.written_dtype, plan.bias_pass, plan.transposed)

    def bind(self, problem: Problem, device: Device, sub_tactic: SubTactic) -> Launch:
        plan = _plan(problem, device.arch)
        geometry = _tactics(device.arch, plan.written_dtype, plan.bias_pass).get(sub_tactic)
        if geometry is None:
            raise UnsupportedError(
                f"{sub_tactic!r} is not among the cutlass tactics for {problem} on {device.arch}, "
                f"such as {self.candidates(problem, device)[0].sub_tactic}"
            )
        kernel = kernel_cache().load(_spec(device.arch, plan.written_dtype, sub_tactic))
        clusters = max_active_clusters((geometry.cluster_m or 1) * (geometry.cluster_n or 1))
        k = problem.k

        def bind_piece(piece: Piece) -> Multiply:
            rows, columns, pitch = piece
            if plan.decoded_dtype:
                return lambda a, a_scales, b, b_scales, alpha, bias, out, stream: kernel(
                    a, b, alpha, out, stream, rows, columns, k, pitch, clusters
                )
            return lambda a, a_scales, b, b_scales, alpha, bias, out, stream: kernel(
                a, b, a_scales, b_scales, alpha, out, stream, rows, columns, k, clusters
            )

        return bind_pieces(plan, device, bind_piece)

    def kernels(
        self, problem: Problem, device: Device, sub_tactic: SubTactic
    ) -> Sequence[KernelSpec]:
        plan = _plan(problem, device.arch)
        return [_spec(device.arch, plan.written_dtype, sub_tactic), *plan.kernels(device)]

    def all_kernels(self, arch: str, layer: Problem) -> Iterable[tuple[SubTactic, KernelSpec]]:
        _plan(replace(layer, m=128, n=128, k=128), arch)  # It raises if there are none.
        for dtype, bias_pass in (layer.output_dtype, False), ("float32", True):
            for sub_tactic in _tactics(arch, dtype, bias_pass):
                yield sub_tactic, _spec(arch, dtype, sub_tactic)
        if arch == _HOPPER:
            yield ("decode", _DECODED_DTYPE), decode_kernel(arch, _DECODED_DTYPE)

    def version(self, device: Device) -> str:
        return _version(device.arch) if device.arch in _KERNELS else ""


def _plan(problem: Problem, arch: str) -> Plan:
    if arch not in _KERNELS:
        raise UnsupportedError(f"it has kernels for {', '.join(_KERNELS)}, not {arch}")
    plan = plan_pieces(problem, _DECODED_DTYPE if arch == _HOPPER else None)
    if arch != _HOPPER and not plan.pitch == plan.slab_columns == plan.shape[1]:
        raise UnsupportedError(
            "its FP4 kernels write whole rows that are a multiple of 16 bytes, "
            f"and cannot write {plan.shape[1]} elements of {plan.written_dtype}"
        )
    return plan


@cache
def _spec(arch: str, written_dtype: str, sub_tactic: Any) -> KernelSpec:
    return KernelSpec(_KERNELS[arch], arch, (written_dtype, *sub_tactic))


def _version(arch: str) -> str:
    return HOPPER_VERSION + DECODE_VERSION if arch == _HOPPER else BLOCKSCALED_VERSION


@cache
def _candidates(
    arch: str, written_dtype: str, bias_pass: bool, transposed: bool
) -> tuple[Candidate, ...]:
    return tuple(
        Candidate(
            CutlassRunner.backend,
            sub_tactic,
            along_tokens(geometry, transposed, decoded=(arch == _HOPPER, arch == _HOPPER)),
            family="autotune_model.cutlass",
            version=_version(arch),
            compile_key=f"cutlass {written_dtype} {sub_tactic}",
        )
        for sub_tactic, geometry in _tactics(arch, written_dtype, bias_pass).items()
    )


@cache
def _tactics(arch: str, written_dtype: str, bias_pass: bool) -> Mapping[SubTactic, Geometry]:
    """The default first. A bias needs fp32 kernels of its own, so it gets only the plain ones."""
    tactics = _hopper_tactics(written_dtype) if arch == _HOPPER else _blockscaled_tactics(arch)
    return {
        sub_tactic: geometry
        for sub_tactic, geometry in tactics
        if not bias_pass or _is_plain(geometry)
    }


def _is_plain(geometry: Geometry) -> bool:
    in_order = geometry.swizzle == 1 and geometry.raster_m is True
    return in_order and (geometry.cluster_m, geometry.cluster_n) in ((1, 1), (2, 1))


def _hopper_tactics(written_dtype: str) -> Iterable[tuple[SubTactic, Geometry]]:
    for rows, columns, cluster, (swizzle, raster_m) in product(
        (128, 64),
        (128, 256, 64),
        ((1, 1), (2, 1), (1, 2), (2, 2)),
        ((1, True), (1, False), (8, True)),
    ):
        # The library's own rules: two warp groups share the largest tile, the epilogue keeps four
        # buffers of 32 columns, and the rest of shared memory holds stages of both operands.
        groups = 2 if (rows, columns) == (128, 256) else 1
        epilogue_bytes = 4 * 64 * groups * 32 * OUTPUT_DTYPES[written_dtype].itemsize
        stages = (_HOPPER_SHARED_BYTES - 1024 - epilogue_bytes) // ((rows + columns) * 64 * 2)
        tile = (rows, columns, 64)
        yield (
            (tile, cluster, swizzle, raster_m),
            Geometry(
                *tile,
                *cluster,
                split_k=1,
                stages=stages,
                swizzle=swizzle,
                raster_m=raster_m,
                persistent=True,
            ),
        )


def _blockscaled_tactics(arch: str) -> Iterable[tuple[SubTactic, Geometry]]:
    """The library's own. Where it mixes two cluster shapes on SM107, we take each alone."""
    rubin = arch == "sm_107a"
    for rows, columns, two_cta, cluster in product(
        (128, 256) if rubin else (128,),
        (128, 256, 64) if rubin else (128, 192, 64),
        (False, True),
        product((1, 2, 4) if rubin else (2, 4), (1, 2, 4)),
    ):
        if not two_cta or cluster[0] % 2 == 0:
            tile = (rows, columns, 256)
            yield (
                (tile, cluster, two_cta),
                Geometry(
                    *tile,
                    *cluster,
                    split_k=1,
                    swizzle=1,
                    raster_m=True,
                    two_cta=two_cta,
                    persistent=True,
                ),
            )
