"""What a checkpoint's config says: which model it is, and whether its format can be run."""

from pathlib import Path
from typing import Any

import transformers

from autotune_model.shapes.checkpoint import Checkpoint
from autotune_model.shapes.quantized_modules import NVFP4, QuantizedModules
from autotune_model.shapes.transformers_config import check_layer_counts, transformers_config
from autotune_model.tactics.errors import InputError

_FOLDED_TRANSFORMS = ("weight_input", "weight_output")  # The others act at run time.


def check_runnable(checkpoint: Checkpoint) -> None:
    source, quantization = checkpoint.source, checkpoint.quantization
    formats = {scheme.weights for scheme in QuantizedModules(quantization).schemes}
    if others := " and ".join(sorted(formats - {NVFP4, "UNQUANTIZED"})):
        raise InputError(f"{source} holds {others} weights, and only NVFP4 can be run")
    if NVFP4 not in formats:
        raise InputError(f"{source} is not NVFP4. Load it with transformers, and convert() it")
    transforms = (quantization.get("transform_config") or {}).get("config_groups") or {}
    for name, transform in transforms.items():
        locations = {each.get("location") for each in transform.get("apply", ())}
        if not locations.issubset(_FOLDED_TRANSFORMS):
            raise InputError(f"{source} needs the transform {name} at run time, which we lack")


def config_and_class(checkpoint: Checkpoint, code_folder: Path | None = None) -> tuple[Any, Any]:
    """The config without its quantisation, and what builds the model that it was saved from.

    The model's own code is run only from ``code_folder``.
    """
    check_layer_counts(checkpoint.config)
    try:
        config = transformers_config(checkpoint.config, code_folder)
    except InputError as error:
        raise unbuildable(checkpoint, str(error)) from error
    for each in config, config.get_text_config(decoder=True):
        vars(each).pop("quantization_config", None)
    is_remote = not type(config).__module__.startswith("transformers.")
    named = None if is_remote else getattr(transformers, (config.architectures or [""])[0], None)
    return config, named or transformers.AutoModelForCausalLM


def unbuildable(checkpoint: Checkpoint, message: str) -> InputError:
    cause = " ".join(message.strip().partition("\n\n")[0].split())
    return InputError(f"transformers cannot build {checkpoint.source}: {cause}")
