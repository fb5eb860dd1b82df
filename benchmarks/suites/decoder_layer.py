"""A Llama 3.1 8B decoder layer in plain torch, converted and tuned, over the same in bf16 (GPU).

It has separate q, k, v, gate and up, rotary embeddings and causal attention over the call's own
tokens. Two layers run in turn, so that no weight is in L2, and times are for one.
"""

import copy
from functools import partial

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention, silu

import autotune_model
from autotune_model import models
from benchmarks.harness.llama_tuning import empty_caches
from benchmarks.harness.side_by_side import eager_and_graph_us

HIDDEN, WIDTH, KV_FEATURES, HEAD = 4096, 14336, 1024, 128
LAYERS = 2


class DecoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        linear = partial(nn.Linear, bias=False)
        self.attention_norm, self.mlp_norm = nn.RMSNorm(HIDDEN), nn.RMSNorm(HIDDEN)
        self.q_proj, self.o_proj = linear(HIDDEN, HIDDEN), linear(HIDDEN, HIDDEN)
        self.k_proj, self.v_proj = linear(HIDDEN, KV_FEATURES), linear(HIDDEN, KV_FEATURES)
        self.gate_proj, self.up_proj = linear(HIDDEN, WIDTH), linear(HIDDEN, WIDTH)
        self.down_proj = linear(WIDTH, HIDDEN)

    def forward(self, x, cos, sin):
        h = self.attention_norm(x)
        q, k, v = (
            part.view(1, x.shape[1], -1, HEAD).transpose(1, 2)
            for part in (self.q_proj(h), self.k_proj(h), self.v_proj(h))
        )
        q, k = (part * cos + part.roll(HEAD // 2, -1) * sin for part in (q, k))
        attended = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o_proj(attended.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + self.down_proj(silu(self.gate_proj(h)) * self.up_proj(h))


def add_arguments(parser):
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128, 512, 4096])
    parser.add_argument("--activations", nargs="+", default=["auto", "fp8"])


@torch.no_grad()
def run(args):
    with torch.device("cuda"):
        stacks = {"bf16": nn.ModuleList(DecoderLayer() for _ in range(LAYERS)).bfloat16()}
    for mode in args.activations:
        stacks[mode] = copy.deepcopy(stacks["bf16"])
        models.convert(stacks[mode], activations=mode)
    rows = []
    with empty_caches():
        for tokens in args.tokens:
            inputs = layer_inputs(tokens)
            calls = {name: partial(forward, stack, *inputs) for name, stack in stacks.items()}
            with autotune_model.autotune():
                outs = {name: call().float() for name, call in calls.items()}
            for how, times_us in eager_and_graph_us(calls).items():
                rows += [
                    {
                        **{"tokens": tokens, "how": how, "contestant": name},
                        "latency_us": us / LAYERS,
                        "speed_up": times_us["bf16"] / us,
                        "error": float((outs[name] - outs["bf16"]).norm() / outs["bf16"].norm()),
                    }
                    for name, us in times_us.items()
                ]
    summary = {}
    for row in rows:
        cell = f"{row['tokens']}: {row['latency_us']:.0f} us, {row['speed_up']:.2f}x"
        summary.setdefault(f"{row['contestant']}, {row['how']}", []).append(cell)
    return rows, {name: "; ".join(cells) for name, cells in summary.items()}


def layer_inputs(tokens, device="cuda"):
    angles = torch.rand(tokens, HEAD // 2, device=device) * 2 * torch.pi
    cos, sin = angles.cos().repeat(1, 2), torch.cat((-angles.sin(), angles.sin()), 1)
    return [each.bfloat16() for each in (torch.randn(1, tokens, HIDDEN, device=device), cos, sin)]


def forward(stack, x, cos, sin):
    for layer in stack:
        x = layer(x, cos, sin)
    return x
