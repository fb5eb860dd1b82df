"""Whole transformers models, to and from NVFP4 checkpoints."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from torch import nn
from tqdm import tqdm

from autotune_model.files.atomic import DRAFT_PREFIX, take_owner_and_mode
from autotune_model.models.conversion import finish, swap_in
from autotune_model.models.experts import NVFP4Experts, is_experts
from autotune_model.models.linear_layer import NVFP4Linear
from autotune_model.models.model_config import check_runnable, config_and_class
from autotune_model.models.originals import hand_over
from autotune_model.models.quantized_module import Activations, QuantizedModule, check_activations
from autotune_model.models.quantizer import NVFP4Config, attach_quantizer
from autotune_model.models.stored_model import StoredModel
from autotune_model.models.survey import names_by_module, shared_inputs
from autotune_model.shapes.checkpoint import CONFIG, MODELOPT_CONFIG, is_hub_name, read_checkpoint
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.settings import expand_home

_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def load_pretrained(
    folder: str | os.PathLike[str],
    device: torch.device | str | None = None,
    *,
    activations: Activations = "auto",
    **options: Any,
) -> Any:
    """A transformers model from a ModelOpt or a compressed-tensors checkpoint, a module at a time.

    ``folder`` may be a name on the Hugging Face Hub. ``device`` defaults to the GPU if there is
    one. ``options`` go to ``from_pretrained``: ``dtype`` and ``attn_implementation``, say.
    """
    check_activations(activations)
    if "device_map" in options:
        raise InputError("load_pretrained puts a model on one device: pass device, not device_map")
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.empty(0, device=device).device  # A missing GPU fails here, not after loading.
    source = os.fspath(folder)
    checkpoint = read_checkpoint(source)
    check_runnable(checkpoint)
    if is_hub_name(source):
        source = snapshot_download(source, allow_patterns=["*.json", "*.safetensors", "*.py"])
    path = expand_home(source)
    config, model_class = config_and_class(
        checkpoint, path if options.get("trust_remote_code") else None
    )
    try:
        model, loading = model_class.from_pretrained(
            path,
            config=config,
            quantization_config=NVFP4Config(),
            output_loading_info=True,
            **options,
        )
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path}: {error}") from error
    stored: StoredModel = model.hf_quantizer.stored
    if not stored.modules:
        raise InputError(f"{path} says that it is NVFP4, but none of its layers is")
    if missing := sorted(loading["missing_keys"]):
        raise InputError(f"{path} lacks {missing[0]} ({len(missing)} tensors in all)")
    model.hf_quantizer.remove_quantization_config(model)  # Or the model would refuse to be cast.
    _load_modules(model, stored, device, activations)
    return model


def save_pretrained(model: Any, folder: str | os.PathLike[str], **options: Any) -> None:
    """Write a converted or loaded model in compressed-tensors' format.

    ``options`` go to the model's own ``save_pretrained``: ``max_shard_size``, say. A checkpoint
    that is in ``folder`` already stays whole until all of the new one has been written.
    """
    if not isinstance(model, transformers.PreTrainedModel):
        raise InputError(f"A {type(model).__name__} is no transformers model: save its state_dict")
    if not any(isinstance(module, QuantizedModule) for module in model.modules()):
        raise InputError("The model has no NVFP4 layer: convert it first")
    attach_quantizer(model)
    path = expand_home(os.fspath(folder))
    path.mkdir(parents=True, exist_ok=True)
    draft = path / f"{DRAFT_PREFIX}checkpoint"
    shutil.rmtree(draft, ignore_errors=True)  # Of a save that was killed.
    try:
        model.save_pretrained(draft, **options)
        _move_in(draft, path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        vars(model.config).pop("quantization_config", None)  # Other models may share the config.


def _load_modules(
    model: nn.Module, stored: StoredModel, device: torch.device, activations: Activations
) -> None:
    names = names_by_module(model)
    modules: dict[Any, str] = {model.get_submodule(name): name for name in stored.modules}
    groups = list(shared_inputs(names, modules))
    replacements: dict[nn.Module, QuantizedModule] = {}
    for old, name in tqdm(modules.items(), desc="Loading NVFP4", unit="module", disable=None):
        new: QuantizedModule
        if is_experts(old):
            new = NVFP4Experts(old, stored.experts(name, old), device, old.down_proj.dtype)
        else:
            new = NVFP4Linear.from_tensors(
                stored.linear(name), device, old.weight.dtype, activations
            )
        hand_over(old, new)
        replacements[old] = new
    swap_in(model, names, replacements)
    replacements.clear()
    finish(model.to(device), groups)


def _move_in(draft: Path, folder: Path) -> None:
    """By renaming. Writing through a link could change a file in the Hub's cache."""
    written = sorted(draft.iterdir(), key=lambda file: file.name == CONFIG)
    for file in written:
        shutil.copymode(draft / CONFIG, file)  # safetensors lets only the owner read a shard.
        if (old := folder / file.name).exists():
            with file.open("rb") as written_file:
                take_owner_and_mode(written_file, old)
        file.replace(old)
    for old in list(folder.iterdir()):
        describes_weights = _WEIGHT_FILE.fullmatch(old.name) or old.name == MODELOPT_CONFIG
        if describes_weights and draft / old.name not in written:
            old.unlink()
