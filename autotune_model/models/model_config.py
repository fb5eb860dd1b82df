"""What a checkpoint's config says: which model it is, and whether its format can be run."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

from autotune_model.shapes.checkpoint import CONFIG, Checkpoint
from autotune_model.shapes.model_config import MAX_LAYERS
from autotune_model.shapes.quantized_modules import NVFP4, QuantizedModules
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
    layers = checkpoint.text_config.get("num_hidden_layers")
    if isinstance(layers, int | float) and layers > MAX_LAYERS:
        raise InputError(f"num_hidden_layers is {layers}, above the limit of {MAX_LAYERS}")
    with TemporaryDirectory() as folder:  # transformers reads only plain UTF-8.
        Path(folder, CONFIG).write_text(json.dumps(checkpoint.config))
        try:
            config = transformers.AutoConfig.from_pretrained(
                code_folder or folder, trust_remote_code=code_folder is not None
            )
        except Exception as error:  # Each architecture refuses a config in its own way.
            raise unbuildable(checkpoint, str(error).replace(folder, checkpoint.source)) from error
    for each in config, config.get_text_config(decoder=True):
        vars(each).pop("quantization_config", None)
    is_remote = not type(config).__module__.startswith("transformers.")
    named = None if is_remote else getattr(transformers, (config.architectures or [""])[0], None)
    return config, named or transformers.AutoModelForCausalLM


def unbuildable(checkpoint: Checkpoint, message: str) -> InputError:
    cause = " ".join(message.strip().partition("\n\n")[0].split())
    return InputError(f"transformers cannot build {checkpoint.source}: {cause}")
