"""Tunes one layer for up to 64 tokens, then serves it from a CUDA graph.

With no GPU the ops run the exact reference, and there is nothing to tune or capture.
"""

import torch

import autotune_model
from autotune_model.ops import nvfp4_gemm, nvfp4_quantize
from autotune_model.runners.nvfp4 import global_scale_of

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(24, 1024, device=device, dtype=torch.bfloat16)
w = torch.randn(2048, 1024, device=device, dtype=torch.bfloat16)
x_scale, w_scale = global_scale_of(x), global_scale_of(w)
weight, weight_scale = nvfp4_quantize(w, w_scale)
alpha = 1 / (x_scale * w_scale)


def layer(x):
    act_fp4, act_sf = nvfp4_quantize(x, x_scale)
    return nvfp4_gemm(act_fp4, weight, act_sf, weight_scale, alpha, x.dtype)


with autotune_model.autotune(max_tokens=64) as session:
    out = layer(x)
for tuned in session.results:
    outcome = tuned.outcome
    print(f"M={outcome.problem.m}: {outcome.chosen.tactic}, {len(outcome.measurements)} timings")

if device == "cuda":
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x)
    graph.replay()

exact = x.float() @ w.float().T
print(f"Quantising costs a relative error of {(out - exact).norm() / exact.norm():.3f}")
