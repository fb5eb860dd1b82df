"""Converts a model's linear layers to NVFP4, tunes them once, and serves it under torch.compile.

On a GPU, a second run finds the winners saved and times nothing.
"""

import torch
from torch import nn

import autotune_model
from autotune_model.linear import convert_linears

MAX_TOKENS = 64

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 512))
model.to(device, torch.bfloat16)
print("Converted layers", ", ".join(convert_linears(model)))
print(f"{autotune_model.load_winners()} winners were saved already")

with autotune_model.autotune(max_tokens=MAX_TOKENS) as session:
    model(torch.randn(1, 512, device=device, dtype=torch.bfloat16))
print(f"{sum(len(tuned.outcome.measurements) for tuned in session.results)} timings were taken")

# On the CPU the ops run the exact reference, and Inductor would only cost time.
backend = "inductor" if device == "cuda" else "aot_eager"
compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
with torch.no_grad():
    for tokens in (5, 24, MAX_TOKENS):
        compiled(torch.randn(tokens, 512, device=device, dtype=torch.bfloat16))
print(f"{len(autotune_model.misses())} problems were served without having been tuned")
