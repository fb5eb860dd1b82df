"""What a module that is about to be replaced really computes with, and what it hands on."""

from collections import OrderedDict
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

_Module = TypeVar("_Module", bound=nn.Module)

# Hooks that set a weight or a bias before each call, from tensors named after it.
_RECOMPUTING_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)
_SOURCES = ("", "_orig", "_mask", "_g", "_u", "_v")
_WEIGHTS = ("weight", "bias", "gate_up_proj", "up_proj", "down_proj")
_SPENT = {"parametrizations", *(name + end for name in _WEIGHTS for end in (*_SOURCES, "_bias"))}
_PLACEMENT = ("forward", "_old_forward", "_hf_hook")  # Set by accelerate, for a device_map.
_SHARED_HOOKS = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


@torch.no_grad()
def live_weight_and_bias(linear: nn.Module) -> tuple[Tensor, Tensor | None]:
    """Those of the next call in eval mode. Under pruning or a norm, ``linear.weight`` is stale."""
    modes = {module: module.training for module in linear.modules()}
    try:
        linear.eval()  # Or a spectral norm would advance its power iteration.
        stand_in: Any = shallow_copy(linear)
        for hook in _recomputing_hooks(linear).values():
            hook(stand_in, ())
        return stand_in.weight, stand_in.bias
    finally:
        for module, is_training in modes.items():
            module.training = is_training


def has_explained_weight(linear: nn.Module) -> bool:
    """False where something that we do not know sets the weight."""
    return "weight" not in vars(linear) or bool(_recomputing_hooks(linear))


def shallow_copy(module: _Module) -> _Module:
    """Not ``copy.copy``, which parametrised modules refuse."""
    duplicate = object.__new__(type(module))
    vars(duplicate).update(vars(module))
    return duplicate


def without_weights(module: nn.Module) -> nn.Module:
    """A copy whose methods work, unless they read a weight."""
    duplicate = shallow_copy(module)
    for name in _PLACEMENT:  # They refer to the original.
        vars(duplicate).pop(name, None)
    duplicate._parameters = {}
    return duplicate


def with_own_hooks(module: nn.Module) -> nn.Module:
    """A copy whose hooks can come and go without changing the original's."""
    duplicate = shallow_copy(module)
    vars(duplicate).update({name: getattr(module, name).copy() for name in _SHARED_HOOKS})
    return duplicate


def hand_over(old: nn.Module, new: nn.Module) -> None:
    """The forward hooks, and whatever users attached to ``old`` for them to use."""
    new.training = old.training
    for name in _SHARED_HOOKS:  # The same dicts, so that the hooks' handles still remove them.
        setattr(new, name, getattr(old, name))
    if spent := _recomputing_hooks(old):
        kept = (item for item in old._forward_pre_hooks.items() if item[0] not in spent)
        new._forward_pre_hooks = OrderedDict(kept)
    for name, buffer in old._buffers.items():
        if name not in _SPENT and not hasattr(new, name):
            new.register_buffer(name, buffer, name not in old._non_persistent_buffers_set)
    for name, value in (vars(old) | old._parameters | old._modules).items():
        if name not in {*_SPENT, *_PLACEMENT} and not hasattr(new, name):
            setattr(new, name, value)
    if (placement := vars(old).get("_hf_hook")) is not None:
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, placement)


def has_own_forward(module: nn.Module) -> bool:
    """Whether this one instance was patched, by anything but accelerate's placement of inputs."""
    hook = vars(module).get("_hf_hook")
    return "forward" in vars(module) and type(hook).__name__ != "AlignDevicesHook"


def _recomputing_hooks(module: nn.Module) -> dict[int, Any]:
    hooks = module._forward_pre_hooks.items()
    return {key: hook for key, hook in hooks if isinstance(hook, _RECOMPUTING_HOOKS)}
