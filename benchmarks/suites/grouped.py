"""Our tuned grouped GEMM beside Humming's MoE GEMMs and torch's bf16 grouped GEMM (GPU).

Humming repacks its weights and takes bf16 activations. It has two kernels for rows sorted by
expert, and is credited with the faster at each point. Its index arrays are made outside the timing.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from functools import partial
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import torch
from humming.layer import HummingLayer
from humming.testing.data import generate_moe_tensors
from humming.tune import get_heuristics_config
from torch import Tensor

from autotune_model import autotune
from autotune_model.ops import nvfp4_grouped_gemm, nvfp4_quantize
from autotune_model.runners import nvfp4
from autotune_model.timing import Timer, cold_rotation
from benchmarks.suites.kernels import DECODE_TOKENS, HUMMING_NVFP4, MAX_QUANTISED_ERROR, Row

Contender = tuple[Callable[..., Tensor], Sequence[Tensor]]  # A launch, and the weights it takes.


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
        summary[name] = {ours: _speed_ups(points, ours) for ours in ("gemm_us", "quantize_gemm_us")}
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
        # Humming's own choices, less those for row counts that it would compile and never meet.
        self.configs = {
            kernel: [
                (above, up_to, config)
                for above, up_to, config in get_heuristics_config(
                    self.rival.humming_config, gemm_type=kernel
                )
                if any(above < m <= up_to for m in row_counts)
            ]
            for kernel in HUMMING_KERNELS
        }

    def contenders(self, x: Tensor, sizes: Tensor) -> dict[str, Contender]:
        offsets, x_scale = sizes.cumsum(0).int(), nvfp4.global_scale_of(x)
        alpha = (1 / (x_scale * self.scale)).repeat(len(sizes))
        quantized = nvfp4_quantize(x, x_scale)

        def gemm(weight: Tensor, scales: Tensor, act: Sequence[Tensor] = quantized) -> Tensor:
            operands = (act[0], weight, act[1], scales, alpha, offsets, None)
            out: Tensor = nvfp4_grouped_gemm(*operands, torch.bfloat16)
            return out

        return {
            "gemm_us": (gemm, self.weights),
            "quantize_gemm_us": (
                lambda *w: gemm(w[0], w[1], nvfp4_quantize(x, x_scale)),
                self.weights,
            ),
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
    points = {}
    with autotune() as session:
        for key, sizes in loads.items():
            x = torch.randn(int(sizes.sum()), k, dtype=torch.bfloat16, device="cuda")
            points[key] = x, layer.contenders(x, sizes.cuda())
            points[key][1]["gemm_us"][0](*layer.weights)
    tactics = {tuned.outcome.problem.m: tuned.outcome.chosen.tactic for tuned in session.results}
    return [
        {"tokens": tokens, "routing": routing, "n": n, "k": k, "tactic": repr(tactics[len(x)])}
        | _point(layer, x, loads[tokens, routing], contenders)
        for (tokens, routing), (x, contenders) in points.items()
    ]


def _point(layer: _Layer, x: Tensor, sizes: Tensor, contenders: dict[str, Contender]) -> Row:
    active = int(sizes.count_nonzero())
    row: Row = {"m": len(x), "active_experts": active}
    groups = zip(x.split(sizes.tolist()), layer.dense, strict=True)
    expected = torch.cat([rows @ weight.T for rows, weight in groups]).float()
    timer, samplers = Timer(), {}
    for name, (launch, weights) in contenders.items():
        error = ((launch(*weights) - expected).norm() / expected.norm()).item()
        if not error < MAX_QUANTISED_ERROR:
            raise AssertionError(f"{name} is off by {error:.0%} at {row}")
        rotation = cold_rotation(weights, 8, share_read=active / len(sizes))
        samplers[name] = timer.sampler([partial(launch, *copy) for copy in rotation]), rotation
    # In turns, so that a card which slows as it warms favours no one.
    turns = [{name: sample() for name, (sample, _) in samplers.items()} for _ in range(5)]
    row |= {name: median(turn[name] for turn in turns) for name in contenders}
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
