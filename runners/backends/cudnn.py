"""The ``cudnn`` backend: cuDNN Frontend's grouped kernels for SM100, SM103 and SM107.

A sub-tactic is ``(mma_tiler_mn, cluster_shape_mn)``. The package compiles at a tactic's first call.
"""

import importlib
import importlib.metadata
from functools import cache, partial
from typing import Any

import torch

from autotune_model.runners.base import Runner, UnsupportedError
from autotune_model.runners.grouped.glu import GLUS
from autotune_model.runners.grouped.operands import (
    GroupedLaunch,
    GroupedOperands,
    GroupedOutputs,
    check_prob_form,
    why_invalid,
)
from autotune_model.runners.grouped.tiles import Tiles, cut_into_tiles
from autotune_model.runners.nvfp4 import BLOCK, TILE_BLOCKS, take_rows
from autotune_model.runners.operands import ALIGNMENT_BYTES, OUTPUT_DTYPES, readable
from autotune_model.runners.quantize import quantize_on_gpu
from autotune_model.tactics.candidate import Candidate, SubTactic
from autotune_model.tactics.decoders import blackwell
from autotune_model.tactics.device import Device
from autotune_model.tactics.grouped_form import GROUPED_GEMM, GroupedForm, form_of
from autotune_model.tactics.problem import Problem

_SM_VERSIONS = (100, 103, 107)
_PADDED_GROUP_ROWS = 256  # The kernels trust each group to be a multiple of this.
_PACKAGE = "nvidia-cudnn-frontend"
# The package's own default first. A cluster may cover at most 256 rows.
_TACTICS = (
    ((256, 256), (2, 1)),
    ((256, 256), (2, 2)),
    ((128, 256), (1, 1)),
    ((128, 256), (2, 1)),
    ((128, 256), (1, 2)),
)


class CudnnRunner(Runner):
    backend = "cudnn"

    def candidates(self, problem: Problem, device: Device) -> list[Candidate]:
        _require_support(problem, device)
        return [_candidate(tile, cluster, problem.form) for tile, cluster in _TACTICS]

    def bind(self, problem: Problem, device: Device, sub_tactic: SubTactic) -> GroupedLaunch:
        _require_support(problem, device)
        if sub_tactic not in _TACTICS:
            raise UnsupportedError(f"cudnn has no tactic {sub_tactic!r}")
        options = dict(zip(("mma_tiler_mn", "cluster_shape_mn"), sub_tactic, strict=True))
        return partial(_launch, form_of(problem.form), OUTPUT_DTYPES[problem.output_dtype], options)

    def version(self, device: Device) -> str:
        return _version() if device.sm_version in _SM_VERSIONS else ""


@cache
def _version() -> str:
    try:
        return importlib.metadata.version(_PACKAGE)
    except importlib.metadata.PackageNotFoundError:
        raise UnsupportedError(
            "it is not installed (pip install 'autotune-model[cudnn]')"
        ) from None


def _require_support(problem: Problem, device: Device) -> None:
    if problem.op != GROUPED_GEMM:
        raise UnsupportedError("it runs only grouped GEMMs")
    if device.sm_version not in _SM_VERSIONS:
        raise UnsupportedError(f"its kernels are for SM100, 103 and 107, not SM{device.sm_version}")
    _version()
    if reason := why_invalid(problem):
        raise UnsupportedError(reason)
    if problem.k % (BLOCK * TILE_BLOCKS):
        raise UnsupportedError("it would multiply the scales' padding: K must be a multiple of 64")
    if problem.n * OUTPUT_DTYPES[problem.output_dtype].itemsize % ALIGNMENT_BYTES:
        raise UnsupportedError(f"its output rows must be a multiple of {ALIGNMENT_BYTES} bytes")
    if form_of(problem.form).activation and problem.output_dtype == "float32":
        raise UnsupportedError("its NVFP4 GLU kernels take only bfloat16 and float16")


def _candidate(tile: tuple[int, int], cluster: tuple[int, int], form: tuple[str, ...]) -> Candidate:
    geometry = blackwell.cutedsl(tile, cluster)
    key = str(("cudnn", tile, cluster, form))
    return Candidate("cudnn", (tile, cluster), geometry, "cudnn-frontend", _version(), key)


