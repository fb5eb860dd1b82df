"""Array types of the cost models, and records whose fields are columns of equal length."""

from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

Columns = TypeVar("Columns", bound=tuple[Any, ...])
Key = TypeVar("Key", bound=Hashable)


def rows_at(columns: Columns, rows: Ints | slice) -> Columns:
    return type(columns)(*(column[rows] for column in columns))


def stacked(top: Columns, bottom: Columns) -> Columns:
    return type(top)(*map(np.concatenate, zip(top, bottom, strict=True)))


def number_of(key: Key, numbers: dict[Key, int]) -> int:
    """Keys are numbered from 0 in order of first appearance."""
    return numbers.setdefault(key, len(numbers))


def numbered(keys: Iterable[Key]) -> tuple[list[Key], Ints]:
    """The distinct keys, and the number of each given key among them."""
    numbers: dict[Key, int] = {}
    number_of_each = [number_of(key, numbers) for key in keys]
    return list(numbers), np.array(number_of_each, dtype=np.int64)
