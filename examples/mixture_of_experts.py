"""A mixture-of-experts layer as two grouped GEMMs, whose captured graph follows the routing.

Groups are not padded, so this runs on Hopper, and on the CPU through the exact reference.
"""

import torch
from torch.nn.functional import silu

import autotune_model
from autotune_model.ops import nvfp4_grouped_gemm, nvfp4_grouped_gemm_quantized, nvfp4_quantize
from autotune_model.runners.grouped.glu import interleave_gate_and_up
from autotune_model.runners.nvfp4 import global_scale_of

EXPERTS, TOP_K, TOKENS, HIDDEN, WIDTH = 8, 2, 24, 512, 256

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(TOKENS, HIDDEN, device=device)
router = torch.randn(HIDDEN, EXPERTS, device=device) / HIDDEN**0.5
gate_up = torch.randn(EXPERTS, 2 * WIDTH, HIDDEN, device=device) / HIDDEN**0.5
down = torch.randn(EXPERTS, HIDDEN, WIDTH, device=device) / WIDTH**0.5

# A checkpoint has the two activation scales from calibration.
x_scale, h_scale = (global_scale_of(torch.tensor(amax, device=device)) for amax in (6.0, 24.0))
gate_up_scale, down_scale = global_scale_of(gate_up), global_scale_of(down)
gate_up_fp4, gate_up_sf = interleave_gate_and_up(*nvfp4_quantize(gate_up, gate_up_scale))
down_fp4, down_sf = nvfp4_quantize(down, down_scale)
gate_up_alpha = (1 / (x_scale * gate_up_scale)).repeat(EXPERTS)
down_alpha = (1 / (h_scale * down_scale)).repeat(EXPERTS)
expert_ids = torch.arange(EXPERTS, device=device)


def layer(x):
    prob, chosen = (x @ router).softmax(-1).topk(TOP_K)
    experts, order = chosen.flatten().sort()
    offsets = torch.searchsorted(experts, expert_ids, right=True, out_int32=True)
    tokens, prob = order // TOP_K, prob.flatten()[order]
    x_fp4, x_sf = nvfp4_quantize(x[tokens], x_scale)
    h_fp4, h_sf = nvfp4_grouped_gemm_quantized(
        x_fp4, gate_up_fp4, x_sf, gate_up_sf, gate_up_alpha, offsets, None, h_scale, None, "swiglu"
    )
    rows = nvfp4_grouped_gemm(h_fp4, down_fp4, h_sf, down_sf, down_alpha, offsets, prob, x.dtype)
    return torch.zeros_like(x).index_add_(0, tokens, rows)


def unquantised_layer(x):
    prob, chosen = (x @ router).softmax(-1).topk(TOP_K)
    gate, up = torch.einsum("th,tenh->ten", x, gate_up[chosen]).chunk(2, -1)
    return torch.einsum("te,tew,tehw->th", prob, silu(gate) * up, down[chosen])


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
assert error < 0.35
