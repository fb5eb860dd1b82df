"""Blocks that one family of models alone has."""

from collections.abc import Iterator
from dataclasses import replace

from autotune_model.shapes import attention, feed_forward
from autotune_model.shapes.model_config import Linear, ModelConfig, unfused
from autotune_model.tactics.errors import InputError

_NEMOTRON_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_GEMMA_FULL_ATTENTION_INTERVAL = 6


def nemotron_layer_kinds(config: ModelConfig) -> list[str]:
    if kinds := config.layer_list(config.key("layers_block_type", "layer_types")):
        return kinds
    pattern = config.values.get("hybrid_override_pattern")
    if not pattern or not isinstance(pattern, str):
        raise InputError("the config has no layers_block_type or hybrid_override_pattern")
    return [_NEMOTRON_LETTERS.get(letter, letter) for letter in pattern]


def nemotron_mixer(config: ModelConfig, index: int) -> Iterator[Linear]:
    """Each layer is one block, whatever its kind, and no MLP has a gate."""
    kind, hidden = nemotron_layer_kinds(config)[index], config.hidden
    has_bias = config.flag("mlp_bias")
    if kind in ("mamba", "linear_attention"):
        yield from attention.mamba2(config, index)
    elif kind in ("attention", "full_attention"):
        yield from attention.plain(config, index)
    elif kind == "mlp":
        width = config.shard("intermediate_size")
        yield from feed_forward.mlp(feed_forward.MLP, hidden, width, has_bias, is_gated=False)
    elif kind == "moe":
        latent = config.size("moe_latent_size", 0)
        yield from feed_forward.routed_experts(config, latent or hidden, is_gated=False)
        width = config.shard("moe_shared_expert_intermediate_size")
        yield from feed_forward.mlp(feed_forward.SHARED_EXPERTS, hidden, width, has_bias, False)
        if latent:
            yield unfused("mixer", "fc1_latent_proj", latent, hidden, has_bias)
            yield unfused("mixer", "fc2_latent_proj", hidden, latent, has_bias)
    else:
        raise InputError(f"layer {index} is of the unknown kind {kind!r:.60}")


def gemma4_attention(config: ModelConfig, index: int) -> Iterator[Linear]:
    """Its full-attention layers have heads of another size, and may use their keys as values."""
    kind = config.of_layer("layer_types", index)
    is_full = (
        kind == "full_attention" if kind else (index + 1) % _GEMMA_FULL_ATTENTION_INTERVAL == 0
    )
    is_full |= index + 1 == config.size("num_hidden_layers")
    keys_are_values = is_full and config.flag("attention_k_eq_v")
    if by_layer := config.values.get("per_layer_config"):
        # transformers pads the layers' numbers with zeros.
        digits = len(str(config.size("num_hidden_layers")))
        layers = config.updated(by_layer).values
        names = (str(index).zfill(width) for width in range(1, digits + 1))
        config = config.updated(next((layers[name] for name in names if name in layers), {}))
    elif is_full:
        config = config.updated({"head_dim": config.size("global_head_dim", 512)})
        if keys_are_values and (heads := config.size("num_global_key_value_heads", 0)):
            config = config.updated({"num_key_value_heads": heads})
    qkv, output = attention.attention(config)
    q, kv = qkv.parts["q_proj"], qkv.parts["k_proj"]
    if _gemma4_reuses_keys(config, index):
        qkv = replace(qkv, name="q_proj", parts={"q_proj": q})
    elif keys_are_values:  # vLLM loads the one weight into both places.
        qkv = replace(qkv, parts={"q_proj": q, "k_proj": 2 * kv})
    yield from (qkv, output)


def gemma4_feed_forward(config: ModelConfig, index: int) -> Iterator[Linear]:
    hidden, width = config.hidden, config.shard("intermediate_size")
    is_doubled = config.flag("use_double_wide_mlp") and _gemma4_reuses_keys(config, index)
    yield from feed_forward.mlp(feed_forward.MLP, hidden, 2 * width if is_doubled else width)
    if config.flag("enable_moe_block"):
        experts = feed_forward.routed_experts(config, hidden)
        yield from (replace(linear, parent="experts") for linear in experts)
    if layer_input := config.size("hidden_size_per_layer_input", 0):
        yield unfused("", "per_layer_input_gate", layer_input, hidden)
        yield unfused("", "per_layer_projection", hidden, layer_input)


def gemma4_layer_inputs(config: ModelConfig) -> Iterator[Linear]:
    if features := config.size("num_hidden_layers") * config.size("hidden_size_per_layer_input", 0):
        outputs = config.split("the layers' inputs", features)
        yield unfused("model", "per_layer_model_projection", outputs, config.hidden)


def _gemma4_reuses_keys(config: ModelConfig, index: int) -> bool:
    return index >= config.size("num_hidden_layers") - config.size("num_kv_shared_layers", 0)


def minimax_m3_attention(config: ModelConfig, index: int) -> Iterator[Linear]:
    """vLLM stacks a sparse layer's indexer below its queries, keys and values."""
    qkv, output = attention.attention(config)
    sparse = config.updated(config.values.get("sparse_attention_config") or {})
    kind = sparse.of_layer(sparse.key("layer_types", "sparse_attention_freq"), index)
    if kind and kind != "full_attention":
        heads_key = sparse.key("sparse_num_index_heads", "index_n_heads")
        heads = sparse.split_or_copy(heads_key, sparse.size(heads_key))
        index_dim = sparse.size(sparse.key("sparse_index_dim", "index_head_dim"))
        indexer = {"index_q_proj": heads * index_dim, "index_k_proj": index_dim}
        qkv = replace(qkv, parts={**qkv.parts, **indexer})
    yield from (qkv, output)


def minimax_m3_moe(config: ModelConfig, index: int) -> Iterator[Linear]:
    kind = config.of_layer(config.key("mlp_layer_types", "moe_layer_freq"), index)
    return feed_forward.moe(config, kind not in ("dense", 0), "shared_intermediate_size")
