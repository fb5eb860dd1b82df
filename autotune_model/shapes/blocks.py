"""The linear layers of each kind of transformer block, fused and sharded as hosts serve them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from autotune_model.tactics.errors import InputError


@dataclass(frozen=True, slots=True)
class Linear:
    """One GEMM on one rank: checkpoint modules with one input, stacked along N."""

    name: str
    parents: tuple[str, ...]  # Its place within a decoder layer, in each spelling that is used.
    parts: Mapping[str, int]  # Each module's name and output features.
    k: int
    label_prefix: str = ""
    experts: int | None = None
    rows_per_token: int = 1
    aliases: Mapping[str, str] = field(default_factory=dict)  # Other names of the parts.


@dataclass(frozen=True, slots=True)
class Model:
    """A text config, and how many ranks share it."""

    config: Mapping[str, Any]
    tp: int
    ep: int

    def key(self, *keys: str) -> str:
        """The first of these that the config sets."""
        return next((key for key in keys if self.config.get(key) is not None), keys[0])

    def size(self, key: str, default: int | None = None) -> int:
        value = self.config.get(key)
        if value is None or (value == 0 and default is not None):
            if default is None:
                raise InputError(f"the config has no {key}")
            return default
        if type(value) not in (int, float) or value % 1 or value < 1:
            raise InputError(f"{key} is {value!r}, not a whole number above 0")
        return int(value)

    def layer_list(self, key: str) -> list[Any] | None:
        value = self.config.get(key)
        if value is not None and not isinstance(value, list):
            raise InputError(f"{key} is {value!r}, not a list")
        return value

    def shard(self, key: str) -> int:
        return _divide(key, self.size(key), self.tp, f"tp={self.tp}")

    @property
    def hidden(self) -> int:
        return self.size("hidden_size")


ATTENTION = ("self_attn",)
MLP = ("mlp", "feed_forward")
MOE = (*MLP, "block_sparse_moe")
_MIXTRAL_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def attention(model: Model, has_output_gate: bool = False) -> Iterator[Linear]:
    all_heads = model.size("num_attention_heads")
    head_dim = model.size("head_dim", model.hidden // all_heads)
    q = model.shard("num_attention_heads") * head_dim
    kv_heads = model.size("num_key_value_heads", all_heads)
    # With fewer KV heads than ranks, each head is copied to an equal number of them.
    if model.tp % kv_heads == 0:
        kv_heads = model.tp
    kv = _divide("num_key_value_heads", kv_heads, model.tp, f"tp={model.tp}") * head_dim
    parts = {"q_proj": 2 * q if has_output_gate else q, "k_proj": kv, "v_proj": kv}
    yield Linear("qkv_proj", ATTENTION, parts, model.hidden)
    yield _unfused("o_proj", ATTENTION, model.hidden, q)


def latent_attention(model: Model) -> Iterator[Linear]:
    """DeepSeek's. Every rank holds the whole of the projections into the latents."""
    heads = model.shard("num_attention_heads")
    nope_dim, rope_dim = model.size("qk_nope_head_dim"), model.size("qk_rope_head_dim")
    v_dim, kv_rank = model.size("v_head_dim"), model.size("kv_lora_rank")
    if q_rank := model.size("q_lora_rank", 0):
        parts = {"q_a_proj": q_rank, "kv_a_proj_with_mqa": kv_rank + rope_dim}
        yield Linear("fused_qkv_a_proj", ATTENTION, parts, model.hidden)
        yield _unfused("q_b_proj", ATTENTION, heads * (nope_dim + rope_dim), q_rank)
    else:
        yield _unfused("kv_a_proj_with_mqa", ATTENTION, kv_rank + rope_dim, model.hidden)
        yield _unfused("q_proj", ATTENTION, heads * (nope_dim + rope_dim), model.hidden)
    yield _unfused("kv_b_proj", ATTENTION, heads * (nope_dim + v_dim), kv_rank)
    yield _unfused("o_proj", ATTENTION, model.hidden, heads * v_dim)
    if index_heads := model.size("index_n_heads", 0):
        index_dim, indexer = model.size("index_head_dim"), ("self_attn.indexer",)
        yield Linear("wq_b", indexer, {"wq_b": index_heads * index_dim}, q_rank, "indexer.")
        yield Linear("wk", indexer, {"wk": index_dim}, model.hidden, "indexer.")


def gated_delta_net(model: Model) -> Iterator[Linear]:
    """The linear attention of Qwen3-Next and Qwen3.5."""
    parents = ("linear_attn",)
    keys = model.shard("linear_num_key_heads") * model.size("linear_key_head_dim")
    value_heads = model.shard("linear_num_value_heads")
    values = value_heads * model.size("linear_value_head_dim")
    parts = {"in_proj_qkv": 2 * keys + values, "in_proj_z": values}
    yield Linear("in_proj_qkvz", parents, parts, model.hidden)
    parts = {"in_proj_b": value_heads, "in_proj_a": value_heads}
    yield Linear("in_proj_ba", parents, parts, model.hidden)
    yield _unfused("out_proj", parents, model.hidden, values)


def dense_mlp(model: Model) -> Iterator[Linear]:
    width = model.shard(model.key("intermediate_size_mlp", "intermediate_size"))
    return _gated_mlp(model, MLP, width)


def routed_experts(model: Model) -> Iterator[Linear]:
    count_key = model.key("num_experts", "n_routed_experts", "num_local_experts")
    experts = _divide(count_key, model.size(count_key), model.ep, f"ep={model.ep}")
    width_key = model.key("moe_intermediate_size", "intermediate_size")
    # With more ep than tp, data-parallel copies of the other layers share one set of whole experts.
    ways = max(model.tp // model.ep, 1)
    width = _divide(width_key, model.size(width_key), ways, f"tp/ep={ways}")
    # A checkpoint stores each expert apart, or all of them in one tensor.
    parents = tuple(f"{mlp}.experts{expert}" for mlp in MOE for expert in (".0", ""))
    for linear in _gated_mlp(model, parents, width, "experts."):
        rows_per_token = min(experts, model.size("num_experts_per_tok", 1))
        yield replace(
            linear, experts=experts, rows_per_token=rows_per_token, aliases=_MIXTRAL_NAMES
        )


def shared_experts(model: Model, width: int) -> Iterator[Linear]:
    if width:
        parents = tuple(f"{mlp}.shared_expert{plural}" for mlp in MLP for plural in ("", "s"))
        width = _divide("the shared experts' width", width, model.tp, f"tp={model.tp}")
        yield from _gated_mlp(model, parents, width, "shared_experts.")


def _gated_mlp(
    model: Model, parents: tuple[str, ...], width: int, label_prefix: str = ""
) -> Iterator[Linear]:
    parts = {"gate_proj": width, "up_proj": width}
    yield Linear("gate_up_proj", parents, parts, model.hidden, label_prefix)
    yield Linear("down_proj", parents, {"down_proj": model.hidden}, width, label_prefix)


def _unfused(name: str, parents: tuple[str, ...], n: int, k: int) -> Linear:
    return Linear(name, parents, {name: n}, k)


def _divide(what: str, size: int, ways: int, split: str) -> int:
    if size % ways:
        raise InputError(f"{split} does not divide {what} ({size})")
    return size // ways
