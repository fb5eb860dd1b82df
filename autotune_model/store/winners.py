"""The saved winners that hold for this GPU, these kernels and this way of timing."""

import logging
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from autotune_model.store.winner_file import (
    FILE_NAME,
    FORMAT_VERSION,
    Entry,
    Winner,
    append_entries,
    collector_paused,
    locked,
    read_entries,
)
from autotune_model.tactics.candidate import TimingMode
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.problem import Problem

__all__ = ["Loaded", "Miss", "Winner", "WinnerCache"]

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Miss:
    """Something in the cache that cannot be served here."""

    kind: Literal["foreign", "stale", "corrupt"]
    reason: str
    problem: Problem | None = None  # None if the entry could not be read.


@dataclass(frozen=True, slots=True)
class Loaded:
    winners: list[Winner]  # One for each problem and set of allowed backends.
    misses: list[Miss]


class WinnerCache:
    """Any number of processes may share ``folder``. A fault of the disk never raises.

    ``versions`` maps each backend to text that changes when its kernels do. A winner goes stale
    only with the version of its own backend.
    """

    def __init__(
        self, folder: Path, device_name: str, timing_mode: TimingMode, versions: Mapping[str, str]
    ) -> None:
        self.path = folder / FILE_NAME
        self._device_name = device_name
        self._timing_mode = timing_mode
        self._versions = dict(versions)
        self._has_warned = False

    def save(self, winner: Winner) -> bool:
        """Whether the winner reached the disk. The first failure logs a warning."""
        entry = Entry(
            replace(winner, allowed_backends=tuple(sorted(winner.allowed_backends))),
            self._device_name,
            self._timing_mode,
            tuple(sorted(self._versions.items())),
            round(time.time(), 3),
        )
        try:
            with locked(self.path):
                append_entries(self.path, [entry])
        except OSError as error:
            if not self._has_warned:
                logger.warning("Winners are served but not saved to %s: %s", self.path, error)
            self._has_warned = True
            return False
        return True

    @collector_paused()
    def load(self) -> Loaded:
        """Winners come back with their allowed backends sorted."""
        try:
            contents = read_entries(self.path)
        except FileNotFoundError:
            return Loaded([], [])
        except (OSError, InputError) as error:
            return Loaded([], [Miss("corrupt", str(error))])
        winners: dict[Hashable, Winner] = {}
        misses = [Miss("corrupt", reason) for reason in contents.damaged]
        other_format = Miss("stale", f"not in format version {FORMAT_VERSION}")
        misses += [other_format] * len(contents.other_formats)
        for entry in contents.entries:
            if miss := self._miss(entry):
                misses.append(miss)
            else:
                winners[entry.contest] = entry.winner
        return Loaded(list(winners.values()), misses)

    def _miss(self, entry: Entry) -> Miss | None:
        problem = entry.winner.problem
        if entry.device_name != self._device_name:
            reason = f"tuned on {entry.device_name}, not {self._device_name}"
            return Miss("foreign", reason, problem)
        if entry.timing_mode != self._timing_mode:
            reason = f"timed as {entry.timing_mode}, not {self._timing_mode}"
            return Miss("foreign", reason, problem)
        backend = entry.winner.tactic[0]
        if backend not in self._versions:
            return Miss("stale", f"{backend} is not available here", problem)
        then, now = dict(entry.versions).get(backend), self._versions[backend]
        if then != now:
            return Miss("stale", f"tuned with {backend} {then}, which is now {now}", problem)
        return None
