"""Registering an op under ``torch.ops.autotune_model``."""

from collections.abc import Callable
from typing import Any

import torch

# torch.library.custom_op would add 11 us to every call.
_LIBRARY = torch.library.Library("autotune_model", "FRAGMENT")


def define_op(
    schema: str, on_gpu: Callable[..., Any], on_cpu: Callable[..., Any], fake: Callable[..., Any]
) -> Any:
    """``fake`` validates the arguments, and returns empty outputs."""
    name = _LIBRARY.define(
        schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
    )
    # Autograd's fallback would give an output that asks for a gradient and never passes one on.
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    _LIBRARY.impl(name, on_gpu, "CUDA")
    _LIBRARY.impl(name, torch.no_grad()(on_cpu), "CPU")
    torch.library.register_fake(f"autotune_model::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.autotune_model, name).default
