"""Which modules of a checkpoint hold NVFP4 weights, by ModelOpt's or compressed-tensors' rules."""

import fnmatch
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from autotune_model.shapes.layer_shape import SCALE_BLOCK
from autotune_model.tactics.errors import InputError

logger = logging.getLogger(__name__)

_EXCLUSION_KEYS = ("exclude_modules", "ignore", "modules_to_not_convert")
_NVFP4_WEIGHTS = {"num_bits": 4, "type": "float", "group_size": SCALE_BLOCK}


class QuantizedModules:
    """A checkpoint with no NVFP4 in it is taken as one that is about to be converted."""

    def __init__(self, quantization: Mapping[str, Any]) -> None:
        try:
            targets = _nvfp4_targets(quantization)
            self._targets = _Patterns(targets or ["*"])
            self._excluded = _Patterns(
                [pattern for key in _EXCLUSION_KEYS for pattern in _list(quantization, key)]
            )
        except (AttributeError, TypeError, re.error) as error:
            raise InputError(f"the quantisation config is malformed: {error}") from error
        method = quantization.get("quant_algo") or quantization.get("quant_method")
        if method and not targets:
            logger.warning("This checkpoint (%r) holds no NVFP4; reading it as if it did.", method)

    def includes(self, names: Collection[str]) -> bool:
        """``names`` are the spellings of one module, each from ``model.`` or ``lm_head`` down."""
        spellings = [spelling for name in names for spelling in _spellings(name)]
        return self._targets.match(spellings) and not self._excluded.match(spellings)


class _Patterns:
    """Names, wildcards and ``re:`` expressions. A parent's name stands for all its children."""

    def __init__(self, patterns: Collection[str]) -> None:
        # Checkpoints list tens of thousands of plain names, so those go in a set.
        self._names: set[str] = set()
        self._expressions: list[re.Pattern[str]] = []
        wildcards = []
        for pattern in patterns:
            if pattern.startswith("re:"):
                self._expressions.append(re.compile(pattern.removeprefix("re:")))
            elif re.search(r"[*?\[]", pattern):
                wildcards.append(fnmatch.translate(pattern))
            else:
                self._names.add(pattern)
        self._wildcards = re.compile("|".join(wildcards) or "(?!)")

    def match(self, names: Collection[str]) -> bool:
        return any(self._match(name) for name in names)

    def _match(self, name: str) -> bool:
        parts = name.split(".")
        for end in range(len(parts), 0, -1):
            if self._wildcards.match(".".join(parts[:end])):
                return True
            if any(".".join(parts[start:end]) in self._names for start in range(end)):
                return True
        return any(expression.match(name) for expression in self._expressions)


def _nvfp4_targets(quantization: Mapping[str, Any]) -> list[str]:
    if by_layer := quantization.get("quantized_layers"):
        return [name for name, scheme in by_layer.items() if _names_nvfp4(scheme)]
    if _names_nvfp4(quantization):
        return ["*"]
    return [
        "*" if target == "Linear" else target
        for group in (quantization.get("config_groups") or {}).values()
        if _NVFP4_WEIGHTS.items() <= (group.get("weights") or {}).items()
        for target in _list(group, "targets") or ["*"]
    ]


def _names_nvfp4(scheme: Mapping[str, Any]) -> bool:
    return "NVFP4" in str(scheme.get("quant_algo")).upper()


def _list(settings: Mapping[str, Any], key: str) -> list[str]:
    value = settings.get(key) or []
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise TypeError(f"{key} is not a list of names")
    return value


def _spellings(name: str) -> set[str]:
    """A multimodal checkpoint nests the language model under one of two prefixes."""
    return {name, f"language_model.{name}", name.replace("model.", "model.language_model.", 1)}
