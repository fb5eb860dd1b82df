"""Which blocks each architecture is made of, and from that a model's quantised shapes."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from autotune_model.shapes import blocks
from autotune_model.shapes.blocks import Linear, Model
from autotune_model.shapes.checkpoint import Checkpoint
from autotune_model.shapes.layer_shape import LayerShape
from autotune_model.shapes.quantized_modules import NVFP4, QuantizedModules
from autotune_model.tactics.errors import InputError

MAX_LAYERS = 1024
USUAL_LAYERS = 32  # For a config that leaves the count out: no shape depends on it.

# Gives the linear layers of one half of the decoder layer with this index.
Block = Callable[[Model, int], Iterator[Linear]]


def _attention(model: Model, index: int) -> Iterator[Linear]:
    return blocks.attention(model)


def _latent_attention(model: Model, index: int) -> Iterator[Linear]:
    return blocks.latent_attention(model)


def _hybrid_attention(model: Model, index: int) -> Iterator[Linear]:
    if kinds := model.layer_list("layer_types"):
        is_linear = kinds[index % len(kinds)] == "linear_attention"
    else:
        is_linear = (index + 1) % model.size("full_attention_interval", 4) != 0
    if is_linear:
        return blocks.gated_delta_net(model)
    return blocks.attention(model, has_output_gate=True)


def _dense(model: Model, index: int) -> Iterator[Linear]:
    return blocks.dense_mlp(model)


def _mixtral_moe(model: Model, index: int) -> Iterator[Linear]:
    return blocks.routed_experts(model)


def _qwen_moe(model: Model, index: int) -> Iterator[Linear]:
    is_listed_dense = index in (model.layer_list("mlp_only_layers") or ())
    is_sparse = not is_listed_dense and (index + 1) % model.size("decoder_sparse_step", 1) == 0
    return _moe(model, is_sparse, model.size("shared_expert_intermediate_size", 0))


def _deepseek_moe(model: Model, index: int) -> Iterator[Linear]:
    if kinds := model.layer_list("mlp_layer_types"):
        is_sparse = kinds[index % len(kinds)] == "sparse"
    else:
        is_sparse = index >= model.size("first_k_dense_replace", 0)
    shared_width = model.size("n_shared_experts", 0) * model.size("moe_intermediate_size")
    return _moe(model, is_sparse, shared_width)


def _llama4_moe(model: Model, index: int) -> Iterator[Linear]:
    if (listed := model.layer_list("moe_layers")) is not None:
        is_sparse = index in listed
    else:
        is_sparse = (index + 1) % model.size("interleave_moe_layer_step", 1) == 0
    return _moe(model, is_sparse, model.size("intermediate_size"))


def _moe(model: Model, is_sparse: bool, shared_width: int) -> Iterator[Linear]:
    if is_sparse:
        yield from blocks.routed_experts(model)
        yield from blocks.shared_experts(model, shared_width)
    else:
        yield from blocks.dense_mlp(model)


@dataclass(frozen=True, slots=True)
class Architecture:
    attention: Block = _attention
    feed_forward: Block = _dense
    head_dim: int | None = None  # Where the default is not hidden_size over the heads.
    # Published multimodal configs leave out what equals these defaults of their text model.
    nested_defaults: Mapping[str, int] = field(default_factory=dict)


_LLAMA_2_7B = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}
_MISTRAL_7B = {**_LLAMA_2_7B, "intermediate_size": 14336, "num_key_value_heads": 8}
_GEMMA_3 = {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208}

ARCHITECTURES = {
    "deepseek_v2": Architecture(_latent_attention, _deepseek_moe),
    "deepseek_v3": Architecture(_latent_attention, _deepseek_moe),
    "deepseek_v32": Architecture(_latent_attention, _deepseek_moe),
    "gemma": Architecture(head_dim=256),
    "gemma2": Architecture(head_dim=256),
    "gemma3_text": Architecture(head_dim=256, nested_defaults=_GEMMA_3),
    "glm4": Architecture(head_dim=128),
    "glm4_moe": Architecture(feed_forward=_deepseek_moe),
    "glm4_moe_lite": Architecture(_latent_attention, _deepseek_moe),
    "gpt_oss": Architecture(feed_forward=_mixtral_moe, head_dim=64),
    "kimi_k2": Architecture(_latent_attention, _deepseek_moe),
    "llama": Architecture(nested_defaults=_LLAMA_2_7B),
    "llama4_text": Architecture(feed_forward=_llama4_moe, head_dim=128),
    "minimax_m2": Architecture(feed_forward=_mixtral_moe, head_dim=128),
    "ministral": Architecture(),
    "ministral3": Architecture(head_dim=128),
    "mistral": Architecture(nested_defaults=_MISTRAL_7B),
    "mistral4": Architecture(_latent_attention, _deepseek_moe),
    "mixtral": Architecture(feed_forward=_mixtral_moe),
    "phi3": Architecture(),
    "qwen2": Architecture(),
    "qwen2_5_vl": Architecture(),
    "qwen2_moe": Architecture(feed_forward=_qwen_moe),
    "qwen2_vl": Architecture(),
    "qwen3": Architecture(head_dim=128),
    "qwen3_5_moe_text": Architecture(_hybrid_attention, _qwen_moe, head_dim=256),
    "qwen3_5_text": Architecture(_hybrid_attention, head_dim=256),
    "qwen3_moe": Architecture(feed_forward=_qwen_moe),
    "qwen3_next": Architecture(_hybrid_attention, _qwen_moe, head_dim=256),
    "qwen3_vl_moe_text": Architecture(feed_forward=_qwen_moe),
    "qwen3_vl_text": Architecture(head_dim=128),
}
_BY_PLAIN_NAME = {
    name.removesuffix("_text").replace("_", ""): architecture
    for name, architecture in ARCHITECTURES.items()
}


def model_shapes(checkpoint: Checkpoint, tp: int, ep: int) -> list[LayerShape]:
    """Each kind of layer once, if any of the model's layers has it in NVFP4."""
    if tp < 1 or ep < 1 or (tp % ep and ep % tp):
        raise InputError(f"tp={tp} and ep={ep} must be positive, and one must divide the other")
    try:
        architecture = _architecture(checkpoint.text_config)
        if ep > 1 and architecture.feed_forward is _dense:
            raise InputError(f"ep={ep}, but this model has no experts")
        defaults = architecture.nested_defaults if checkpoint.is_nested else {}
        config = {"head_dim": architecture.head_dim, **defaults, **checkpoint.text_config}
        quantized = QuantizedModules(checkpoint.quantization)
        formats = {scheme.weights for scheme in quantized.schemes}
        if formats and NVFP4 not in formats:
            logging.getLogger(__name__).warning("This checkpoint holds no NVFP4.")
        shapes = list(dict.fromkeys(_shapes(architecture, Model(config, tp, ep), quantized)))
        if not shapes:
            raise InputError("the quantisation config leaves no layer in NVFP4")
    except InputError as error:
        raise InputError(f"{checkpoint.source}: {error}") from error
    return shapes


