"""Random transformers models of a few kilobytes, and what their NVFP4 forms should compute."""

import copy

import torch
import transformers

from autotune_model.models import NVFP4Experts
from autotune_model.models.linear_layer import NVFP4Linear
from autotune_model.runners import nvfp4

SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 128}
HEADS = SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
ROUTED = HEADS | {"num_experts_per_tok": 2}
LATENT = ROUTED | {
    **{"kv_lora_rank": 32, "q_lora_rank": 32, "num_key_value_heads": 4},
    **{"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16},
    **{"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 32},
    "first_k_dense_replace": 1,
}
SIZES = {
    "llama": HEADS,
    "qwen2": HEADS | {"tie_word_embeddings": True},
    "qwen3_moe": ROUTED | {"num_experts": 4, "moe_intermediate_size": 32},
    "mixtral": ROUTED | {"num_local_experts": 4},
    "deepseek_v3": LATENT,
    "deepseek_v32": LATENT | {"index_n_heads": 4, "index_head_dim": 32, "index_topk": 16},
    "gpt_oss": ROUTED | {"num_local_experts": 4, "head_dim": 16},
    "t5": {
        "d_model": 64,
        "d_ff": 64,
        "d_kv": 16,
        "num_layers": 1,
        "num_heads": 4,
        "vocab_size": 128,
    },
    "mamba": SMALL | {"time_step_rank": 16},
    "rwkv": SMALL | {"attention_hidden_size": 64, "rescale_every": 1},
    "bloom": SMALL | {"n_head": 4, "pretraining_tp": 2, "slow_but_exact": True},
}
TOKENS = torch.arange(3, 19).view(2, 8)


def tiny_model(name, dtype=torch.float32, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES[name] | sizes)
    kind = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config, dtype=dtype)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith("proj.bias") or key.endswith("proj_bias"):
                parameter.normal_(std=0.1)
            elif ".experts." in key:  # As they start, they hardly reach the logits.
                parameter.normal_(std=0.15)
    return model.eval()


@torch.no_grad()
def logits(model, tokens=TOKENS):
    tokens = tokens.to(model.device)
    extra = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(tokens, use_cache=False, **extra).logits


def relative_error(actual, expected):
    actual, expected = actual.detach().float().cpu(), expected.detach().float().cpu()
    return float((actual - expected).norm() / expected.norm())


def rounded(weight, factor=None):
    factor = nvfp4.global_scale_of(weight) if factor is None else factor.cpu()
    return (nvfp4.dequantize(*nvfp4.quantize(weight, factor)) / factor).to(weight.dtype)


@torch.no_grad()
def with_rounded_weights(original, converted):
    """transformers' own modules, on weights that are rounded wherever ``converted`` is NVFP4."""
    model = copy.deepcopy(original)
    for name, new in converted.named_modules():
        if isinstance(new, NVFP4Linear):
            weight = model.get_submodule(name).weight
            weight.copy_(rounded(weight, new.weight_global_scale))
        elif isinstance(new, NVFP4Experts):
            old = model.get_submodule(name)
            for stack in getattr(old, new.layout.first_name), old.down_proj:
                for weight in stack.mT if old.is_transposed else stack:
                    weight.copy_(rounded(weight))
    return model
