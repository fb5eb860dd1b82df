"""Our tuned grouped GEMM beside Humming's MoE GEMMs and torch's bf16 grouped GEMM (GPU).

Every call starts from bf16 activations. Humming repacks its weights. It has two kernels for rows
sorted by expert, and is credited with the faster. Its index arrays are made outside the timing.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
from humming.layer import HummingLayer
from humming.testing.data import generate_moe_tensors
from torch import Tensor

from autotune_model.ops import nvfp4_grouped_gemm, nvfp4_quantize, w4a16_grouped_gemm
from autotune_model.runners import nvfp4
from benchmarks.suites.kernels import (
    DECODE_TOKENS,
    HUMMING_NVFP4,
    Contender,
    Row,
    humming_configs,
    race,
)


class Model(NamedTuple):
    experts: int
    ranks: int  # That share out the experts.
    shapes: tuple[tuple[int, int], ...]  # (N, K) of the gate and up, and down, projections.


# The kernel was developed on the first two. No table holds the third.
MODELS = {
    "qwen3-30b-a3b": Model(128, 1, ((1536, 2048), (2048, 768))),
    "deepseek-v3-ep8": Model(256, 8, ((4096, 7168), (7168, 2048))),
    "glm-4.5-ep4": Model(160, 4, ((3072, 5120), (5120, 1536))),
}
EXPERTS_PER_TOKEN = 8
TOKENS = (1, 4, 16, 64, 256, 1024, 4096)
# The spread of the experts' log popularity. Tuning uses another distribution than either.
ROUTINGS = {"balanced": 0.0, "skewed": 0.8}
HUMMING_KERNELS = ("grouped_contiguous", "indexed")
RIVALS = ("humming_us", "torch_bf16_us")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--models", choices=MODELS, nargs="+", default=list(MODELS))


def run(args: Namespace) -> tuple[list[Row], Row]:
    rows, summary = [], {}
    for name in args.models:
        points = [row for shape in MODELS[name].shapes for row in _layer(MODELS[name], *shape)]
        rows += [{"model": name, **point} for point in points]
        summary[name] = {ours: _speed_ups(points, ours) for ours in ("w4a16_us", "nvfp4_us")}
    return rows, summary


def group_sizes(model: Model, tokens: int, routing: str) -> Tensor:
    """Rows for each expert of the busiest rank, which the others wait for."""
    generator = torch.Generator().manual_seed(tokens)
    popularity = (ROUTINGS[routing] * torch.randn(model.experts, generator=generator)).exp()
    chosen = popularity.expand(tokens, -1).multinomial(EXPERTS_PER_TOKEN, generator=generator)
    sizes = chosen.flatten().bincount(minlength=model.experts).view(model.ranks, -1)
    return sizes[sizes.sum(1).argmax()]


class _Layer:
    def __init__(self, experts: int, n: int, k: int, row_counts: Sequence[int]) -> None:
        self.dense = torch.randn(experts, n, k, dtype=torch.bfloat16, device="cuda")
        self.scale = nvfp4.global_scale_of(self.dense)
        packed, scales = zip(*(nvfp4_quantize(one, self.scale) for one in self.dense), strict=True)
        self.weights = (torch.stack(packed), torch.cat(scales))
        with torch.device("cuda"):
            self.rival = HummingLayer(n, k, HUMMING_NVFP4, num_experts=experts)
        self.rival.load_from_unquantized(self.dense)
        self.rival.transform()
        self.configs = {
            each: humming_configs(self.rival, each, row_counts) for each in HUMMING_KERNELS
        }

    def contenders(self, x: Tensor, sizes: Tensor) -> dict[str, Contender]:
        offsets, x_scale = sizes.cumsum(0).int(), nvfp4.global_scale_of(x)
        alpha = self.scale.reciprocal().repeat(len(sizes))
        nvfp4_alpha = alpha / x_scale

        def in_nvfp4(weight: Tensor, scales: Tensor) -> Tensor:
            act, act_sf = nvfp4_quantize(x, x_scale)
            operands = (act, weight, act_sf, scales, nvfp4_alpha, offsets, None)
            out: Tensor = nvfp4_grouped_gemm(*operands, torch.bfloat16)
            return out

        return {
            "w4a16_us": (lambda *w: w4a16_grouped_gemm(x, *w, alpha, offsets), self.weights),
            "nvfp4_us": (in_nvfp4, self.weights),
            **{f"humming_{kernel}_us": self._humming(kernel, x, sizes) for kernel in self.configs},
            "torch_bf16_us": (
                lambda weight: torch._grouped_mm(x, weight.mT, offsets),
                [self.dense],
            ),
        }

    def _humming(self, kernel: str, x: Tensor, sizes: Tensor) -> Contender:
        configs = self.configs[kernel]
        config = next(config for above, up_to, config in configs if above < len(x) <= up_to)
        experts = torch.repeat_interleave(sizes).int()[:, None]
        _, *indices = generate_moe_tensors(experts, len(sizes), kernel, config["block_shape"][0])
        names = ("expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded")
        options: dict[str, Any] = dict(zip(names, indices, strict=True))
        options |= {"compute_config": {"gemm_type": kernel}, "tuning_config": configs}

        def launch(weight: Tensor, scales: Tensor) -> Tensor:
            weights = {"weight": weight, "weight_scale": scales}
            out: Tensor = torch.func.functional_call(self.rival, weights, (x,), options)
            return out

        return launch, (self.rival.weight.data, self.rival.weight_scale.data)


def _layer(model: Model, n: int, k: int) -> list[Row]:
    torch.manual_seed(0)
    loads = {(t, routing): group_sizes(model, t, routing) for t in TOKENS for routing in ROUTINGS}
    layer = _Layer(model.experts // model.ranks, n, k, [int(s.sum()) for s in loads.values()])
    return [
        {"tokens": tokens, "routing": routing, "n": n, "k": k} | _point(layer, sizes)
        for (tokens, routing), sizes in loads.items()
    ]


def _point(layer: _Layer, sizes: Tensor) -> Row:
    x = torch.randn(int(sizes.sum()), layer.dense.shape[2], dtype=torch.bfloat16, device="cuda")
    active = int(sizes.count_nonzero())
    groups = zip(x.split(sizes.tolist()), layer.dense, strict=True)
    expected = torch.cat([rows @ weight.T for rows, weight in groups]).float()
    row: Row = {"m": len(x), "active_experts": active}
    row |= race(layer.contenders(x, sizes.cuda()), expected, share_read=active / len(sizes))
    return row | {"humming_us": min(row[f"humming_{kernel}_us"] for kernel in HUMMING_KERNELS)}


def _speed_ups(points: list[Row], ours: str) -> Row:
    summary = {}
    for rival in RIVALS:
        ratios = [(point[rival] / point[ours], point["tokens"]) for point in points]
        decode = [ratio for ratio, tokens in ratios if tokens <= DECODE_TOKENS]
        summary[f"over_{rival.removesuffix('_us')}"] = {
            "all": geometric_mean(ratio for ratio, _ in ratios),
            "worst": min(ratios)[0],
            "decode": geometric_mean(decode),
            "decode_worst": min(decode),
        }
    return summary
