"""Our part in transformers' ``from_pretrained`` and ``save_pretrained``."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from autotune_model.models.checkpoint_names import CheckpointNames
from autotune_model.models.experts import NVFP4Experts, is_experts
from autotune_model.models.layer_tensors import INERT, LayerTensors
from autotune_model.models.linear_layer import NVFP4Linear
from autotune_model.models.quantized_module import QuantizedModule
from autotune_model.models.stored_model import StoredModel
from autotune_model.runners import nvfp4
from autotune_model.tactics.errors import InputError

METHOD = "autotune_model"
_FORMAT = "nvfp4-pack-quantized"
_NVFP4 = {
    "num_bits": 4,
    "type": "float",
    "symmetric": True,
    "group_size": nvfp4.BLOCK,
    "strategy": "tensor_group",
    "scale_dtype": "torch.float8_e4m3fn",
}


@register_quantization_config(METHOD)
class NVFP4Config(QuantizationConfigMixin):
    def __init__(self, **_: object) -> None:
        self.quant_method = METHOD  # type: ignore[assignment]


@register_quantizer(METHOD)
class NVFP4Quantizer(HfQuantizer):
    """Loading, it hides the NVFP4 modules, so that transformers reads and allocates the rest."""

    stored: StoredModel

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        """The model in compressed-tensors' format. Its config then says so."""
        names = CheckpointNames(model)
        modules = {
            name: module
            for name, module in model.named_modules(remove_duplicate=False)
            if isinstance(module, QuantizedModule)
        }
        tensors = {
            key: tensor
            for key, tensor in model.state_dict().items()
            if key.rpartition(".")[0] not in modules
        }
        is_calibrated = {}
        for name, module in modules.items():
            for layer, stored in _layers(name, module, names):
                tensors |= stored.to_checkpoint(layer)
                is_calibrated[layer] = stored.input_global_scale is not None
        if any(map(names.is_rearranged_on_saving, modules)):
            model._weight_conversions = []  # They cannot rearrange packed weights.
        model.config.quantization_config = _config(model, is_calibrated, names)
        return tensors, {}

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self.stored = StoredModel(model, kwargs["checkpoint_files"])
        for name in self.stored.modules:
            module = model.get_submodule(name)
            for key, parameter in list(module.named_parameters(recurse=False)):
                delattr(module, key)
                setattr(module, key, parameter.data)  # On the meta device, for parents to read.
        forget_ties(model, self.stored.modules)
        modules = "|".join(map(re.escape, self.stored.modules))
        ours = {rf"(^|\.)({modules})\.", rf"\.({'|'.join(INERT)})$"}
        model._keys_to_ignore_on_load_unexpected = {
            *model._keys_to_ignore_on_load_unexpected,
            *ours,
        }


def attach_quantizer(model: Any) -> None:
    """So that the model's own ``save_pretrained`` writes a checkpoint that can be loaded."""
    quantized = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, QuantizedModule)
    }
    if quantized:
        model.hf_quantizer = NVFP4Quantizer(NVFP4Config())
        forget_ties(model, quantized)


def forget_ties(model: Any, modules: Mapping[str, object]) -> None:
    """A checkpoint holds each NVFP4 module by itself."""
    model.all_tied_weights_keys = {
        target: source
        for target, source in model.all_tied_weights_keys.items()
        if target.rpartition(".")[0] not in modules
    }


def _layers(
    name: str, module: QuantizedModule, names: CheckpointNames
) -> Iterator[tuple[str, LayerTensors]]:
    if isinstance(module, NVFP4Linear):
        if attached := [*module.parameters(), *module.children()]:
            raise InputError(f"{name} has a {type(attached[0]).__name__} that cannot be saved")
        yield name, module.to_tensors()
    elif isinstance(module, NVFP4Experts):
        projections = names.projections(name)
        for index, expert in enumerate(module.to_experts()):
            for projection, layer in zip(projections, expert, strict=True):
                if layer is not None:
                    yield f"{name}.{index}.{projection}", layer


def _config(model: nn.Module, is_calibrated: Mapping[str, bool], names: CheckpointNames) -> Any:
    def spellings(name: str) -> list[str]:
        return [name, names.stored(name)]

    groups: dict[str, object] = {}
    for calibrated in sorted(set(is_calibrated.values())):
        targets = ["Linear"]
        if calibrated and not all(is_calibrated.values()):  # A name outranks a class.
            layers = [layer for layer, value in is_calibrated.items() if value]
            targets = sorted({each for layer in layers for each in spellings(layer)})
        groups[f"group_{len(groups)}"] = {
            "targets": targets,
            "weights": _NVFP4 | {"dynamic": False},
            "input_activations": _NVFP4 | {"dynamic": "local"} if calibrated else None,
            "format": _FORMAT,
        }
    ignore = set()
    for name, module in model.named_modules(remove_duplicate=False):
        weight = module._parameters.get("weight")
        # Servers build routers and experts from linear layers too.
        if is_experts(module):
            ignore |= {rf"re:{re.escape(each)}\." for each in spellings(name)}
        elif weight is not None and weight.dim() == 2 and not isinstance(module, nn.Embedding):
            ignore |= set(spellings(name))
    return {
        "quant_method": "compressed-tensors",
        "format": _FORMAT,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": sorted(ignore),
    }
