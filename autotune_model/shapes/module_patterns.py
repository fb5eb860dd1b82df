"""The two ways in which a checkpoint's quantisation config names modules."""

import fnmatch
import math
import re
from collections.abc import Collection, Iterable
from functools import cache

from autotune_model.tactics.errors import InputError

REGEX_PREFIX = "re:"
MAX_EXPRESSIONS = 5000  # Wildcards too. Plain names cost nothing, and are not counted.
MAX_REPEATS = 100_000
MATCH_TIMEOUT_S = 0.25  # A sound expression takes microseconds.


class _Expression:
    """Unlike ``re``, the ``regex`` package can stop a match that backtracks without end."""

    def __init__(self, entry: str) -> None:
        import regex

        self.entry, source = entry, entry.removeprefix(REGEX_PREFIX)
        try:
            re.compile(source)  # Quantisers use re, which accepts less.
            # Compiling unrolls counted repeats.
            if math.prod(int(n) or 1 for n in re.findall(r"\{(\d+)", source)) > MAX_REPEATS:
                raise ValueError("it repeats too often")
            self._compiled = regex.compile(source)
        except (re.error, regex.error, RecursionError, OverflowError, ValueError) as error:
            raise InputError(f"the entry {entry[:60]!r} is malformed: {error}") from None

    def matches(self, name: str, is_whole: bool = False) -> bool:
        match = self._compiled.fullmatch if is_whole else self._compiled.match
        try:
            return match(name, timeout=MATCH_TIMEOUT_S) is not None
        except TimeoutError:
            raise InputError(f"the entry {self.entry[:60]!r} takes too long to match") from None


class CompressedTensorsPatterns:
    """Whole names, class names, and ``re:`` expressions that match from the start of a name.

    A parent does not stand for its children, and ``*`` is no wildcard.
    """

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = set(entries)
        expressions = sorted(entry for entry in self._entries if entry.startswith(REGEX_PREFIX))
        self._expressions = [_Expression(entry) for entry in _within_limit(expressions)]

    def find(self, names: Collection[str], classes: Collection[str]) -> str | None:
        """The entry that decides: a name, else an expression, else a class, in sorted order."""
        return (
            min(self._entries.intersection(names), default=None)
            or next((e.entry for e in self._expressions if any(map(e.matches, names))), None)
            or min(self._entries.intersection(classes), default=None)
        )


class ModelOptPatterns:
    """Names, wildcards and ``re:`` expressions, each of which also covers a module's children.

    That is TensorRT-LLM's rule. ModelOpt before 0.39 wrote parts of names, such as ``router``,
    which vLLM looks for anywhere in a name. Here they must start and end at a dot, so that
    ``mlp.gate`` is not ``mlp.gate_proj``.
    """

    def __init__(self, entries: Iterable[str]) -> None:
        listed = list(entries)
        self._names = set(listed)
        others = _within_limit([entry for entry in listed if re.search(r"^re:|[*?\[]", entry)])
        self._expressions = [_Expression(e) for e in others if e.startswith(REGEX_PREFIX)]
        self._wildcards = {
            entry: re.compile(fnmatch.translate(entry))
            for entry in others
            if not entry.startswith(REGEX_PREFIX)
        }
        self._entry_of = cache(self._find_entry)  # Modules share most of their parents.

    def find(self, names: Collection[str], classes: Collection[str]) -> str | None:
        """The entry for the module itself, else for its nearest parent. Classes play no part."""
        return next(filter(None, map(self._entry_of, names)), None)

    def _find_entry(self, name: str) -> str | None:
        parts = name.split(".")
        tails = (".".join(parts[start:]) for start in range(len(parts)))
        return (
            next((tail for tail in tails if tail in self._names), None)
            or next((entry for entry, w in self._wildcards.items() if w.match(name)), None)
            or next((e.entry for e in self._expressions if e.matches(name, is_whole=True)), None)
            or (self._entry_of(".".join(parts[:-1])) if len(parts) > 1 else None)
        )


def _within_limit(entries: list[str]) -> list[str]:
    if len(entries) > MAX_EXPRESSIONS:
        raise InputError(f"a list has more than {MAX_EXPRESSIONS:,} wildcards and expressions")
    return entries
