"""Linear layers with NVFP4 weights. ``autotune_model.models`` also converts experts."""

from collections.abc import Iterable

from torch import nn

from autotune_model.models.conversion import convert_chosen
from autotune_model.models.linear_layer import NVFP4Linear
from autotune_model.models.quantized_module import Activations
from autotune_model.models.survey import survey

__all__ = ["NVFP4Linear", "convert_linears"]


def convert_linears(
    model: nn.Module,
    skip: Iterable[str] = (),
    *,
    activations: Activations = "auto",
    convert_head: bool = False,
) -> list[str]:
    """``models.convert`` for ``nn.Linear`` alone, each as ``from_linear`` quantises it.

    Returns the layers' names.
    """
    found = survey(model, skip, convert_head)
    for module in [each for each in found.chosen if not isinstance(each, nn.Linear)]:
        found.chosen.remove(module)
        found.left[module] = "experts, which autotune_model.models.convert takes"
    return list(convert_chosen(model, found, activations, share_scales=False).converted)
