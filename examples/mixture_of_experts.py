"""A mixture-of-experts layer from the ops, whose captured graph follows the routing.

For a transformers model, ``autotune_model.models.convert`` builds the same thing.
"""

import torch
from torch.nn.functional import silu

import autotune_model
from autotune_model.ops import nvfp4_quantize, w4a16_grouped_gemm
from autotune_model.ops.routing import combine_rows, sort_by_expert
from autotune_model.runners.grouped.glu import interleave_gate_and_up
from autotune_model.runners.nvfp4 import global_scale_of

EXPERTS, TOP_K, TOKENS, HIDDEN, WIDTH = 8, 2, 24, 512, 256

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
floats = {"device": device, "dtype": torch.bfloat16}
x = torch.randn(TOKENS, HIDDEN, **floats)
router = torch.randn(HIDDEN, EXPERTS, **floats) / HIDDEN**0.5
gate_up = torch.randn(EXPERTS, 2 * WIDTH, HIDDEN, **floats) / HIDDEN**0.5
down = torch.randn(EXPERTS, HIDDEN, WIDTH, **floats) / WIDTH**0.5

gate_up_scale, down_scale = global_scale_of(gate_up), global_scale_of(down)
gate_up_fp4 = interleave_gate_and_up(*nvfp4_quantize(gate_up, gate_up_scale))
down_fp4 = nvfp4_quantize(down, down_scale)
gate_up_alpha, down_alpha = (1 / gate_up_scale).repeat(EXPERTS), (1 / down_scale).repeat(EXPERTS)


def layer(x):
    weights, chosen = (x @ router).softmax(-1).topk(TOP_K)
    offsets, tokens, rows = sort_by_expert(chosen, EXPERTS)
    inner = w4a16_grouped_gemm(
        x, *gate_up_fp4, gate_up_alpha, offsets, tokens=tokens, activation="swiglu"
    )
    return combine_rows(w4a16_grouped_gemm(inner, *down_fp4, down_alpha, offsets), rows, weights)


def unquantised_layer(x):
    weights, chosen = (x @ router).softmax(-1).topk(TOP_K)
    gate, up = torch.einsum("th,tenh->ten", x, gate_up[chosen]).chunk(2, -1)
    return torch.einsum("te,tew,tehw->th", weights, silu(gate) * up, down[chosen])


with autotune_model.autotune():
    out = layer(x)

if device == "cuda":
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x)
    x.normal_()  # Other tokens, and so other groups.
    graph.replay()

exact = unquantised_layer(x)
error = (out - exact).norm() / exact.norm()
print(f"Quantising costs a relative error of {error:.3f}")
assert error < 0.25
