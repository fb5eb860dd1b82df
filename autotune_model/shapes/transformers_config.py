"""Hands a checkpoint's config to transformers, which builds whatever that asks for."""

import json
import re
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from autotune_model.shapes.checkpoint import CONFIG
from autotune_model.shapes.model_config import MAX_LAYERS
from autotune_model.tactics.errors import InputError

_LAYER_COUNT = re.compile(r"(n|num|encoder|decoder)_(hidden_|encoder_|decoder_)?layers?|depth")


def check_layer_counts(values: Mapping[str, Any]) -> None:
    """In every part of the model."""
    for key, value in values.items():
        if isinstance(value, dict):
            check_layer_counts(value)
        elif isinstance(value, int | float) and value > MAX_LAYERS and _LAYER_COUNT.fullmatch(key):
            raise InputError(f"{key} is {value}, above the limit of {MAX_LAYERS}")


def without_kernels(values: Mapping[str, Any]) -> dict[str, Any]:
    """An implementation's name can be that of a kernel that transformers would download."""
    return {
        key: without_kernels(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if not key.endswith("_implementation")
    }


def transformers_config(values: Mapping[str, Any], code_folder: Path | None = None) -> Any:
    """The model's own code is run only from ``code_folder``, whose config is then read instead."""
    # Only its reader of files undoes its own spelling of infinity, and that takes plain UTF-8.
    with TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps(values))
        try:
            return import_module("transformers").AutoConfig.from_pretrained(
                code_folder or folder, trust_remote_code=code_folder is not None
            )
        except Exception as error:  # Each architecture refuses a config in its own way.
            raise InputError(str(error).replace(folder, "the model")) from error
