"""Finds a model's config and its quantisation settings, on disk or on the Hugging Face Hub."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune_model.files.text import read_json
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.settings import expand_home

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = {".json", ".csv", ".tsv", ".txt"}


@dataclass(frozen=True, slots=True)
class Checkpoint:
    source: str  # As the user named it.
    config: dict[str, Any]
    text_config: dict[str, Any]
    quantization: dict[str, Any]  # Empty if the checkpoint is not quantised.

    @property
    def is_nested(self) -> bool:
        """Whether the language model is one part of a multimodal one."""
        return self.text_config is not self.config

    @property
    def architectures(self) -> list[str]:
        """The language model's model_type, else the whole model's; then its class names."""
        classes = self.text_config.get("architectures")
        model_type = self.text_config.get("model_type") or self.config.get("model_type")
        names = [model_type, *(classes if isinstance(classes, list) else ())]
        if not (known := [name for name in names if isinstance(name, str)]):
            raise InputError("the config has no model_type")
        return known


def is_hub_name(source: str) -> bool:
    path = Path(source)
    looks_like_one = _HUB_NAME.fullmatch(source) and path.suffix.lower() not in _FILE_SUFFIXES
    return bool(looks_like_one) and not path.exists()


def read_checkpoint(source: str) -> Checkpoint:
    path = _download(source) if is_hub_name(source) else expand_home(source)
    if path.is_dir():
        path /= CONFIG
    config = _as_object(read_json(path), str(path))
    text_config = _as_object(config.get("text_config") or config, f"{path}: text_config")
    quantization = config.get("quantization_config") or text_config.get("quantization_config")
    # In a folder of many models' files, both have the model's name in front.
    modelopt_path = path.with_name(path.name.removesuffix(CONFIG) + MODELOPT_CONFIG)
    if path.name.endswith(CONFIG) and modelopt_path.exists():
        modelopt = _as_object(read_json(modelopt_path), str(modelopt_path))
        quantization = modelopt.get("quantization", modelopt)
    quantization = _as_object(quantization or {}, f"{source}: the quantisation config")
    return Checkpoint(source, config, text_config, quantization)


def _download(name: str) -> Path:
    """Both files land in one folder of the Hub's own cache, which also serves them offline."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        path = Path(hf_hub_download(name, CONFIG))
        with suppress(EntryNotFoundError):
            hf_hub_download(name, MODELOPT_CONFIG, revision=path.parent.name)
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{name} is no file or folder, and the Hub says: {cause}") from error
    return path


def _as_object(value: object, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{place} is not a JSON object")
    return value