def _launch(form: GroupedForm, dtype: torch.dtype, options: dict[str, Any], *tensors: Any) -> None:
    operands, outputs = GroupedOperands(*tensors[:-2]), GroupedOutputs(*tensors[-2:])
    check_prob_form(form.has_prob, operands.prob)
    m, tiles = operands.rows, cut_into_tiles(operands, _PADDED_GROUP_ROWS)
    padded = _padded(operands, tiles, form)
    arguments = {**_shared_arguments(padded, form), **options, "d_dtype": dtype}
    is_backward = form.variant == "backward"
    results = _backward(form, padded, arguments) if is_backward else _forward(form, arguments)
    # Where each row went, or -1 if it is in no group.
    rows = tiles.rows.flatten()
    places = rows.new_full((m + 1,), -1)
    places = places.index_copy_(0, rows, torch.arange(len(rows), device=rows.device))[:m]
    out, second = results.out[places], None
    if form.variant == "quantized":  # The package writes NVFP4 only from FP8 operands.
        assert operands.extra is not None
        out, second = quantize_on_gpu(out, operands.extra)
    elif results.second is not None and form.variant:
        second = results.second[places]
        second = second.masked_fill_(places < 0, 0) if is_backward else second
    for output, result in zip(outputs, (out, second), strict=True):
        if output is not None and result is not None:
            output.copy_(result)


def _padded(operands: GroupedOperands, tiles: Tiles, form: GroupedForm) -> GroupedOperands:
    """A copy in which the last row fills out each group, as the kernels need."""
    rows = tiles.rows.flatten().clamp(max=operands.rows - 1)
    assert operands.act_sf is not None
    act, act_sf = take_rows(operands.act, operands.act_sf, rows)
    prob, extra = operands.prob, operands.extra
    return operands._replace(
        act=act,
        act_sf=act_sf,
        offsets=(tiles.ends * _PADDED_GROUP_ROWS).int(),
        prob=None if prob is None else prob[rows],
        extra=extra[rows] if extra is not None and form.variant == "backward" else None,
    )


def _forward(form: GroupedForm, arguments: dict[str, Any]) -> GroupedOutputs:
    cudnn = importlib.import_module("cudnn")
    if form.activation is None:
        plain = cudnn.grouped_gemm_quant_wrapper_sm100(**arguments, generate_amax=False)
        return GroupedOutputs(plain["d_tensor"])
    gated = cudnn.grouped_gemm_glu_wrapper_sm100(
        **arguments, **_constants(form), act_func=form.activation, c_dtype=arguments["d_dtype"]
    )
    return GroupedOutputs(gated["d_tensor"], gated["c_tensor"])


def _backward(
    form: GroupedForm, operands: GroupedOperands, arguments: dict[str, Any]
) -> GroupedOutputs:
    prob = arguments["prob_tensor"]
    dprob = None if prob is None else torch.zeros_like(prob)
    gradients = importlib.import_module("cudnn").grouped_gemm_dglu_wrapper_sm100(
        **arguments,
        **_constants(form),
        act_func=f"d{form.activation}",
        c_tensor=operands.extra,
        beta_tensor=torch.ones_like(operands.alpha),
        dprob_tensor=dprob,
        deterministic=True,
    )
    return GroupedOutputs(gradients["d_row_tensor"], dprob)


def _constants(form: GroupedForm) -> dict[str, float]:
    if form.activation != "geglu":
        return {}
    gain, offset, limit = GLUS["geglu"]
    return {
        "geglu_alpha": gain,
        "linear_offset": offset,
        "glu_clamp_max": limit,
        "glu_clamp_min": -limit,
    }


def _shared_arguments(padded: GroupedOperands, form: GroupedForm) -> dict[str, Any]:
    act_fp4, weight, act_sf, weight_scale, alpha, offsets, prob, *_ = padded
    assert act_sf is not None
    return {
        "a_tensor": act_fp4.view(torch.float4_e2m1fn_x2),
        "sfa_tensor": act_sf.view(torch.float8_e4m3fn),
        "b_tensor": weight.view(torch.float4_e2m1fn_x2),
        "sfb_tensor": weight_scale.view(torch.float8_e4m3fn).flatten(),
        "alpha_tensor": readable(alpha),
        "padded_offsets": offsets,
        "prob_tensor": prob,
        "use_single_group_runtime_offsets": not form.has_offsets,
        "sf_vec_size": BLOCK,
    }
