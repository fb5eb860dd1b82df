"""Replaces a model's linear layers and experts, all of them or none."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autotune_model.models.experts import NVFP4Experts, is_experts, quantize_experts
from autotune_model.models.layer_tensors import quantize_layer
from autotune_model.models.linear_layer import NVFP4Linear
from autotune_model.models.originals import hand_over, live_weight_and_bias
from autotune_model.models.quantized_module import Activations, QuantizedModule, check_activations
from autotune_model.models.report import OTHER, ByteCounter, Converted, Left, Report
from autotune_model.models.shared_input import SharedInput
from autotune_model.models.survey import HEAD, SKIPPED, Survey, shared_inputs, survey
from autotune_model.runners import nvfp4
from autotune_model.tactics.errors import InputError

logger = logging.getLogger(__name__)

Group = tuple[nn.Module, list[str]]  # A parent, and its children that share an input.
_NOTABLE_SHARE = 0.1  # Of a model's bytes, left for a reason that the user did not give.
# Under the global scale of a still larger layer, a layer's block scales would start to underflow.
_MAX_SHARED_RATIO = 256
_SPARE_BYTES = 4 << 30  # For quantising the largest module.


def convert(
    model: nn.Module,
    skip: Iterable[str] = (),
    *,
    activations: Activations = "auto",
    convert_head: bool = False,
) -> Report:
    """Quantise linear layers and routed experts to NVFP4, in place.

    ``skip`` holds names or wildcards of modules to leave, with all that is in them. The output
    head is left too, unless ``convert_head``. If this raises, the model is as it was.
    """
    return convert_chosen(model, survey(model, skip, convert_head), activations, share_scales=True)


def convert_chosen(
    model: nn.Module, found: Survey, activations: Activations, share_scales: bool
) -> Report:
    """With ``share_scales``, the layers of one GEMM get one global scale, as servers expect."""
    check_activations(activations)
    tied = _with_tied_weights(found.chosen)  # One GEMM for them would need a copy of each.
    groups = list(shared_inputs(found.names, set(found.chosen) - tied))
    replacements = _quantized(found, groups if share_scales else [], activations)
    report = _report(found, replacements, groups)
    devices = {new: _device_of(old) for old, new in replacements.items()}
    swap_in(model, found.names, replacements)
    for collection in replacements, tied, found.names, found.chosen:
        collection.clear()  # They hold the last references to the float weights.
    for new, device in devices.items():
        new.to(device)
    finish(model, groups)
    _log(report)
    return report


def swap_in(
    model: nn.Module,
    names: Mapping[nn.Module, Sequence[str]],
    replacements: Mapping[nn.Module, QuantizedModule],
) -> None:
    for old, new in replacements.items():
        for name in names[old]:
            model.set_submodule(name, new)


def finish(model: nn.Module, groups: Iterable[Group]) -> None:
    for parent, children in groups:
        SharedInput(parent, [getattr(parent, child) for child in children])
    for module in model.modules():
        if "all_tied_weights_keys" in vars(module):  # A model of transformers 5.
            from autotune_model.models.quantizer import attach_quantizer

            attach_quantizer(module)


def _quantized(
    found: Survey, sharing_scales: Iterable[Group], activations: Activations
) -> dict[nn.Module, QuantizedModule]:
    """Changes nothing. Where a GPU has no room for both forms, the new ones wait on the CPU."""
    for module in found.chosen:
        if _device_of(module).type == "meta":
            raise InputError(f"{found.names[module][0]} has no weights: it is on the meta device")
    scales: dict[nn.Module, Tensor] = {}
    for parent, children in sharing_scales:
        layers = [getattr(parent, child) for child in children]
        largest = [live_weight_and_bias(layer)[0].detach().abs().max().float() for layer in layers]
        amax = torch.stack([each.cpu() for each in largest])
        if ((amax == 0) | (amax * _MAX_SHARED_RATIO >= amax.max())).all():
            scale = nvfp4.global_scale_of(amax)
            scales |= {layer: scale.to(_device_of(layer)) for layer in layers}
    replacements: dict[nn.Module, QuantizedModule] = {}
    by_weight: dict[int, NVFP4Linear] = {}
    for module in found.chosen:
        try:
            new = _quantize(module, scales.get(module), activations)
        except InputError as error:
            raise InputError(f"{found.names[module][0]}: {error}") from error
        if _is_short_of_memory(_device_of(module)):
            new.cpu()
        if (
            isinstance(new, NVFP4Linear)
            and (weight := module._parameters.get("weight")) is not None
        ):
            first = by_weight.setdefault(id(weight), new)
            if first.weight_packed.device == new.weight_packed.device:
                new.weight_packed, new.weight_scale = first.weight_packed, first.weight_scale
        replacements[module] = new
    for old, new in replacements.items():
        hand_over(old, new)
    return replacements


def _quantize(module: Any, scale: Tensor | None, activations: Activations) -> QuantizedModule:
    if is_experts(module):
        down = module.down_proj
        return NVFP4Experts(module, quantize_experts(module), down.device, down.dtype)
    weight, bias = live_weight_and_bias(module)
    tensors = quantize_layer(weight, bias, scale)
    return NVFP4Linear.from_tensors(tensors, weight.device, weight.dtype, activations)


def _with_tied_weights(modules: Sequence[nn.Module]) -> set[nn.Module]:
    holders = Counter(id(weight) for module in modules for weight in module.parameters())
    return {
        module for module in modules if any(holders[id(each)] > 1 for each in module.parameters())
    }


def _device_of(module: nn.Module) -> torch.device:
    return next(iter([*module.parameters(), *module.buffers()])).device


def _is_short_of_memory(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached < _SPARE_BYTES


def _report(
    found: Survey, replacements: Mapping[nn.Module, QuantizedModule], groups: Iterable[Group]
) -> Report:
    before, after = ByteCounter(), ByteCounter()
    names = {module: spellings[0] for module, spellings in found.names.items()}
    converted = {
        names[old]: Converted(before.of(old), after.of(new)) for old, new in replacements.items()
    }
    left = {
        name: Left(size, _why_left(found, module))
        for module, name in names.items()
        if (size := before.of(module, recurse=False))
    }
    joined = [tuple(names[getattr(parent, each)] for each in group) for parent, group in groups]
    return Report(converted, left, joined)


def _why_left(found: Survey, module: nn.Module) -> str:
    if isinstance(module, QuantizedModule):
        return "NVFP4 already"
    return found.left.get(module, "an embedding" if isinstance(module, nn.Embedding) else OTHER)


def _log(report: Report) -> None:
    expected = (SKIPPED, HEAD, "an embedding", "NVFP4 already")
    unexpected = sum(size for size, reason in report.left.values() if reason not in expected)
    is_notable = unexpected > _NOTABLE_SHARE * report.bytes_before
    logger.log(logging.WARNING if is_notable else logging.INFO, "%s", report)
