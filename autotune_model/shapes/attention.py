"""The linear layers of each kind of attention, fused and sharded as hosts serve them."""

from collections.abc import Iterator
from dataclasses import replace

from autotune_model.shapes.model_config import Linear, ModelConfig, unfused

ATTENTION, INDEXER = "self_attn", "self_attn.indexer"


def attention(config: ModelConfig, has_output_gate: bool = False) -> tuple[Linear, Linear]:
    all_heads = config.size("num_attention_heads")
    head_dim = config.size("head_dim", config.hidden // all_heads)
    q = config.shard("num_attention_heads") * head_dim
    kv_heads = config.size("num_key_value_heads", all_heads)
    kv = config.split_or_copy("num_key_value_heads", kv_heads) * head_dim
    parts = {"q_proj": 2 * q if has_output_gate else q, "k_proj": kv, "v_proj": kv}
    return (
        Linear(
            ATTENTION, "qkv_proj", parts, config.hidden, config.flag("qkv_bias", "attention_bias")
        ),
        unfused(ATTENTION, "o_proj", config.hidden, q, config.flag("o_bias", "attention_bias")),
    )


def plain(config: ModelConfig, index: int) -> Iterator[Linear]:
    yield from attention(config)


def latent(config: ModelConfig, index: int) -> Iterator[Linear]:
    """DeepSeek's. Every rank holds the whole of the projections into the latents."""
    hidden, has_bias = config.hidden, config.flag("attention_bias")
    heads = config.shard("num_attention_heads")
    nope_dim, rope_dim = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
    v_dim, kv_rank = config.size("v_head_dim"), config.size("kv_lora_rank")
    if q_rank := config.size("q_lora_rank", 0):
        parts = {"q_a_proj": q_rank, "kv_a_proj_with_mqa": kv_rank + rope_dim}
        yield Linear(ATTENTION, "fused_qkv_a_proj", parts, hidden, has_bias)
        yield unfused(ATTENTION, "q_b_proj", heads * (nope_dim + rope_dim), q_rank)
    else:
        yield unfused(ATTENTION, "kv_a_proj_with_mqa", kv_rank + rope_dim, hidden, has_bias)
        yield unfused(ATTENTION, "q_proj", heads * (nope_dim + rope_dim), hidden)
    yield unfused(ATTENTION, "kv_b_proj", heads * (nope_dim + v_dim), kv_rank)
    yield unfused(ATTENTION, "o_proj", hidden, heads * v_dim, has_bias)
    if (index_heads := config.size("index_n_heads", 0)) and _has_own_indexer(config, index):
        index_dim = config.size("index_head_dim")
        yield unfused(INDEXER, "wq_b", index_heads * index_dim, q_rank)
        yield unfused(INDEXER, "wk", index_dim, hidden)


def _has_own_indexer(config: ModelConfig, index: int) -> bool:
    if kind := config.of_layer("indexer_types", index):
        return bool(kind == "full")
    skipped = config.size("index_skip_topk_offset", 2) - 1
    return max(index - skipped, 0) % config.size("index_topk_freq", 1) == 0


def compressed(config: ModelConfig, index: int) -> Iterator[Linear]:
    """DeepSeek-V4's. Hosts never quantise its compressors."""
    hidden, q_rank, head_dim = config.hidden, config.size("q_lora_rank"), config.size("head_dim")
    yield Linear(ATTENTION, "fused_qkv_a_proj", {"q_a_proj": q_rank, "kv_proj": head_dim}, hidden)
    outputs = config.shard("num_attention_heads") * head_dim
    yield unfused(ATTENTION, "q_b_proj", outputs, q_rank)
    groups, o_rank = config.shard("o_groups"), config.size("o_lora_rank")
    # Each group of heads has a weight of its own, and one row for each token.
    o_a = unfused(ATTENTION, "o_a_proj", o_rank, outputs // groups)
    yield replace(o_a, groups=groups, rows_per_token=groups) if groups > 1 else o_a
    yield unfused(ATTENTION, "o_b_proj", hidden, groups * o_rank)
    kind = config.of_layer(config.key("layer_types", "compress_ratios"), index)
    if kind in ("compressed_sparse_attention", 4):
        index_features = config.size("index_n_heads") * config.size("index_head_dim")
        yield unfused("self_attn.compressor.indexer", "q_b_proj", index_features, q_rank)


def gated_delta_hybrid(config: ModelConfig, index: int) -> Iterator[Linear]:
    """The linear attention of Qwen3-Next and Qwen3.5, with full attention in some layers."""
    if kind := config.of_layer("layer_types", index):
        is_linear = kind == "linear_attention"
    else:
        is_linear = (index + 1) % config.size("full_attention_interval", 4) != 0
    if not is_linear:
        yield from attention(config, has_output_gate=True)
        return
    keys = config.shard("linear_num_key_heads") * config.size("linear_key_head_dim")
    value_heads = config.shard("linear_num_value_heads")
    values = value_heads * config.size("linear_value_head_dim")
    parts = {"in_proj_qkv": 2 * keys + values, "in_proj_z": values}
    yield Linear("linear_attn", "in_proj_qkvz", parts, config.hidden)
    parts = {"in_proj_b": value_heads, "in_proj_a": value_heads}
    yield Linear("linear_attn", "in_proj_ba", parts, config.hidden)
    yield unfused("linear_attn", "out_proj", config.hidden, values)


def mamba2(config: ModelConfig, index: int) -> Iterator[Linear]:
    heads, has_bias = config.shard("mamba_num_heads"), config.flag("use_bias")
    inner = heads * config.size("mamba_head_dim")
    groups = config.split_or_copy("n_groups", config.size(config.key("mamba_n_groups", "n_groups")))
    outputs = 2 * inner + 2 * groups * config.size("ssm_state_size") + heads
    yield unfused("mixer", "in_proj", outputs, config.hidden, has_bias)
    yield unfused("mixer", "out_proj", config.hidden, inner, has_bias)
