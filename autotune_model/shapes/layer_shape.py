"""The shape of one layer's GEMM, and a CSV of them."""

from dataclasses import dataclass, replace
from pathlib import Path

from autotune_model.files.csv_rows import Row, read_rows
from autotune_model.shapes.padding import round_up
from autotune_model.tactics.errors import InputError

SCALE_BLOCK = 16  # Elements along K that share one NVFP4 scale.
MAX_FEATURES = 1 << 24
MAX_SHAPES = 100_000


@dataclass(frozen=True, slots=True)
class LayerShape:
    layer: str
    n: int  # Output features on one rank.
    k: int  # Input features on one rank.
    experts: int | None = None  # On one rank. None for a dense layer.
    rows_per_token: int = 1  # The most experts on one rank that a token can be sent to.
    has_bias: bool = False

    def __post_init__(self) -> None:
        sizes = {"n": self.n, "k": self.k, "experts": self.experts}
        for name, size in {**sizes, "rows_per_token": self.rows_per_token}.items():
            if size is not None and not 1 <= size <= MAX_FEATURES:
                raise InputError(f"{self.layer} has {name}={size}, outside 1 to {MAX_FEATURES:,}")
        if self.k % SCALE_BLOCK:
            raise InputError(
                f"{self.layer} has k={self.k}, but NVFP4 needs a multiple of {SCALE_BLOCK}"
            )

    def padded(self, multiple: int) -> "LayerShape":
        """Only a dense layer's two sizes are padded each by itself."""
        if self.experts:
            return self
        return replace(self, n=round_up(self.n, multiple), k=round_up(self.k, multiple))


def read_shapes_csv(path: Path) -> list[LayerShape]:
    """Needs the columns n and k. A row that repeats another counts once."""
    rows = read_rows(path, ("n", "k"), ("layer", "name", "experts", "rows_per_token"), MAX_SHAPES)
    return list(dict.fromkeys(_shape(row) for row in rows))


def _shape(row: Row) -> LayerShape:
    n, k = row.integer("n"), row.integer("k")
    layer = row.text("layer", row.text("name", f"{n}x{k}"))
    experts, rows_per_token = row.integer("experts", 0), row.integer("rows_per_token", 1)
    try:
        return LayerShape(layer, n, k, experts or None, rows_per_token)
    except InputError as error:
        raise InputError(f"{row.place}: {error}") from error