def _architecture(config: Mapping[str, object]) -> Architecture:
    """By model_type, or failing that by class name: "qwen2_moe" is "Qwen2MoeForCausalLM"."""
    classes = config.get("architectures")
    name = config.get("model_type") or (isinstance(classes, list) and classes and classes[0])
    if not isinstance(name, str):
        raise InputError("the config has no model_type")
    plain_name = name.removesuffix("ForCausalLM").removesuffix("_text").replace("_", "").lower()
    if plain_name not in _BY_PLAIN_NAME:
        raise InputError(
            f"unknown architecture {name[:60]!r}; list its shapes in a CSV with columns n and k"
        )
    return _BY_PLAIN_NAME[plain_name]


def _shapes(
    architecture: Architecture, model: Model, quantized: QuantizedModules
) -> Iterator[LayerShape]:
    layers = model.size("num_hidden_layers", USUAL_LAYERS)
    if layers > MAX_LAYERS:
        raise InputError(f"num_hidden_layers is {layers}, above the limit of {MAX_LAYERS}")
    found: set[str] = set()
    for block in (architecture.attention, architecture.feed_forward):
        for index in range(layers):
            for linear in block(model, index):
                if linear.label_prefix + linear.name not in found:
                    shapes = _quantized_shapes(linear, f"model.layers.{index}", quantized)
                    found.update(shape.layer for shape in shapes)
                    yield from shapes
    if _includes(quantized, ["lm_head"]):
        # TensorRT-LLM pads the vocabulary until the ranks divide it.
        yield LayerShape("lm_head", -(-model.size("vocab_size") // model.tp), model.hidden)


def _quantized_shapes(linear: Linear, layer: str, quantized: QuantizedModules) -> list[LayerShape]:
    def is_quantized(part: str) -> bool:
        names = {part, linear.name, linear.aliases.get(part, part)}
        return _includes(
            quantized, [f"{layer}.{at}.{name}" for at in linear.parents for name in names]
        )

    parts = {part: n for part, n in linear.parts.items() if is_quantized(part)}
    # Modules can be fused only if all of them are in the same format.
    if len(parts) == len(linear.parts):
        parts = {linear.name: sum(parts.values())}
    return [
        LayerShape(linear.label_prefix + name, n, linear.k, linear.experts, linear.rows_per_token)
        for name, n in parts.items()
    ]


def _includes(quantized: QuantizedModules, names: list[str]) -> bool:
    names += [f"language_model.{name}" for name in names] + [
        name.replace("model.", "model.language_model.", 1) for name in names
    ]
    if not any(scheme.weights == NVFP4 for scheme in quantized.schemes):
        return not quantized.is_excluded(*names)
    scheme = quantized.scheme(*names)
    return scheme is not None and scheme.weights == NVFP4
