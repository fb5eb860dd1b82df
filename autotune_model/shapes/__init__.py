"""From a model, or a CSV of shapes, to the GEMMs that one rank runs."""

from pathlib import Path

from autotune_model.shapes.checkpoint import is_hub_name, read_checkpoint
from autotune_model.shapes.layer_shape import LayerShape, read_shapes_csv
from autotune_model.shapes.listing import model_shapes
from autotune_model.shapes.padding import HOST_PADDINGS, Padding
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.settings import expand_home

__all__ = ["LayerShape", "is_model", "load_shapes"]


def is_model(source: str) -> bool:
    """Otherwise it is a CSV."""
    path = expand_home(source)
    return path.suffix.lower() == ".json" or path.is_dir() or is_hub_name(source)


def load_shapes(
    source: str | Path, tp: int = 1, ep: int = 1, host: str | None = None
) -> list[LayerShape]:
    """``source`` is a config.json, a model folder, a Hugging Face name or a CSV.

    ``tp`` ranks share each layer, and ``ep`` ranks share out the experts. With ``host``,
    "trtllm" or "vllm", they are padded as that host pads them.
    """
    if host is not None and host not in HOST_PADDINGS:
        raise InputError(f"unknown host {host!r}; choose from {', '.join(HOST_PADDINGS)}")
    padding = HOST_PADDINGS[host] if host else Padding()
    source, path = str(source), expand_home(source)
    if is_model(source):
        return model_shapes(read_checkpoint(source), tp, ep, padding)
    shapes = read_shapes_csv(path)
    if (tp, ep) != (1, 1):
        raise InputError(f"{source} lists the shapes of one rank, so tp and ep cannot split it")
    return [shape.padded(padding.dense) for shape in shapes]
