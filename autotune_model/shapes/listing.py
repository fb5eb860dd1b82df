"""From a checkpoint's linear layers to the distinct NVFP4 GEMMs of one rank."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace

from autotune_model.shapes.architectures import Naming, known_architecture, renamed
from autotune_model.shapes.checkpoint import Checkpoint
from autotune_model.shapes.layer_shape import LayerShape
from autotune_model.shapes.meta_model import MetaModel
from autotune_model.shapes.model_config import Linear, ModelConfig
from autotune_model.shapes.padding import Padding
from autotune_model.shapes.quantized_modules import NVFP4, QuantizedModules
from autotune_model.tactics.errors import InputError

logger = logging.getLogger(__name__)

# Gives every name under which a checkpoint may hold a module.
Names = Callable[[str], list[str]]
# transformers renames the first of these to the second on loading.
_NESTINGS: dict[str, Naming] = {
    "language_model.model": {"^": "language_model."},
    "model.language_model": {r"^model\.": "model.language_model."},
}
_LABELS = {"shared_expert": "shared_experts"} | {
    name: name for name in ("experts", "shared_experts", "indexer")
}


def model_shapes(checkpoint: Checkpoint, tp: int, ep: int, padding: Padding) -> list[LayerShape]:
    """Each kind of layer once, if any of the model's layers has it in NVFP4."""
    if tp < 1 or ep < 1 or (tp % ep and ep % tp):
        raise InputError(f"tp={tp} and ep={ep} must be positive, and one must divide the other")
    try:
        config = ModelConfig(checkpoint.text_config, tp, ep, padding)
        linears, names = _linears(checkpoint, config)
        if ep > 1 and not any(linear.all_experts for linear in linears):
            raise InputError(f"ep={ep}, but this model has no experts")
        nvfp4 = _Nvfp4Modules(checkpoint, names)
        shapes = _distinct_shapes(linears, nvfp4)
        if not shapes:
            raise InputError(
                "the quantisation config leaves no layer in NVFP4: its targets and exclusions "
                f"were matched against names such as {nvfp4.example(linears[0])}"
            )
    except InputError as error:
        raise InputError(f"{checkpoint.source}: {error}") from error
    return [shape.padded(padding.dense) for shape in shapes]


def _linears(checkpoint: Checkpoint, config: ModelConfig) -> tuple[list[Linear], Names]:
    if architecture := known_architecture(checkpoint.architectures):
        defaults = architecture.nested_defaults if checkpoint.is_nested else {}
        config = replace(config, values={**architecture.defaults, **defaults, **config.values})
        return list(architecture.linears(config)), architecture.names
    model = MetaModel(checkpoint, config)
    return list(model.linears()), model.names


class _Nvfp4Modules:
    """A checkpoint in 16 or 8 bits is taken as one that is about to be converted."""

    def __init__(self, checkpoint: Checkpoint, names: Names) -> None:
        self._names = names
        self._quantized = QuantizedModules(checkpoint.quantization)
        self._nestings = _nestings(checkpoint, self._quantized.is_compressed_tensors)
        formats = {scheme.weights: scheme.has_eight_bits for scheme in self._quantized.schemes}
        self._holds_nvfp4 = NVFP4 in formats
        if self._holds_nvfp4 or not formats:
            return
        if checkpoint.text_config.get("expert_dtype") == "fp4":  # DeepSeek-V4's, beside FP8.
            formats["MXFP4"] = False
        if others := [name for name, has_eight_bits in formats.items() if not has_eight_bits]:
            raise InputError(
                f"its weights are {others[0][:60]}, not NVFP4; for the shapes that it would have "
                "in NVFP4, give a copy of the config without quantization_config"
            )
        logger.warning(
            "This checkpoint (%r) holds no NVFP4; reading it as if it did.", min(formats)
        )

    def parts(self, linear: Linear) -> dict[str, int]:
        """Those of a fused layer that are in NVFP4."""
        return {part: n for part, n in linear.parts.items() if self._has_part(linear, part)}

    def example(self, linear: Linear) -> str:
        return self._names(f"{linear.parent}.{next(iter(linear.parts))}")[0]

    def _has_part(self, linear: Linear, part: str) -> bool:
        # Hosts read ModelOpt's lists against their own fused modules too.
        fused = [] if self._quantized.is_compressed_tensors else [linear.name]
        # They serve a layer's experts in one format, so two stand for all.
        numbers = (0, linear.all_experts - 1) if linear.all_experts else ()
        modules = [f"{number}.{part}" for number in numbers] or [part]
        return any(
            self._has([f"{linear.parent}.{name}".lstrip(".") for name in (module, *fused)])
            for module in modules
        )

    def _has(self, paths: list[str]) -> bool:
        names = dict.fromkeys(
            renamed(name, nesting)
            for path in paths
            for name in self._names(path)
            for nesting in self._nestings
        )
        if not self._holds_nvfp4:
            return not self._quantized.is_excluded(*names)
        scheme = self._quantized.scheme(*names)
        return scheme is not None and scheme.weights == NVFP4


def _nestings(checkpoint: Checkpoint, is_exact: bool) -> list[Naming]:
    """Where the language model may be. Exact rules need the one place that the lists speak of."""
    if not checkpoint.is_nested:
        return [{}]
    lists = str(checkpoint.quantization).replace("\\", "") if is_exact else ""
    named = [nesting for place, nesting in _NESTINGS.items() if place in lists]
    # Lists may call the head plain lm_head wherever it is.
    named += [{**nesting, r".*\.lm_head": "lm_head"} for nesting in named]
    return named or [{}, *_NESTINGS.values()]


def _distinct_shapes(linears: Iterable[Linear], nvfp4: _Nvfp4Modules) -> list[LayerShape]:
    shapes: dict[str, LayerShape] = {}
    seen: set[tuple[object, ...]] = set()
    for linear in linears:
        prefix = _LABELS.get(linear.parent.rpartition(".")[2])
        kind = (prefix, linear.k, linear.groups, linear.has_bias)
        whole = (linear.name, sum(linear.parts.values()))
        if (kind, whole) in seen:
            continue
        parts = nvfp4.parts(linear)
        # Modules can be fused only if all of them are in the same format.
        for name, n in [whole] if len(parts) == len(linear.parts) else parts.items():
            if (kind, (name, n)) not in seen:
                seen.add((kind, (name, n)))
                label = f"{prefix}.{name}" if prefix else name
                if label in shapes:  # Layers differ in this shape: name the first that has it.
                    label = f"{linear.parent.removeprefix('model.')}.{name}"
                shapes[label] = LayerShape(
                    label, n, linear.k, linear.groups, linear.rows_per_token, linear.has_bias
                )
    return list(shapes.values())
