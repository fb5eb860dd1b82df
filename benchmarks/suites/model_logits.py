"""A real model's perplexity with each kind of activation, beside bf16.

The default text is from the Python language reference, which every install has. Each window of
tokens is scored by itself.
"""

import argparse
import copy
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import nn

from autotune_model import models

MODES = ("16bit", "fp8", "nvfp4")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--window", type=int, default=1024)
    parser.add_argument("--activations", nargs="+", choices=MODES, default=MODES)


@torch.no_grad()
def run(args: argparse.Namespace) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device)
    text = args.text.read_text() if args.text else topics["execmodel"] + topics["types"]
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids
    windows = tokens[:, : args.tokens].to(device).split(args.window, dim=1)
    references = [model(window, use_cache=False).logits[0, :-1] for window in windows]
    rows = [{"activations": "bf16 weights", **_scores(references, references, windows)}]
    for mode in args.activations:
        converted = copy.deepcopy(model)
        models.convert(converted, activations=mode)
        logits = (converted(window, use_cache=False).logits[0, :-1] for window in windows)
        rows.append({"activations": mode, **_scores(logits, references, windows)})
    summary = {"model": args.model, "device": device, "tokens": sum(map(torch.numel, windows))}
    return rows, summary | {"scores": rows}


def _scores(all_logits, references, windows) -> dict[str, float]:
    loss = divergence = same_top = count = 0.0
    for logits, reference, window in zip(all_logits, references, windows, strict=True):
        ours, theirs = logits.float().log_softmax(-1), reference.float().log_softmax(-1)
        loss += nn.functional.nll_loss(ours, window[0, 1:], reduction="sum").item()
        divergence += nn.functional.kl_div(ours, theirs, reduction="sum", log_target=True).item()
        same_top += (ours.argmax(-1) == theirs.argmax(-1)).sum().item()
        count += len(ours)
    return {
        "perplexity": math.exp(loss / count),
        "kl_from_bf16": divergence / count,
        "same_top_token": same_top / count,
    }
