"""Our tuned ops beside Humming and torch's bf16 GEMM, and our decode and quantise kernels (GPU).

Every call starts from the same bf16 activations, so the NVFP4 and FP8 times include quantising
them. Humming (``pip install humming-kernels``) repacks its weights.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import geometric_mean, median
from typing import Any

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from torch import Tensor

from autotune_model import autotune
from autotune_model.ops import nvfp4_gemm, nvfp4_quantize, w4a8_gemm, w4a16_gemm
from autotune_model.runners import nvfp4
from autotune_model.runners.backends.decode import bind_decode
from autotune_model.runners.live_device import live_device
from autotune_model.timing import Timer, cold_rotation, time_cold

Row = dict[str, Any]
Contender = tuple[Callable[..., Tensor], Sequence[Tensor]]  # A launch, and the weights it takes.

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
OURS = ("w4a16_us", "nvfp4_us", "w4a8_us")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--points", choices=POINTS, nargs="+", default=list(POINTS))


def run(args: Namespace) -> tuple[list[Row], Row]:
    torch.manual_seed(0)
    rows, summary = [], {}
    for name in args.points:
        shapes, tokens = POINTS[name]
        points = [{"points": name, **row} for shape in shapes for row in _layer(*shape, tokens)]
        rows += points
        summary[name] = {ours: _speed_ups(points, ours) for ours in OURS}
    summary["share_of_copy_bandwidth"] = _conversions(16384, 8192)
    return rows, summary


def humming_layer(weight: Tensor) -> HummingLayer:
    n, k = weight.shape
    layer = HummingLayer(n, k, HUMMING_NVFP4, torch_dtype=torch.bfloat16).cuda()
    layer.load_from_unquantized(weight)
    layer.transform()
    return layer


def humming_configs(layer: HummingLayer, gemm_type: str, row_counts: Sequence[int]) -> list[Any]:
    """Its own choices, less those for row counts that it would compile and never meet."""
    return [
        (above, up_to, config)
        for above, up_to, config in get_heuristics_config(layer.humming_config, gemm_type=gemm_type)
        if any(above < m <= up_to for m in row_counts)
    ]


def _layer(n: int, k: int, tokens: tuple[int, ...]) -> list[Row]:
    dense = torch.randn(n, k, dtype=torch.bfloat16, device="cuda")
    rival = humming_layer(dense)
    options = {"tuning_config": humming_configs(rival, "dense", tokens)}
    return [_point(m, dense, rival, options) for m in tokens]


def _point(m: int, dense: Tensor, rival: HummingLayer, options: Row) -> Row:
    n, k = dense.shape
    x = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
    x_scale, weight_scale = nvfp4.global_scale_of(x), nvfp4.global_scale_of(dense)
    weights, alpha = nvfp4_quantize(dense, weight_scale), 1 / weight_scale
    nvfp4_alpha = alpha / x_scale

    def in_nvfp4(weight: Tensor, scales: Tensor) -> Tensor:
        act, act_sf = nvfp4_quantize(x, x_scale)
        return nvfp4_gemm(act, weight, act_sf, scales, nvfp4_alpha, torch.bfloat16)

    def humming(weight: Tensor, scales: Tensor) -> Tensor:
        parameters = {"weight": weight, "weight_scale": scales}
        return torch.func.functional_call(rival, parameters, (x,), options)

    contenders = {
        "w4a16_us": (lambda *weights: w4a16_gemm(x, *weights, alpha), weights),
        "nvfp4_us": (in_nvfp4, weights),
        "w4a8_us": (lambda *weights: w4a8_gemm(x, *weights, alpha), weights),
        "humming_us": (humming, (rival.weight.data, rival.weight_scale.data)),
        "torch_bf16_us": (lambda weight: x @ weight.T, (dense,)),
    }
    row: Row = {"m": m, "n": n, "k": k}
    expected = (x @ dense.T).float()
    return row | race(contenders, expected)


def race(contenders: Mapping[str, Contender], expected: Tensor, share_read: float = 1.0) -> Row:
    """Tunes, checks and times each, in a CUDA graph with its weights out of L2."""
    with autotune() as session:
        for name, (launch, weights) in contenders.items():
            error = ((launch(*weights) - expected).norm() / expected.norm()).item()
            if not error < MAX_QUANTISED_ERROR:
                raise AssertionError(f"{name} is off by {error:.0%} for {tuple(expected.shape)}")
    outcomes = [each.outcome for each in session.results if each.outcome.problem.m == len(expected)]
    timer, samplers = Timer(), {}
    for name, (launch, weights) in contenders.items():
        launch(*weights)
        rotation = cold_rotation(weights, 8, share_read)
        samplers[name] = timer.sampler([partial(launch, *copy) for copy in rotation]), rotation
    # In turns, so that a card which slows as it warms favours no one.
    turns = [{name: sample() for name, (sample, _) in samplers.items()} for _ in range(5)]
    times_us = {name: median(turn[name] for turn in turns) for name in contenders}
    return times_us | {
        f"{each.problem.dtype}_tactic": repr(each.chosen.tactic) for each in outcomes
    }


def _speed_ups(points: list[Row], ours: str) -> Row:
    ratios = [(point["humming_us"] / point[ours], point["m"]) for point in points]
    return {
        "over_humming_decode": geometric_mean(ratio for ratio, m in ratios if m <= DECODE_TOKENS),
        "over_humming_all": geometric_mean(ratio for ratio, _ in ratios),
        "over_humming_worst": min(ratios)[0],
        "over_torch_bf16_longest": geometric_mean(
            p["torch_bf16_us"] / p[ours] for p in points if p["m"] == points[-1]["m"]
        ),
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
