"""The two ways in which a checkpoint's quantisation config names modules."""

import fnmatch
import re
from collections.abc import Collection, Iterable, Iterator

REGEX_PREFIX = "re:"


class CompressedTensorsPatterns:
    """Whole names, class names, and ``re:`` expressions that match from the start of a name.

    A parent does not stand for its children, and ``*`` is no wildcard.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = set(patterns)
        self._expressions = {
            pattern: re.compile(pattern.removeprefix(REGEX_PREFIX))
            for pattern in sorted(self._patterns)
            if pattern.startswith(REGEX_PREFIX)
        }

    def find(self, names: Collection[str], classes: Collection[str]) -> str | None:
        """The entry that decides: a name, else an expression, else a class, in sorted order."""
        by_expression = (
            pattern
            for pattern, expression in self._expressions.items()
            if any(map(expression.match, names))
        )
        return (
            min(self._patterns.intersection(names), default=None)
            or next(by_expression, None)
            or min(self._patterns.intersection(classes), default=None)
        )


class ModelOptPatterns:
    """Names, wildcards and ``re:`` expressions, each of which also covers a module's children.

    That is TensorRT-LLM's rule. ModelOpt before 0.39 wrote parts of names, such as ``router``,
    which vLLM looks for anywhere in a name. Here they must start and end at a dot, so that
    ``mlp.gate`` is not ``mlp.gate_proj``.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        # Checkpoints list tens of thousands of plain names, so those go in a set.
        self._names: set[str] = set()
        self._expressions: dict[str, re.Pattern[str]] = {}
        for pattern in patterns:
            if pattern.startswith(REGEX_PREFIX):
                self._expressions[pattern] = re.compile(pattern.removeprefix(REGEX_PREFIX))
            elif re.search(r"[*?\[]", pattern):
                self._expressions[pattern] = re.compile(fnmatch.translate(pattern))
            else:
                self._names.add(pattern)

    def find(self, names: Collection[str], classes: Collection[str]) -> str | None:
        """The entry for the module itself, else for its nearest parent. Classes play no part."""
        return next((pattern for name in names for pattern in self._matches(name)), None)

    def _matches(self, name: str) -> Iterator[str]:
        parts = name.split(".")
        for end in range(len(parts), 0, -1):
            tails = [".".join(parts[start:end]) for start in range(end)]
            yield from (tail for tail in tails if tail in self._names)
            for pattern, expression in self._expressions.items():
                if expression.fullmatch(tails[0]):
                    yield pattern
