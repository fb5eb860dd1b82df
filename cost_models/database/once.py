"""A cache for threads."""

from collections.abc import Callable, Hashable
from threading import Lock
from typing import Any, TypeVar, cast

Value = TypeVar("Value")


class Once:
    """Builds each key's value once. Only callers of that key wait, and a failure is not kept."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, Lock] = {}

    def get(self, key: Hashable, build: Callable[[], Value]) -> Value:
        if key not in self._values:
            with self._locks.setdefault(key, Lock()):
                if key not in self._values:
                    self._values[key] = build()
        return cast(Value, self._values[key])
