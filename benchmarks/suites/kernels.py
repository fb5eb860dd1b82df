"""Our tuned op beside Humming and torch's bf16 GEMM, and our decode and quantise kernels (GPU).

Humming (``pip install humming-kernels``) repacks its weights and takes bf16 activations. We take
both operands as they are, so our time is also given with the activation's quantising.
"""

from argparse import ArgumentParser, Namespace
from statistics import geometric_mean
from typing import Any

import torch
from humming.layer import HummingLayer
from torch import Tensor

from autotune_model import autotune
from autotune_model.ops import nvfp4_gemm, nvfp4_quantize
from autotune_model.runners import nvfp4
from autotune_model.runners.backends.decode import bind_decode
from autotune_model.runners.live_device import live_device
from autotune_model.tactics.problem import Problem
from autotune_model.timing import time_cold

Row = dict[str, Any]

# (N, K) and M. The kernels were developed on the first set. No table holds the second.
POINTS = {
    "development": (
        ((4096, 4096), (28672, 4096), (4096, 14336), (7168, 2048), (10240, 8192)),
        (1, 8, 16, 64, 128, 512, 4096),
    ),
    "unseen": (
        ((5120, 13824), (18944, 3584), (2560, 9728), (12288, 6144), (1536, 4096)),
        (1, 6, 12, 72, 290, 700, 3000),
    ),
}
HUMMING_NVFP4 = {
    "dtype": "float4e2m1",
    "scale_dtype": "float8e4m3",
    "group_size": 16,
    "scale_type": "group",
    "scale_2_type": "tensor",
}
# NVFP4 is about 10% off for each quantised operand of normal values.
MAX_QUANTISED_ERROR = 0.2
DECODE_TOKENS = 16


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--points", choices=POINTS, nargs="+", default=list(POINTS))


def run(args: Namespace) -> tuple[list[Row], Row]:
    torch.manual_seed(0)
    rows, summary = [], {}
    for name in args.points:
        shapes, tokens = POINTS[name]
        points = [{"points": name, **row} for shape in shapes for row in _layer(*shape, tokens)]
        rows += points
        summary[name] = {ours: _speed_ups(points, ours) for ours in ("gemm_us", "quantize_gemm_us")}
    summary["share_of_copy_bandwidth"] = _conversions(16384, 8192)
    return rows, summary


def humming_layer(weight: Tensor) -> HummingLayer:
    n, k = weight.shape
    layer = HummingLayer(n, k, HUMMING_NVFP4, torch_dtype=torch.bfloat16).cuda()
    layer.load_from_unquantized(weight)
    layer.transform()
    return layer


def _layer(n: int, k: int, tokens: tuple[int, ...]) -> list[Row]:
    dense = torch.randn(n, k, dtype=torch.bfloat16, device="cuda")
    rival = humming_layer(dense)
    with autotune() as session:
        for m in tokens:
            nvfp4_gemm(*nvfp4.random_operands(Problem(m, n, k), "cuda")[:5], torch.bfloat16)
    chosen = {tuned.outcome.problem.m: tuned.outcome.chosen.tactic for tuned in session.results}
    return [{**_point(m, dense, rival), "tactic": repr(chosen[m])} for m in tokens]


def _point(m: int, dense: Tensor, rival: HummingLayer) -> Row:
    n, k = dense.shape
    x = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
    x_scale, weight_scale = nvfp4.global_scale_of(x), nvfp4.global_scale_of(dense)
    act, act_sf = nvfp4_quantize(x, x_scale)
    weights, alpha = nvfp4_quantize(dense, weight_scale), 1 / (x_scale * weight_scale)

    def gemm(weight: Tensor, scales: Tensor) -> Tensor:
        return nvfp4_gemm(act, weight, act_sf, scales, alpha, torch.bfloat16)

    def quantize_gemm(weight: Tensor, scales: Tensor) -> Tensor:
        fresh, fresh_sf = nvfp4_quantize(x, x_scale)
        return nvfp4_gemm(fresh, weight, fresh_sf, scales, alpha, torch.bfloat16)

    def humming(weight: Tensor, scales: Tensor) -> Tensor:
        return torch.func.functional_call(rival, {"weight": weight, "weight_scale": scales}, (x,))

    contenders = {
        "gemm_us": (gemm, weights),
        "quantize_gemm_us": (quantize_gemm, weights),
        "humming_us": (humming, (rival.weight.data, rival.weight_scale.data)),
        "torch_bf16_us": (lambda weight: x @ weight.T, (dense,)),
    }
    row: Row = {"m": m, "n": n, "k": k}
    expected = (x @ dense.T).float()
    for name, (launch, operands) in contenders.items():
        error = ((launch(*operands) - expected).norm() / expected.norm()).item()
        if not error < MAX_QUANTISED_ERROR:
            raise AssertionError(f"{name} is off by {error:.0%} at {row}")
    # Forwards and then backwards, so that a card which slows as it warms favours no one.
    for name in (*contenders, *reversed(contenders)):
        row[name] = row.get(name, 0.0) + time_cold(*contenders[name]) / 2
    return row


def _speed_ups(points: list[Row], ours: str) -> Row:
    ratios = [(point["humming_us"] / point[ours], point["m"]) for point in points]
    return {
        "over_humming_decode": geometric_mean(ratio for ratio, m in ratios if m <= DECODE_TOKENS),
        "over_humming_all": geometric_mean(ratio for ratio, _ in ratios),
        "over_humming_worst": min(ratios)[0],
        "over_torch_bf16_all": geometric_mean(p["torch_bf16_us"] / p[ours] for p in points),
    }


def _conversions(rows: int, k: int) -> Row:
    x = torch.randn(rows, k, dtype=torch.bfloat16, device="cuda")
    scale, out = nvfp4.global_scale_of(x), torch.empty_like(x)
    packed = nvfp4_quantize(x, scale)
    decode = bind_decode(live_device(x.get_device()), "bfloat16", k)
    copy_bytes_per_us = 2 * x.nbytes / time_cold(out.copy_, [x])
    floor_us = (x.nbytes + sum(tensor.nbytes for tensor in packed)) / copy_bytes_per_us
    return {
        "copy_tb_per_s": copy_bytes_per_us / 1e6,
        "quantize": floor_us / time_cold(lambda source: nvfp4_quantize(source, scale), [x]),
        "decode": floor_us / time_cold(lambda *source: decode(*source, 0, rows, out), packed),
    }
