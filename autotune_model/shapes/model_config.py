"""A text config as blocks read it, and the linear layers that they give."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from autotune_model.shapes.padding import Padding, round_up
from autotune_model.tactics.errors import InputError

MAX_LAYERS = 1024


@dataclass(frozen=True, slots=True)
class Linear:
    """One GEMM on one rank: checkpoint modules with one input, stacked along N."""

    parent: str  # The module that holds them.
    name: str
    parts: Mapping[str, int]  # Each module's name and output features.
    k: int
    has_bias: bool = False
    groups: int | None = None  # On one rank.
    rows_per_token: int = 1
    all_experts: int = 0  # On all ranks. A checkpoint numbers them below the parent.

    def under(self, path: str) -> "Linear":
        return replace(self, parent=f"{path}.{self.parent}".strip("."))


def unfused(parent: str, name: str, n: int, k: int, has_bias: bool = False) -> Linear:
    return Linear(parent, name, {name: n}, k, has_bias)


@dataclass(frozen=True, slots=True)
class ModelConfig:
    """A text config, how many ranks share it, and how their host pads."""

    values: Mapping[str, Any]
    tp: int
    ep: int
    padding: Padding

    def key(self, *keys: str) -> str:
        """The first of these that the config sets."""
        return next((key for key in keys if self.values.get(key) is not None), keys[0])

    def size(self, key: str, default: int | None = None) -> int:
        value = self.values.get(key)
        if value is None or (value == 0 and default is not None):
            if default is None:
                raise InputError(f"the config has no {key}")
            return default
        if type(value) not in (int, float) or value % 1 or value < 1:
            raise InputError(f"{key} is {value!r:.60}, not a whole number above 0")
        return int(value)

    def flag(self, *keys: str) -> bool:
        value = self.values.get(key := self.key(*keys))
        if value not in (None, False, True):
            raise InputError(f"{key} is {value!r:.60}, not true or false")
        return bool(value)

    def layer_list(self, key: str) -> list[Any] | None:
        value = self.values.get(key)
        if value is not None and not isinstance(value, list):
            raise InputError(f"{key} is {value!r:.60}, not a list")
        return value

    def of_layer(self, key: str, index: int) -> Any:
        """From a list with an entry for each layer. None if the config has no such list."""
        entries = self.layer_list(key)
        return entries[index % len(entries)] if entries else None

    def updated(self, values: object) -> "ModelConfig":
        if not isinstance(values, Mapping):
            raise InputError(f"{values!r:.60} is not a JSON object")
        return replace(self, values={**self.values, **values})

    def layers(self, default: int) -> int:
        layers = self.size("num_hidden_layers", default)
        if layers > MAX_LAYERS:
            raise InputError(f"num_hidden_layers is {layers}, above the limit of {MAX_LAYERS}")
        return layers

    def shard(self, key: str) -> int:
        return self.split(key, self.size(key))

    def split(self, what: str, size: int) -> int:
        return divide(what, size, self.tp, f"tp={self.tp}")

    def split_or_copy(self, what: str, heads: int) -> int:
        """With fewer heads than ranks, each is copied to an equal number of them."""
        return 1 if self.tp % heads == 0 else self.split(what, heads)

    def head(self, name: str, vocabulary: int, k: int, has_bias: bool = False) -> Linear:
        """Hosts pad the vocabulary until the ranks divide it."""
        n = -(-round_up(vocabulary, self.padding.vocabulary) // self.tp)
        return unfused("", name, n, k, has_bias)

    @property
    def hidden(self) -> int:
        return self.size("hidden_size")


def divide(what: str, size: int, ways: int, split: str) -> int:
    if size % ways:
        raise InputError(f"{split} does not divide {what} ({size})")
    return size // ways
