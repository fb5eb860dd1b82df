"""What a host's own sweep lists, and what it is told once we have searched in its place."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Entry(NamedTuple):
    runner: Any
    tactic: Any  # The host's own object.


class Answer(NamedTuple):
    """For the host's own sweep. Tactics go by position, and one that is absent lost untimed."""

    latencies_ms: Mapping[int, float]  # The winner's, and any that are larger.
    errors: dict[int, Exception]

    def report(self, position: int) -> float:
        """What the host's timer would have done: a tactic that failed raises its error again."""
        if position in self.errors:
            raise self.errors.pop(position)
        return self.latencies_ms.get(position, float("inf"))
