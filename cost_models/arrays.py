"""The cost models' array types, records whose fields are columns, and their BLAS setting."""

from collections.abc import Callable, Hashable, Iterable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

Columns = TypeVar("Columns", bound=tuple[Any, ...])
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Key = TypeVar("Key", bound=Hashable)


def on_one_thread(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Our matrices are small: spread over BLAS threads, a decision took five times as long."""

    @wraps(function)
    def limited(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with _blas().limit(limits=1):
            return function(*args, **kwargs)

    return limited


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def rows_at(columns: Columns, rows: Ints | slice) -> Columns:
    return type(columns)(*[column[rows] for column in columns])


def stacked(top: Columns, bottom: Columns) -> Columns:
    return type(top)(*map(np.concatenate, zip(top, bottom, strict=True)))


def number_of(key: Key, numbers: dict[Key, int]) -> int:
    """Keys are numbered from 0 in order of first appearance."""
    return numbers.setdefault(key, len(numbers))


def numbered(keys: Iterable[Key]) -> tuple[list[Key], Ints]:
    """The distinct keys, and the number of each given key among them."""
    numbers: dict[Key, int] = {}
    number_of_each = [numbers.setdefault(key, len(numbers)) for key in keys]
    return list(numbers), np.array(number_of_each, dtype=np.int64)
