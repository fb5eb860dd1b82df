"""Inductor's choices as problems and candidates."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch._inductor.select_algorithm import TritonTemplate, TritonTemplateCaller
from torch._inductor.virtualized import V

from autotune_model.hosts.config_search import as_device_allows, gpu_or_cpu
from autotune_model.hosts.configs import candidate_of, problem_of
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.device import Device
from autotune_model.tactics.problem import Problem

_SETTING = re.compile(r"(\w+)=(\d+\b(?!\.)|True|False)")
_UNKNOWN_SIZE = 4096


def is_template(choice: Any) -> bool:
    return isinstance(choice, TritonTemplateCaller)


def is_template_config(config: Any) -> bool:
    return isinstance(config.template, TritonTemplate) and hasattr(config.inputs, "mnk_hinted")


def config_candidate(config: Any) -> Candidate:
    """Of a ``KernelTemplateChoice``, whose code has yet to be generated."""
    values = {name: v for name, v in config.params.to_kwargs().items() if isinstance(v, int)}
    return candidate_of(config.template.name, values)


def choice_candidate(choice: Any) -> Candidate:
    if (config := choice.annotations.get("ktc")) is not None:
        return config_candidate(config)
    found = _SETTING.findall(choice.description)
    values = {name: int(text) if text.isdigit() else text == "True" for name, text in found}
    return candidate_of(choice.name.rpartition("_")[0], values)


def config_problem(op: str, config: Any) -> tuple[Device, Problem]:
    inputs, device = config.inputs, _device(config.inputs.device())
    left, _ = inputs.mat1mat2()
    sizes = dict(zip("mnk", map(_hint, inputs.mnk_symbolic()), strict=True))
    batch = _hint(left.get_size()[0]) if len(left.get_size()) == 3 else 1
    problem = replace(problem_of(op, left.get_dtype(), sizes), groups=batch)
    return device, as_device_allows(problem, device)


def choice_problem(op: str, choice: Any) -> tuple[Device, Problem]:
    if (config := choice.annotations.get("ktc")) is not None and is_template_config(config):
        return config_problem(op, config)
    *leading, width = map(_hint, choice.layout.size or [1])
    sizes = {"m": torch.Size(leading).numel(), "width": width}
    return _device(choice.layout.device), problem_of(op, choice.layout.dtype, sizes)


def _hint(size: Any) -> int:
    sizes: Any = V.graph.sizevars
    hint = getattr(sizes, "optimization_hint", None) or sizes.size_hint  # Renamed in torch 2.11.
    return int(hint(size, fallback=_UNKNOWN_SIZE))


def _device(device: torch.device) -> Device:
    return gpu_or_cpu((device.index or 0) if device.type == "cuda" else None)
