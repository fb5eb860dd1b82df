"""The linear layers of any architecture that transformers knows, from a model with no weights."""

import re
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from typing import Any

from autotune_model.shapes import feed_forward
from autotune_model.shapes.architectures import NUMBERED_WEIGHTS, Naming, renamed
from autotune_model.shapes.checkpoint import Checkpoint
from autotune_model.shapes.layer_shape import SCALE_BLOCK
from autotune_model.shapes.model_config import Linear, ModelConfig, unfused
from autotune_model.shapes.transformers_config import (
    check_layer_counts,
    transformers_config,
    without_kernels,
)
from autotune_model.tactics.errors import InputError

_ADVICE = "list its shapes in a CSV with columns n and k"
# What hosts stack into one GEMM.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "w13": ("w1", "w3"),
}
# Routers stay in 16 bits, as does whatever embeds the inputs.
_LEFT_OUT = re.compile(r"\.(gate|router|shared_expert_gate|weights_proj|embed_\w+)(\.|$)")
# Hosts agree on how these are split. For other names, transformers' own plan decides.
_NAMES_BY_SPLIT = {
    "query heads": "q_proj q_b_proj kv_b_proj",
    "kv heads": "k_proj v_proj",
    "all heads": "qkv_proj query_key_value c_attn Wqkv",
    "colwise": "gate_proj up_proj gate_up_proj fc1 c_fc dense_h_to_4h w1 w3"
    " in_proj_qkv in_proj_z in_proj_b in_proj_a",
    "rowwise": "o_proj out_proj dense down_proj fc2 c_proj dense_4h_to_h w2",
    "whole": "q_a_proj kv_a_proj_with_mqa",
}
_SPLITS = {name: split for split, names in _NAMES_BY_SPLIT.items() for name in names.split()}
# transformers stacks some modules on loading.
_STORED_NAMINGS: list[Naming] = [{}, NUMBERED_WEIGHTS, {"gate_up_proj": "gate_proj"}]
_TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts", "num_experts_per_token", "moe_topk", "moe_k")


