"""The linear layers of MLPs and of experts, fused and sharded as hosts serve them."""

import math
from collections.abc import Iterator
from dataclasses import replace

from autotune_model.shapes.layer_shape import SCALE_BLOCK
from autotune_model.shapes.model_config import Linear, ModelConfig, divide, unfused
from autotune_model.shapes.padding import EXPERT_ROWS, round_up

MLP, EXPERTS, SHARED_EXPERTS = "mlp", "mlp.experts", "mlp.shared_experts"


def dense(config: ModelConfig, index: int) -> Iterator[Linear]:
    key = config.key("intermediate_size_mlp", "dense_intermediate_size", "intermediate_size")
    return mlp(MLP, config.hidden, config.shard(key), config.flag("mlp_bias"))


def mixtral_moe(config: ModelConfig, index: int) -> Iterator[Linear]:
    return routed_experts(config, config.hidden)


def qwen_moe(config: ModelConfig, index: int) -> Iterator[Linear]:
    is_listed_dense = index in (config.layer_list("mlp_only_layers") or ())
    is_sparse = not is_listed_dense and (index + 1) % config.size("decoder_sparse_step", 1) == 0
    return moe(config, is_sparse, "shared_expert_intermediate_size")


def llama4_moe(config: ModelConfig, index: int) -> Iterator[Linear]:
    if (listed := config.layer_list("moe_layers")) is not None:
        is_sparse = index in listed
    else:
        is_sparse = (index + 1) % config.size("interleave_moe_layer_step", 1) == 0
    return moe(config, is_sparse, "intermediate_size")


def deepseek_moe(config: ModelConfig, index: int) -> Iterator[Linear]:
    if kind := config.of_layer("mlp_layer_types", index):
        is_sparse = kind != "dense"
    else:
        is_sparse = index >= config.size("first_k_dense_replace", 0)
    if is_sparse:
        yield from routed_experts(config, config.hidden)
        parent = SHARED_EXPERTS
        width = config.size("n_shared_experts", 0) * config.size("moe_intermediate_size")
    else:
        parent, width = MLP, config.size("intermediate_size")
    if width:
        # TensorRT-LLM splits these over fewer ranks rather than cut a scale block.
        ways = math.gcd(width // SCALE_BLOCK, config.tp)
        yield from mlp(parent, config.hidden, width // ways, config.flag("mlp_bias"))


def moe(config: ModelConfig, is_sparse: bool, shared_width_key: str) -> Iterator[Linear]:
    if not is_sparse:
        yield from dense(config, 0)
        return
    yield from routed_experts(config, config.hidden)
    if config.size(shared_width_key, 0):
        yield from mlp(SHARED_EXPERTS, config.hidden, config.shard(shared_width_key))


def routed_experts(config: ModelConfig, hidden: int, is_gated: bool = True) -> Iterator[Linear]:
    count_key = config.key("num_experts", "n_routed_experts", "num_local_experts")
    count = config.size(count_key)
    groups = divide(count_key, count, config.ep, f"ep={config.ep}")
    width_key = config.key("moe_intermediate_size", "intermediate_size")
    # With more ep than tp, data-parallel copies of the other layers share one set of whole experts.
    ways = max(config.tp // config.ep, 1)
    width = divide(width_key, config.size(width_key), ways, f"tp/ep={ways}")
    # A width that cuts a scale block can only be served padded.
    rows = EXPERT_ROWS if width % SCALE_BLOCK else config.padding.expert_rows
    width = round_up(width, max(rows // (2 if is_gated else 1), 1))
    hidden = round_up(hidden, config.padding.expert_hidden)
    top_k = config.size(config.key("num_experts_per_tok", "top_k_experts"), 1)
    for linear in mlp(EXPERTS, hidden, width, config.flag("expert_bias"), is_gated):
        yield replace(linear, groups=groups, rows_per_token=min(groups, top_k), all_experts=count)


def mlp(
    parent: str, hidden: int, width: int, has_bias: bool = False, is_gated: bool = True
) -> Iterator[Linear]:
    if is_gated:
        parts = {"gate_proj": width, "up_proj": width}
        yield Linear(parent, "gate_up_proj", parts, hidden, has_bias)
    else:
        yield unfused(parent, "up_proj", width, hidden, has_bias)
    yield unfused(parent, "down_proj", hidden, width, has_bias)
