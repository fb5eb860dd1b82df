"""A Hugging Face model with NVFP4Linear under torch.compile, against the same fake-quantised."""

import argparse
import copy
from typing import Any

import torch
from torch import Tensor, nn

from autotune_model.linear import convert_linears
from autotune_model.runners import nvfp4

TEXT = (
    "A matrix product is divided into tiles, and each tile is computed by one group of threads. "
    "Small tiles keep every processor busy when the matrices are small, while large tiles read "
    "less memory for each multiplication. The best choice depends on the shape of the problem."
)


class FakeQuantizedLinear(nn.Module):
    """Rounds the weight and the input to NVFP4 values, and multiplies them in float64."""

    def __init__(self, linear: nn.Module) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, x: Tensor) -> Tensor:
        (act, act_factor), (weight, weight_factor) = map(_rounded, (x, self.linear.weight))
        out = act @ weight.T * (1 / weight_factor / act_factor)
        return (out if self.linear.bias is None else out + self.linear.bias).to(x.dtype)


def _rounded(x: Any) -> tuple[Tensor, Tensor]:
    factor = nvfp4.global_scale_of(x)
    return nvfp4.dequantize(*nvfp4.quantize(x, factor)).double(), factor


def all_logits(model: nn.Module, tokens: Tensor, compiler: str) -> dict[str, Tensor]:
    converted, faked = copy.deepcopy(model), copy.deepcopy(model)
    for name in convert_linears(converted):
        faked.set_submodule(name, FakeQuantizedLinear(faked.get_submodule(name)))
    # The control: NVFP4 turns any change of rounding between the layers into whole steps.
    rounded_otherwise: Any = copy.deepcopy(faked)
    rounded_otherwise.set_attn_implementation("eager")
    models = {
        "original": model,
        "fake-quantised": faked,
        "fake-quantised, another attention kernel": rounded_otherwise,
        "NVFP4Linear, eager": converted,
        "NVFP4Linear, compiled": torch.compile(converted, fullgraph=True, backend=compiler),
    }
    with torch.no_grad():
        return {name: run(tokens, use_cache=False).logits.float() for name, run in models.items()}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--compiler", default="inductor", help="torch.compile's backend")


def run(args: argparse.Namespace) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device)
    tokens = AutoTokenizer.from_pretrained(args.model)(TEXT, return_tensors="pt").input_ids
    logits = all_logits(model, tokens.to(device), args.compiler)
    faked = logits["fake-quantised"]
    rows = [
        {
            "model": name,
            "relative_difference": float((values - faked).norm() / faked.norm()),
            "same_top_token": float((values.argmax(-1) == faked.argmax(-1)).float().mean()),
            "loss": float(nn.functional.cross_entropy(values[0, :-1].cpu(), tokens[0, 1:])),
        }
        for name, values in logits.items()
    ]
    summary = {"model": args.model, "device": device, "compiler": args.compiler}
    differences = {row["model"]: row["relative_difference"] for row in rows}
    return rows, {**summary, "tokens": tokens.numel(), "difference_from_faked": differences}
