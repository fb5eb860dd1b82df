"""The NVFP4 modules in a checkpoint's safetensors files. Headers come first, and weights later."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from autotune_model.models.checkpoint_names import (
    NUMBERED_PROJECTIONS,
    PROJECTIONS,
    CheckpointNames,
)
from autotune_model.models.experts import Expert, Layout, is_experts, why_unsupported
from autotune_model.models.layer_tensors import (
    COMPRESSED_TENSORS,
    INERT,
    MODELOPT,
    LayerTensors,
    convention_of,
    read_layer,
)
from autotune_model.tactics.errors import InputError

Keys = dict[str, str]  # A layer's tensors: each one's name within it, and its key in the files.

_GLOBAL_SCALES = (MODELOPT.weight_global_scale, COMPRESSED_TENSORS.weight_global_scale)
_ONE_EXPERT = re.compile(r"(?:experts\.)?(\d+)\.(\w+)\.(.+)")
# ModelOpt keeps the 3D tensors of gpt-oss, as gate_up_proj and gate_up_proj_weight_scale.
_ALL_EXPERTS = re.compile(r"(gate_up_proj|up_proj|down_proj)(?:[._](.+))?")
_STANDARD_NAMES = dict(zip(NUMBERED_PROJECTIONS, PROJECTIONS, strict=True))


class StoredModel:
    """Raises InputError for a checkpoint that cannot be run, having read none of its weights."""

    def __init__(self, model: nn.Module, files: Iterable[str]) -> None:
        self._open = lru_cache(maxsize=2)(_open)  # A layer may span two shards.
        self._files: dict[str, str] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._packed: set[str] = set()
        for file in files:
            self._read_header(file)
        self._names = CheckpointNames(model)
        owned: dict[str, Keys] = defaultdict(dict)
        for key in self._files:
            owner, name = self._names.owner(key)
            owned[owner][name] = key
        # By module, then by layer: "" for a linear, and "3.up_proj" or "down_proj" for experts.
        self.modules: dict[str, dict[str, Keys]] = {}
        for name, keys in owned.items():
            if layers := self._checked_layers(name, model.get_submodule(name), keys):
                self.modules[name] = layers

    def linear(self, name: str) -> LayerTensors:
        return read_layer(self._tensors(self.modules[name][""]), name)

    def global_scale(self, name: str) -> float | None:
        """That of a linear layer's weight, as it is stored."""
        keys = self.modules.get(name, {}).get("", {})
        scales = self._tensors({each: keys[each] for each in _GLOBAL_SCALES if each in keys})
        return next((float(scale.max()) for scale in scales.values()), None)

    def experts(self, name: str, module: Any) -> list[Expert]:
        layers, layout = self.modules[name], Layout.of(module)
        if "down_proj" in layers:
            first, down = (
                self._stacked(f"{name}.{each}", layers[each], module)
                for each in (layout.first_name, "down_proj")
            )
            return [Expert(*layout.separate(a), b) for a, b in zip(first, down, strict=True)]
        found = {
            layer: _read_expert(self._tensors(keys), f"{name}.{layer}")
            for layer, keys in layers.items()
        }
        return [
            Expert(found.get(f"{i}.gate_proj"), found[f"{i}.up_proj"], found[f"{i}.down_proj"])
            for i in range(layout.experts)
        ]

    def _read_header(self, file: str) -> None:
        shard = self._open(file)
        for key in shard.keys():  # noqa: SIM118
            header = shard.get_slice(key)
            self._files[key], self._shapes[key] = file, tuple(header.get_shape())
            if header.get_dtype() == "U8":
                self._packed.add(key)

    def _checked_layers(self, name: str, module: Any, keys: Keys) -> dict[str, Keys]:
        """Empty for a module that is stored as floats."""
        is_linear = isinstance(module, nn.Linear)
        scales = [each for each in keys if each.endswith(_GLOBAL_SCALES)]
        if not scales:
            if is_linear or isinstance(module, nn.Embedding):
                _check_floats(module, keys)
            return {}
        if is_experts(module):
            if reason := why_unsupported(module):
                raise InputError(f"{name} cannot be run: {reason}")
            return self._checked_experts(name, module, keys)
        if is_linear and type(module).forward is nn.Linear.forward:
            if self._names.is_rearranged(keys[scales[0]].rpartition(".")[0] + ".weight"):
                raise InputError(f"{name} is NVFP4, but transformers rearranges its weight")
            shape = (module.out_features, module.in_features // 2)
            self._check_layer(name, keys, shape, module.bias is not None)
            return {"": keys}
        if _is_unused(module, scales):
            return {}
        raise InputError(
            f"{keys[scales[0]]} is NVFP4, but {name or 'the model'} is a {type(module).__name__}: "
            "only nn.Linear and experts with transformers' common interface can be run"
        )

    def _checked_experts(self, name: str, module: Any, keys: Keys) -> dict[str, Keys]:
        layout, layers = Layout.of(module), _expert_layers(keys)
        up, down = (layout.width, layout.hidden // 2), (layout.hidden, layout.width // 2)
        shapes: dict[str, tuple[int, ...]]
        if "down_proj" in layers:
            step = -1 if module.is_transposed else 1
            first = (layout.first_features, up[1])
            shapes = {
                layout.first_name: (layout.experts, *first[::step]),
                "down_proj": (layout.experts, *down[::step]),
            }
        else:
            shapes = {
                f"{index}.{projection}": down if projection == "down_proj" else up
                for index in range(layout.experts)
                for projection in PROJECTIONS[not layout.has_gate :]
            }
        for layer in layers.keys() - shapes.keys():
            raise InputError(f"The checkpoint holds {name}.{layer}, which the model has no use for")
        for layer, shape in shapes.items():
            self._check_layer(f"{name}.{layer}", layers.get(layer, {}), shape, layout.has_bias)
            if "pre_quant_scale" in layers[layer]:
                raise InputError(
                    f"{name}.{layer} has a pre_quant_scale, which experts cannot apply"
                )
        return layers

    def _check_layer(self, name: str, keys: Keys, shape: tuple[int, ...], has_bias: bool) -> None:
        packed = keys[convention_of(keys, name).packed]
        if packed not in self._packed or self._shapes[packed] != shape:
            raise InputError(
                f"{packed} has shape {self._shapes[packed]}, but the model needs uint8 {shape}"
            )
        if has_bias != ("bias" in keys):
            has, lacks = ("model", "checkpoint") if has_bias else ("checkpoint", "model")
            raise InputError(f"{name} has a bias in the {has}, and none in the {lacks}")

    def _stacked(self, name: str, keys: Keys, module: Any) -> list[LayerTensors]:
        stacks, count = self._tensors(keys), len(module.down_proj)

        def of_expert(stack: Tensor, index: int) -> Tensor:
            if stack.dim() == 0 or len(stack) != count:  # One scale for all experts.
                return stack
            return stack[index].T if stack.dim() == 3 and module.is_transposed else stack[index]

        return [
            _read_expert({key: of_expert(stack, index) for key, stack in stacks.items()}, name)
            for index in range(count)
        ]

    def _tensors(self, keys: Mapping[str, str]) -> dict[str, Tensor]:
        with torch.device("cpu"):
            return {
                name: self._open(self._files[key]).get_tensor(key) for name, key in keys.items()
            }


def _open(file: str) -> Any:
    if Path(file).suffix != ".safetensors":
        raise InputError(f"{file} is no safetensors file")
    try:
        return safe_open(file, framework="pt")
    except (OSError, SafetensorError) as error:
        raise InputError(f"{file} cannot be read: {error}") from error


def _read_expert(tensors: dict[str, Tensor], layer: str) -> LayerTensors:
    """An expert that calibration never reached has no sound input scale, and needs none."""
    for name in MODELOPT.input_global_scale, COMPRESSED_TENSORS.input_global_scale:
        if name in tensors and not 0 < tensors[name].float().max() < torch.inf:
            del tensors[name]
    return read_layer(tensors, layer)


def _expert_layers(keys: Keys) -> dict[str, Keys]:
    layers: dict[str, Keys] = defaultdict(dict)
    for name, key in keys.items():
        if match := _ONE_EXPERT.fullmatch(name):
            index, projection, tensor = match.groups()
            layers[f"{index}.{_STANDARD_NAMES.get(projection, projection)}"][tensor] = key
        elif match := _ALL_EXPERTS.fullmatch(name):
            layers[match[1]][match[2] or MODELOPT.packed] = key
        else:
            layers[name][""] = key
    return dict(layers)


def _check_floats(module: nn.Module, keys: Keys) -> None:
    for name in keys.keys() - {*module.state_dict(), *INERT, "bias"}:
        raise InputError(
            f"The checkpoint holds {keys[name]}, which cannot be applied: "
            "the layer is rotated, or in a format other than NVFP4"
        )


def _is_unused(module: nn.Module, names: Iterable[str]) -> bool:
    """Whether they belong to a part that transformers does not build, such as a draft layer."""
    has_weights = any(True for _ in module.parameters(recurse=False))
    return not has_weights and all(name.count(".") > 1 for name in names)
