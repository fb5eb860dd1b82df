"""The GEMMs that a model will call once it is loaded or converted, without loading it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from autotune_model.models.checkpoint_names import CheckpointNames
from autotune_model.models.experts import Layout, is_experts
from autotune_model.models.linear_layer import MIN_FP8_TOKENS, takes_fp4, takes_fp8
from autotune_model.models.model_config import check_runnable, config_and_class, unbuildable
from autotune_model.models.quantized_module import Activations
from autotune_model.models.shared_input import MAX_EAGER_TOKENS
from autotune_model.models.stored_model import StoredModel
from autotune_model.models.survey import names_by_module, shared_inputs, survey
from autotune_model.runners.nvfp4 import W4A16
from autotune_model.runners.operands import DTYPE_NAMES
from autotune_model.shapes.checkpoint import Checkpoint, read_checkpoint
from autotune_model.shapes.quantized_modules import NVFP4, QuantizedModules
from autotune_model.shapes.transformers_config import without_kernels
from autotune_model.tactics.device import Device
from autotune_model.tactics.grouped_form import GroupedForm
from autotune_model.tactics.problem import Problem
from autotune_model.tactics.settings import expand_home
from autotune_model.tuning.warmup import Layer, distinct_layers


def model_layers(
    source: str,
    max_tokens: int,
    dtype_name: str | None = None,
    activations: Activations = "auto",
    card: Device | None = None,
) -> list[Layer]:
    """``dtype_name`` defaults to the config's, and ``card`` to this machine's.

    A float model is taken as converted.
    """
    checkpoint = read_checkpoint(source)
    model = _meta_model(checkpoint)
    dtype_name = dtype_name or DTYPE_NAMES.get(model.config.dtype, "bfloat16")
    narrow_name = "float16" if dtype_name == "float16" else "bfloat16"
    formats, stored = QuantizedModules(checkpoint.quantization), None
    is_nvfp4 = any(scheme.weights == NVFP4 for scheme in formats.schemes)
    if is_nvfp4:
        check_runnable(checkpoint)
        is_calibrated = _quantized_modules(model, formats)
        if shards := sorted(map(str, expand_home(source).glob("model*.safetensors"))):
            stored = StoredModel(model, shards)
    else:
        is_calibrated = dict.fromkeys(survey(model, (), convert_head=False).chosen, False)
    names = names_by_module(model)
    device = card or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    is_fp4 = {each: takes_fp4(activations, value, device) for each, value in is_calibrated.items()}

    def scales_differ(parts: Sequence[nn.Module]) -> bool:
        return len({stored and stored.global_scale(names[part][0]) for part in parts}) > 1

    def dense(parts: Sequence[Any], has_feature_alpha: bool = False) -> Layer:
        n, k = sum(part.out_features for part in parts), parts[0].in_features
        has_bias = any(part.bias is not None for part in parts)
        form = ("bias",) * has_bias + ("feature_alpha",) * has_feature_alpha
        dtypes = ("nvfp4", dtype_name) if is_fp4[parts[0]] else (W4A16, narrow_name)
        name = "+".join(names[part][0].rpartition(".")[2] for part in parts)
        # torch picks the FP8 kernels.
        max_rows = min(max_tokens, MIN_FP8_TOKENS) if takes_fp8(activations, n) else max_tokens
        return Layer(name, Problem(0, n, k, *dtypes, form=form), max_rows)

    groups = [
        [getattr(parent, child) for child in children]
        for parent, children in shared_inputs(names, is_calibrated)
    ]
    groups = [group for group in groups if not (is_fp4[group[0]] and scales_differ(group))]
    layers = [dense(group, scales_differ(group)) for group in groups]
    if not is_nvfp4 and activations != "nvfp4":  # convert_linears gives each layer its own scale.
        layers += [dense(group, has_feature_alpha=True) for group in groups]
    never_alone = {part for group in groups for part in group if max_tokens <= MAX_EAGER_TOKENS}
    for module in is_calibrated:
        if is_experts(module):
            parent = model.get_submodule(names[module][0].rpartition(".")[0])
            layers += _expert_layers(module, max_tokens * _top_k(parent, module), narrow_name)
        elif module not in never_alone:
            layers.append(dense([module]))
    return distinct_layers(layers)


def _meta_model(checkpoint: Checkpoint) -> Any:
    config, model_class = config_and_class(
        replace(checkpoint, config=without_kernels(checkpoint.config))
    )
    try:
        with torch.device("meta"):
            return getattr(model_class, "from_config", model_class)(config)
    except Exception as error:
        raise unbuildable(checkpoint, str(error)) from error


def _quantized_modules(model: Any, formats: QuantizedModules) -> dict[nn.Module, bool]:
    """Each, with whether the checkpoint has a scale for its input."""
    names, modules = CheckpointNames(model), {}
    for name, module in model.named_modules():
        spellings = [name, names.stored(name)] if module._parameters else []
        if is_experts(module):
            last_names = {"down_proj", names.projections(name)[-1]}
            spellings += [f"{each}.0.{last}" for each in spellings for last in last_names]
        elif not isinstance(module, nn.Linear):
            continue
        if (scheme := formats.scheme(*spellings)) and scheme.weights == NVFP4:
            modules[module] = scheme.quantizes_activations
    return modules


def _expert_layers(module: nn.Module, max_rows: int, dtype_name: str) -> Iterator[Layer]:
    layout = Layout.of(module)
    for name, activation, n, k in (
        (layout.first_name, layout.activation, layout.first_features, layout.hidden),
        ("down_proj", None, layout.hidden, layout.width),
    ):
        problem = GroupedForm(activation).problem(0, n, k, dtype_name, layout.experts, W4A16)
        yield Layer(f"experts.{name}", problem, max_rows)


def _top_k(parent: nn.Module, experts: Any) -> int:
    """Most routers know it. At worst, a token goes to every expert."""
    known = [getattr(module, "top_k", None) for module in parent.modules()]
    known += [getattr(experts.config, "num_experts_per_tok", None), len(experts.down_proj)]
    return next(each for each in known if isinstance(each, int))
