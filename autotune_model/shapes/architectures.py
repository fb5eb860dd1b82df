"""Which blocks each architecture is made of, and what its checkpoints call their modules."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from autotune_model.shapes import attention, families, feed_forward
from autotune_model.shapes.model_config import Linear, ModelConfig

USUAL_LAYERS = 32  # For a config that leaves the count out.

# Gives the linear layers of one part of the decoder layer with this index.
Block = Callable[[ModelConfig, int], Iterator[Linear]]
# Substitutions, made in turn, from the blocks' name for a module to a checkpoint's.
Naming = Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Architecture:
    blocks: Sequence[Block] = (attention.plain, feed_forward.dense)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Published multimodal configs also leave out what equals these defaults of their text model.
    nested_defaults: Mapping[str, int] = field(default_factory=dict)
    # Where transformers renames modules on loading, a quantiser may have written either name.
    namings: Sequence[Naming] = ({},)
    stored_fused: Sequence[str] = ()  # What a checkpoint already holds as one module.
    layer_kinds: Callable[[ModelConfig], list[str]] | None = None  # Where these give the count.
    outside_layers: Callable[[ModelConfig], Iterator[Linear]] | None = None

    def linears(self, config: ModelConfig) -> Iterator[Linear]:
        if self.layer_kinds:
            config = config.updated({"num_hidden_layers": len(self.layer_kinds(config))})
        for block in self.blocks:
            for index in range(config.layers(USUAL_LAYERS)):
                for linear in block(config, index):
                    if linear.name in self.stored_fused:
                        linear = replace(linear, parts={linear.name: sum(linear.parts.values())})
                    yield linear.under(f"model.layers.{index}")
        if self.outside_layers:
            yield from self.outside_layers(config)
        yield config.head("lm_head", config.size("vocab_size"), config.hidden)

    def names(self, name: str) -> list[str]:
        return [renamed(name, naming) for naming in self.namings]


def renamed(name: str, naming: Naming) -> str:
    for pattern, replacement in naming.items():
        name = re.sub(pattern, replacement, name)
    return name


_LLAMA_2_7B = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}
_MISTRAL_7B = {**_LLAMA_2_7B, "intermediate_size": 14336, "num_key_value_heads": 8}
_GEMMA_3 = {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208}
_HEADS_OF_128, _HEADS_OF_256 = {"head_dim": 128}, {"head_dim": 256}
_QWEN2_BIAS = {"qkv_bias": True, "o_bias": False}

NUMBERED_WEIGHTS = {
    rf"(\.experts\.\d+\.){name}": rf"\1{numbered}"
    for name, numbered in {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}.items()
}
_MIXTRAL_NAMES = {r"\.mlp\.(?=(shared_)?experts)": ".block_sparse_moe.", **NUMBERED_WEIGHTS}
_ONE_SHARED_EXPERT = {"shared_experts": "shared_expert"}
_MIXER = {r"\.(self_attn|mlp)\.": ".mixer."}
_DEEPSEEK_V4_NAMES = {
    r"^model\.": "",
    "^lm_head": "head",
    r"\.self_attn\.(compressor\.)?": ".attn.",
    r"\.mlp\.": ".ffn.",
    r"([qo])_([ab])_proj": r"w\1_\2",
    "kv_proj": "wkv",
    "gate_proj": "w1",
    "down_proj": "w2",
    r"\.up_proj": ".w3",
}
_MINIMAX_M3_LOADED_NAMES = {
    r"(mlp\.|shared_experts\.)(gate|up)_proj": r"\1gate_up_proj",
    r"index_([qk])_proj": r"indexer.\1_proj",
}

_DEEPSEEK = Architecture((attention.latent, feed_forward.deepseek_moe))
_MIXTRAL = Architecture((attention.plain, feed_forward.mixtral_moe), namings=(_MIXTRAL_NAMES, {}))
_QWEN_MOE = Architecture((attention.plain, feed_forward.qwen_moe), namings=(_ONE_SHARED_EXPERT,))
_QWEN_HYBRID_MOE = replace(
    _QWEN_MOE, blocks=(attention.gated_delta_hybrid, feed_forward.qwen_moe), defaults=_HEADS_OF_256
)
# Its first configs do not nest the language model, though transformers does.
_QWEN2_VL = Architecture(defaults=_QWEN2_BIAS, namings=({}, {r"^model\.": "model.language_model."}))
_MINIMAX_M3 = Architecture(
    (families.minimax_m3_attention, families.minimax_m3_moe),
    _HEADS_OF_128,
    namings=(_MIXTRAL_NAMES, _MINIMAX_M3_LOADED_NAMES),
)

ARCHITECTURES = {
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
    "deepseek_v4": Architecture(
        (attention.compressed, feed_forward.deepseek_moe), namings=(_DEEPSEEK_V4_NAMES, {})
    ),
    "gemma": Architecture(defaults=_HEADS_OF_256),
    "gemma2": Architecture(defaults=_HEADS_OF_256),
    "gemma3_text": Architecture(defaults=_HEADS_OF_256, nested_defaults=_GEMMA_3),
    "gemma4_text": Architecture(
        (families.gemma4_attention, families.gemma4_feed_forward),
        {**_HEADS_OF_256, "hidden_size_per_layer_input": 256},
        outside_layers=families.gemma4_layer_inputs,
    ),
    "glm4": Architecture(
        defaults={**_HEADS_OF_128, "attention_bias": True, "o_bias": False},
        stored_fused=("gate_up_proj",),
    ),
    "glm4_moe": Architecture((attention.plain, feed_forward.deepseek_moe), {"o_bias": False}),
    "glm4_moe_lite": _DEEPSEEK,
    "glm_moe_dsa": _DEEPSEEK,
    "gpt_oss": Architecture(
        _MIXTRAL.blocks, {"head_dim": 64, "attention_bias": True, "expert_bias": True}
    ),
    "kimi_k2": _DEEPSEEK,
    "llama": Architecture(nested_defaults=_LLAMA_2_7B),
    "llama4_text": Architecture(
        (attention.plain, feed_forward.llama4_moe),
        _HEADS_OF_128,
        namings=({r"\.mlp\.": ".feed_forward.", **_ONE_SHARED_EXPERT},),
    ),
    "minimax_m2": replace(_MIXTRAL, defaults=_HEADS_OF_128),
    "minimax_m3": _MINIMAX_M3,
    "minimax_m3_vl_text": _MINIMAX_M3,
    "ministral": Architecture(),
    "ministral3": Architecture(defaults=_HEADS_OF_128),
    "mistral": Architecture(nested_defaults=_MISTRAL_7B),
    "mistral4": _DEEPSEEK,
    "mixtral": _MIXTRAL,
    "nemotron_h": Architecture(
        (families.nemotron_mixer,),
        _HEADS_OF_128,
        namings=({**_MIXER, r"^model\.": "backbone."}, _MIXER),
        layer_kinds=families.nemotron_layer_kinds,
    ),
    "phi3": Architecture(stored_fused=("qkv_proj", "gate_up_proj")),
    "qwen2": Architecture(defaults=_QWEN2_BIAS),
    "qwen2_5_vl": _QWEN2_VL,
    "qwen2_moe": replace(_QWEN_MOE, defaults=_QWEN2_BIAS),
    "qwen2_vl": _QWEN2_VL,
    "qwen3": Architecture(defaults=_HEADS_OF_128),
    "qwen3_5_moe_text": _QWEN_HYBRID_MOE,
    "qwen3_5_text": Architecture((attention.gated_delta_hybrid, feed_forward.dense), _HEADS_OF_256),
    "qwen3_moe": _QWEN_MOE,
    "qwen3_next": replace(_QWEN_HYBRID_MOE, stored_fused=("in_proj_qkvz", "in_proj_ba")),
    "qwen3_vl_moe_text": _QWEN_MOE,
    "qwen3_vl_text": Architecture(defaults=_HEADS_OF_128),
}


def _plain_name(name: str) -> str:
    return name.removesuffix("ForCausalLM").removesuffix("_text").replace("_", "").lower()


_BY_PLAIN_NAME = {_plain_name(name): known for name, known in ARCHITECTURES.items()}


def known_architecture(names: Sequence[str]) -> Architecture | None:
    """By model_type or by class name: "qwen2_moe" is "Qwen2MoeForCausalLM"."""
    return next(filter(None, (_BY_PLAIN_NAME.get(_plain_name(name)) for name in names)), None)
