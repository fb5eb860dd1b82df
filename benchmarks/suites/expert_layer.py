"""Qwen3-30B-A3B's experts from routing to output, beside transformers and FlashInfer (GPU).

FlashInfer's is its CUTLASS fused MoE with MXFP4 weights, tuned by its own autotuner. transformers'
is its grouped_mm form in bf16. Every contestant runs several layers in turn, each with its own
weights and uniformly random routing, so that no weight is in L2. Times are for one layer.
"""

import statistics
from functools import partial

import torch
from torch import nn

import autotune_model
from autotune_model import models
from benchmarks.harness.llama_tuning import empty_caches
from benchmarks.harness.side_by_side import eager_and_graph_us

EXPERTS, TOP_K, HIDDEN, WIDTH = 128, 8, 2048, 768
LAYERS = 6  # At one token, each reads 21 MB.
SHAPES = ((2 * WIDTH, HIDDEN), (HIDDEN, WIDTH))


def add_arguments(parser):
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 64, 256, 1024, 4096])
    parser.add_argument("--no-flashinfer", action="store_true")


@torch.no_grad()
def run(args):
    originals = [_bf16_experts() for _ in range(LAYERS)]
    converted = nn.ModuleList(originals)
    models.convert(converted)
    stacks = {"ours": converted, "transformers": originals}
    if not args.no_flashinfer:
        stacks["flashinfer"] = _tuned_flashinfer(args.tokens)
    rows = []
    with empty_caches():
        for tokens in args.tokens:
            inputs = [_routed(tokens) for _ in range(LAYERS)]
            narrow = [(x, chosen.int(), weights) for x, chosen, weights in inputs]
            calls = {
                name: partial(_forward, stack, narrow if name == "flashinfer" else inputs)
                for name, stack in stacks.items()
            }
            with autotune_model.autotune():
                calls["ours"]()
            for how, times_us in eager_and_graph_us(calls, rounds=5).items():
                rows.append({"tokens": tokens, "how": how})
                rows[-1] |= {f"{name}_us": us / LAYERS for name, us in times_us.items()}
    summary = {}
    for how in "graph", "eager":
        some = [row for row in rows if row["how"] == how]
        summary[f"ours_us, {how}"] = " ".join(f"{row['ours_us']:.0f}" for row in some)
        for rival in list(stacks)[1:]:
            ratios = [row[f"{rival}_us"] / row["ours_us"] for row in some]
            each = " ".join(f"{ratio:.2f}" for ratio in ratios)
            summary[f"over {rival}, {how}"] = f"{statistics.geometric_mean(ratios):.2f} ({each})"
    return rows, summary


def _bf16_experts():
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    config = Qwen3MoeConfig(hidden_size=HIDDEN, moe_intermediate_size=WIDTH, num_experts=EXPERTS)
    config._experts_implementation = "grouped_mm"
    with torch.device("cuda"):
        experts = Qwen3MoeExperts(config).bfloat16()
    for weight in experts.parameters():
        weight.normal_(std=0.02)
    return experts


def _tuned_flashinfer(token_counts):
    from flashinfer.autotuner import autotune
    from flashinfer.fused_moe.core import cutlass_fused_moe

    def layer():
        bytes_of = partial(torch.randint, dtype=torch.uint8, device="cuda")
        packed = [bytes_of(0, 256, (EXPERTS, n, k // 2)) for n, k in SHAPES]
        scales = [bytes_of(118, 122, (EXPERTS, n, k // 32)).view(torch.int32) for n, k in SHAPES]
        return lambda *inputs: cutlass_fused_moe(
            *(*inputs, *packed, torch.bfloat16),
            quant_scales=scales,
            use_w4_group_scaling=True,
            tune_max_num_tokens=max(token_counts),
        )

    layers = [layer() for _ in range(LAYERS)]
    x, chosen, weights = _routed(8)
    with autotune(tuning_buckets=tuple(token_counts)):
        layers[0](x, chosen.int(), weights)
    return layers


def _routed(tokens):
    weights, chosen = torch.randn(tokens, EXPERTS, device="cuda").softmax(-1).topk(TOP_K)
    return torch.randn(tokens, HIDDEN, device="cuda").bfloat16(), chosen, weights


def _forward(stack, inputs):
    for layer, operands in zip(stack, inputs, strict=True):
        layer(*operands)
