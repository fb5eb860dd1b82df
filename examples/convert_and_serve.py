"""Converts a transformers model to NVFP4, saves it, loads it again, tunes it and generates.

The model is a tiny random Llama, so nothing is downloaded. On a GPU, a second run finds the
winners saved and times nothing.
"""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import autotune_model
from autotune_model import models

MAX_TOKENS = 64

torch.manual_seed(0)
sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=100)).bfloat16()
print(models.convert(model))

with tempfile.TemporaryDirectory() as folder:
    models.save_pretrained(model, folder)
    model = models.load_pretrained(folder)  # On the GPU, if there is one.

prompt = torch.randint(100, (1, 24), device=model.device)
with torch.no_grad(), autotune_model.autotune(max_tokens=MAX_TOKENS) as session:
    model(prompt)
print(f"{sum(len(tuned.outcome.measurements) for tuned in session.results)} timings were taken")

print(model.generate(prompt, max_new_tokens=8)[0, -8:].tolist())
print(f"{len(autotune_model.misses())} problems were served without having been tuned")