class MetaModel:
    """Only transformers' own classes are built. A checkpoint's code is never run."""

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        check_layer_counts(checkpoint.config)
        self._model, self._renamings = _build(checkpoint)
        values, usual_names = vars(self._model.config), self._model.config.attribute_map
        renamed_values = {usual: values.get(own) for usual, own in usual_names.items()}
        self._config = replace(config, values={**values, **renamed_values})

    def names(self, name: str) -> list[str]:
        """Its name in the model, and in a checkpoint that transformers renames on loading."""
        stored = f"{name}.weight"
        for renaming in self._renamings:
            stored = renaming.rename_source_key(stored)[0]
        names = (name, stored.removesuffix(".weight"))
        return [renamed(name, naming) for name in names for naming in _STORED_NAMINGS]

    def linears(self) -> Iterator[Linear]:
        config, head = self._config, self._model.get_output_embeddings()
        head_name, prefix = "lm_head", "model" if head is None else ""
        for path, module in self._model.named_modules(prefix=prefix):
            if module is head:
                head_name = path
            elif path.endswith(".experts"):
                yield from self._experts(path, module)
            elif not (_matrix_of(module) or _LEFT_OUT.search(path) or ".experts." in path):
                self._refuse_unknown_weights(path, module)
                yield from _stacked(dict(self._children(path, module, head)))
        if size := _matrix_of(head):
            yield config.head(head_name, *size, head.bias is not None)
        else:
            yield config.head(head_name, config.size("vocab_size"), config.hidden)

    def _children(self, path: str, parent: Any, head: Any) -> Iterator[tuple[str, Linear]]:
        for name, child in parent.named_children():
            size = None if child is head or _LEFT_OUT.search(f".{name}") else _matrix_of(child)
            # No quantiser takes a layer whose inputs do not fill their scale blocks.
            if size and size[1] % SCALE_BLOCK == 0:
                n, k = self._shard(f"{path}.{name}", parent, *size)
                yield name, unfused(path, name, n, k, child.bias is not None)

    def _shard(self, path: str, parent: Any, n: int, k: int) -> tuple[int, int]:
        config, name = self._config, path.rpartition(".")[2]
        in_plan = re.sub(r"\.\d+\.", ".*.", path.partition(".")[2])
        split = _SPLITS.get(name) or (self._model.config.base_model_tp_plan or {}).get(in_plan)
        if config.tp == 1 or split == "whole" or ".indexer." in path:
            return n, k
        if split == "rowwise":
            return n, config.split(f"the inputs of {path}", k)
        if split == "query heads":
            config.shard("num_attention_heads")
        if split in ("colwise", "query heads"):
            return config.split(f"the outputs of {path}", n), k
        if split in ("kv heads", "all heads"):
            queries = config.size("num_attention_heads") if split == "all heads" else 0
            copies = 2 if queries else 1
            # A layer knows its own heads, which need not be those of the others.
            own_dim = getattr(parent, "v_head_dim", None) if name == "v_proj" else None
            kv_heads = config.size(config.key("num_key_value_heads", "num_attention_heads"))
            head_dim = own_dim or getattr(parent, "head_dim", n // (queries + copies * kv_heads))
            kv_heads, rest = divmod(n - queries * head_dim, copies * head_dim)
            if kv_heads > 0 and not rest:
                kv_heads = config.split_or_copy(f"the KV heads of {path}", kv_heads)
                return (config.split("the query heads", queries) + copies * kv_heads) * head_dim, k
        raise InputError(f"it is not known how hosts split {path} over ranks; {_ADVICE}")

    def _experts(self, path: str, module: Any) -> Iterator[Linear]:
        weights = [weight for weight in module.parameters() if weight.ndim == 3]
        if len(weights) != 2:
            raise InputError(f"the experts in {path} are not two stacks of matrices; {_ADVICE}")
        (_, *first), (count, *second) = (weight.shape for weight in weights)
        if first[1] != second[0] or first[0] not in (second[1], 2 * second[1]):
            first, second = first[::-1], second[::-1]  # Stored as [K, N].
        (hidden, width), top_k = second, self._config.values.get(self._config.key(*_TOP_K_KEYS))
        values = {
            "num_experts": count,
            "moe_intermediate_size": width,
            "num_experts_per_tok": max(top_k) if isinstance(top_k, list) else top_k,
            "expert_bias": any("bias" in name for name, _ in module.named_parameters()),
        }
        experts = feed_forward.routed_experts(
            self._config.updated(values), hidden, first[0] > width
        )
        return (replace(linear, parent=path) for linear in experts)

    def _refuse_unknown_weights(self, path: str, module: Any) -> None:
        """A large matrix outside a linear layer would be a GEMM that is missing from the list."""
        is_layer = re.search(r"\.\d+\.", path) and "Embedding" not in type(module).__name__
        for name, weight in module.named_parameters(recurse=False):
            if is_layer and weight.ndim > 1 and 4 * weight.numel() > self._config.hidden**2:
                raise InputError(f"{path}.{name} is not a linear layer's weight; {_ADVICE}")


def _stacked(siblings: dict[str, Linear]) -> list[Linear]:
    for name, parts in _FUSED.items():
        group = [siblings[part] for part in parts if part in siblings]
        if len(group) == len(parts) and len({linear.k for linear in group}) == 1:
            sizes = {part: siblings[part].parts[part] for part in parts}
            has_bias = any(linear.has_bias for linear in group)
            fused = replace(group[0], name=name, parts=sizes, has_bias=has_bias)
            siblings = {key: old for key, old in siblings.items() if key not in parts[1:]}
            siblings[parts[0]] = fused
    return list(siblings.values())


def _matrix_of(module: Any) -> tuple[int, int] | None:
    """N and K of a linear layer. GPT-2 calls its own Conv1D."""
    if type(module).__name__ == "Conv1D":
        return module.nf, module.nx
    if any(base.__name__ == "Linear" for base in type(module).__mro__):
        return module.out_features, module.in_features
    return None


def _build(checkpoint: Checkpoint) -> tuple[Any, list[Any]]:
    """The language model, and the renamings that lead from its modules back to a checkpoint's."""
    name = checkpoint.architectures[0][:60]
    try:
        torch, transformers = map(import_module, ("torch", "transformers"))
        mapping = import_module("transformers.conversion_mapping")
    except ImportError as error:
        raise InputError(
            f"unknown architecture {name!r}; install torch and transformers>=5, or {_ADVICE}"
        ) from error
    configs = (checkpoint.config, checkpoint.text_config)
    known = [c for c in configs if str(c.get("model_type")) in transformers.CONFIG_MAPPING]
    if not known:
        version = transformers.__version__
        raise InputError(
            f"unknown architecture {name!r}, also to transformers {version}; {_ADVICE}"
        )
    try:
        with torch.device("meta"):
            model = _language_model(transformers, known[0])
    except Exception as error:  # Its models check their configs in many ways, or not at all.
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"transformers cannot build this {name!r}: {cause}") from error
    conversions = mapping.get_model_conversion_mapping(model, add_legacy=False)
    if known[0]["model_type"] != model.config.model_type:
        conversions += mapping.get_checkpoint_conversion_mapping(known[0]["model_type"]) or []
    return model, [
        c.reverse_transform() for c in conversions[::-1] if isinstance(c, mapping.WeightRenaming)
    ]


def _language_model(transformers: Any, values: dict[str, Any]) -> Any:
    whole = transformers_config(without_kernels(values))
    text = whole.get_text_config(decoder=True)
    options = {"attn_implementation": "eager", "trust_remote_code": False}
    if type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM.from_config(text, **options)
    if type(text) in transformers.MODEL_MAPPING:
        return transformers.AutoModel.from_config(text, **options)
    return transformers.AutoModel.from_config(whole, **options).get_decoder()
