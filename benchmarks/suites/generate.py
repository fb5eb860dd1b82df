"""Tokens a second through transformers' generate, in bf16 and then converted and tuned (GPU).

The models have published sizes and random weights. generate runs eagerly unless --compile is
given, and then the host sets the pace. So one step of decoding is also timed in a CUDA graph.
"""

import statistics
import time

import torch

import autotune_model
from autotune_model import models
from benchmarks.harness.llama_tuning import empty_caches, seconds_for
from benchmarks.harness.side_by_side import graph_of, times_us

_HEADS = {"num_attention_heads": 32, "head_dim": 128}
MODELS = {
    "llama-3.1-8b": _HEADS
    | {"model_type": "llama", "vocab_size": 128256, "num_hidden_layers": 32}
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8},
    "qwen3-30b-a3b": _HEADS
    | {"model_type": "qwen3_moe", "vocab_size": 151936, "num_hidden_layers": 48}
    | {"hidden_size": 2048, "moe_intermediate_size": 768, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8},
}


def add_arguments(parser):
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--prompt", type=int, default=128, help="its tokens (default: 128)")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="a static cache, which compiles")


@torch.no_grad()
def run(args):
    from transformers import AutoConfig, AutoModelForCausalLM

    rows = []
    for name in args.models:
        config = AutoConfig.for_model(**MODELS[name])
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(config.vocab_size, (1, args.prompt), device="cuda")
        rows.append({"model": name, "weights": "bf16", **_speeds(model, prompt, args)})
        with empty_caches():
            started_s = time.perf_counter()
            models.convert(model)
            converted_s = time.perf_counter()
            with autotune_model.autotune():
                model(prompt)
            set_up = {"convert_s": converted_s - started_s}
            set_up["tune_s"] = time.perf_counter() - converted_s
            rows.append(
                {"model": name, "weights": "nvfp4", **_speeds(model, prompt, args)} | set_up
            )
        del model
    return rows, {"rows": rows, "misses": len(autotune_model.misses())}


def _speeds(model, prompt, args):
    def generate(count):
        options = {"cache_implementation": "static"} if args.compile else {}
        model.generate(
            prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False, **options
        )

    generate(args.new_tokens)  # Attention is planned once for each length.
    seconds = [seconds_for(lambda: generate(args.new_tokens)) for _ in range(args.repeats)]
    return {
        "gpu_gb": torch.cuda.memory_allocated() / 1e9,
        "generate_tokens_per_s": args.new_tokens / statistics.median(seconds),
        "graph_tokens_per_s": 1e6 / _graph_step_us(model, prompt),
    }


def _graph_step_us(model, prompt):
    from transformers import StaticCache

    length = prompt.shape[1]
    cache = StaticCache(model.config, max_cache_len=length + 128)  # Each replay takes one place.
    model(prompt, past_key_values=cache)
    inputs = {
        "input_ids": prompt[:, -1:],
        "position_ids": prompt.new_full((1, 1), length),
        "attention_mask": (torch.arange(length + 128, device="cuda") <= length).view(1, 1, 1, -1),
    }
    graph = graph_of(lambda: model(**inputs, past_key_values=cache))
    return times_us({"step": graph.replay}, rounds=7)["step"]
