"""The format of each module of a checkpoint, by compressed-tensors' rules or by ModelOpt's."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from autotune_model.shapes.layer_shape import SCALE_BLOCK
from autotune_model.shapes.module_patterns import CompressedTensorsPatterns, ModelOptPatterns
from autotune_model.tactics.errors import InputError

NVFP4 = "NVFP4"
LINEAR_CLASSES = ("Linear", "Module")

_EXCLUSION_KEYS = ("exclude_modules", "ignore", "modules_to_not_convert", "ignored_layers")
# ModelOpt's algorithms and compressed-tensors' presets. W4A8_NVFP4_FP8 has blocks of 32.
_NVFP4_NAMES = {NVFP4, "NVFP4_AWQ", "NVFP4_SVD", "W4A16_NVFP4", "NVFP4A16", "MODELOPT_FP4"}
_EIGHT_BIT_NAME = re.compile(r"(FBGEMM_|MX)?FP8.*|INT8.*|W8A.*|UNQUANTIZED")


@dataclass(frozen=True, slots=True)
class Scheme:
    weights: str  # NVFP4, or another format's name for messages: "FP8", "INT4", "AWQ".
    quantizes_activations: bool
    settings: Mapping[str, Any]  # The config group, or ModelOpt's entry, as written.

    @property
    def has_eight_bits(self) -> bool:
        stated = self.settings.get("bits") == 8 or self.settings.get("load_in_8bit")
        return bool(stated or _EIGHT_BIT_NAME.fullmatch(self.weights))


class QuantizedModules:
    """Reads a ``quantization_config``, or the ``quantization`` of an hf_quant_config.json."""

    def __init__(self, quantization: Mapping[str, Any]) -> None:
        method = str(quantization.get("quant_method") or "")
        # ModelOpt also writes config groups, but with its own wildcards and only as a summary.
        is_modelopt = method.startswith("modelopt") or quantization.get("quant_algo")
        has_groups = method == "compressed-tensors" or "config_groups" in quantization
        self.is_compressed_tensors = has_groups and not is_modelopt
        patterns = CompressedTensorsPatterns if self.is_compressed_tensors else ModelOptPatterns
        keys = ("ignore",) if self.is_compressed_tensors else _EXCLUSION_KEYS
        try:
            self._schemes = (
                _group_schemes(quantization)
                if self.is_compressed_tensors
                else _modelopt_schemes(quantization)
            )
            self._targets = patterns(self._schemes)
            self._excluded = patterns(
                pattern for key in keys for pattern in _names(quantization.get(key), key)
            )
        except (AttributeError, TypeError) as error:
            raise InputError(f"the quantisation config is malformed: {error}") from error

    @property
    def schemes(self) -> Collection[Scheme]:
        return self._schemes.values()

    def scheme(self, *names: str, classes: Collection[str] = LINEAR_CLASSES) -> Scheme | None:
        """None for a module that is not quantised.

        ``names`` are the full names under which the config may know this one module, and
        ``classes`` are the names of its class and its base classes.
        """
        target = self._targets.find(names, classes)
        if target is None or self.is_excluded(*names, classes=classes):
            return None
        return self._schemes[target]

    def is_excluded(self, *names: str, classes: Collection[str] = LINEAR_CLASSES) -> bool:
        return self._excluded.find(names, classes) is not None


def _group_schemes(quantization: Mapping[str, Any]) -> dict[str, Scheme]:
    """Where two groups have one target, the later group has it."""
    schemes: dict[str, Scheme] = {}
    for name, group in (quantization.get("config_groups") or {}).items():
        if isinstance(group, list):  # A preset's name, with its targets.
            targets, scheme = group, _named_scheme(name, {})
        else:
            weights = _weight_format(group.get("weights"))
            targets = group.get("targets")
            scheme = Scheme(weights, bool(group.get("input_activations")), group)
        schemes |= dict.fromkeys(_names(targets, "targets"), scheme)
    return schemes


def _weight_format(weights: Mapping[str, Any] | None) -> str:
    if not weights:
        return "UNQUANTIZED"
    bits, is_float = weights.get("num_bits", 8), str(weights.get("type")).lower() == "float"
    if is_float and bits == 4:
        return {SCALE_BLOCK: NVFP4, 32: "MXFP4"}.get(weights.get("group_size", 0), "FP4")
    return f"{'FP' if is_float else 'INT'}{bits}"


def _modelopt_schemes(quantization: Mapping[str, Any]) -> dict[str, Scheme]:
    if by_layer := quantization.get("quantized_layers"):
        return {
            name: _named_scheme(entry.get("quant_algo"), entry) for name, entry in by_layer.items()
        }
    if name := quantization.get("quant_algo"):
        return {"*": _named_scheme(name, quantization)}
    if groups := _group_schemes(quantization):
        return {"*" if target == "Linear" else target: scheme for target, scheme in groups.items()}
    name = quantization.get("quant_method")
    # With no algorithm, ModelOpt has quantised only the KV cache.
    return {"*": _named_scheme(name, quantization)} if name and name != "modelopt" else {}


def _named_scheme(name: object, settings: Mapping[str, Any]) -> Scheme:
    algorithm = str(name or "unquantized").upper()
    weights = algorithm
    if algorithm in _NVFP4_NAMES:
        block = settings.get("group_size") or SCALE_BLOCK
        weights = NVFP4 if block == SCALE_BLOCK else f"FP4 in blocks of {block}"
    return Scheme(weights, "A16" not in algorithm, settings)


def _names(value: object, key: str) -> list[str]:
    value = value or []
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise TypeError(f"{key} is not a list of names")
    return value
