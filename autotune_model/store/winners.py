"""The saved winners that hold for this GPU, these kernels and this way of timing."""

import logging
import os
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
    best_entries,
    collector_paused,
    locked,
    read_entries,
)
from autotune_model.tactics.candidate import TimingMode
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
        self.unsaved: list[Entry] = []  # Each later save tries them again.
        self.failure: Exception | None = None  # The first.
        self._needs_sync = False
        self._latest_s: dict[Hashable, float] = {}  # Of entries dated in the future.

    def save(self, winner: Winner) -> bool:
        """Whether the winner reached the file. The first failure logs a warning."""
        entry = Entry(
            replace(winner, allowed_backends=tuple(sorted(winner.allowed_backends))),
            self._device_name,
            self._timing_mode,
            tuple(sorted(self._versions.items())),
            time.time(),
        )
        # It must count as newer than what it replaces, whichever machine's clock dated that.
        saved_at_s = max(entry.saved_at_s, self._latest_s.get(entry.lookup_key, 0) + 0.001)
        self.unsaved.append(replace(entry, saved_at_s=round(saved_at_s, 3)))
        self._write(sync=False)
        return not self.unsaved

    def flush(self) -> None:
        """Make what was saved outlast a power cut. Syncing each winner would take too long."""
        if self.unsaved or self._needs_sync:
            self._write(sync=True)

    @collector_paused()
    def load(self) -> Loaded:
        """Winners come back with their allowed backends sorted."""
        try:
            contents = read_entries(self.path)
        except FileNotFoundError:
            return Loaded([], [])
        except OSError as error:
            return Loaded([], [Miss("corrupt", str(error))])
        misses = [Miss("corrupt", contents.first_damage)] * contents.damaged
        other_format = Miss("stale", f"not in format version {FORMAT_VERSION}")
        misses += [other_format] * len(contents.other_formats)
        valid = []
        for entry in contents.entries:
            if miss := self.miss(entry):
                misses.append(miss)
            else:
                valid.append(entry)
        best, now_s = best_entries(valid), time.time()
        self._latest_s = {key: it.saved_at_s for key, it in best.items() if it.saved_at_s > now_s}
        return Loaded([entry.winner for entry in best.values()], misses)

    def _write(self, *, sync: bool) -> None:
        try:
            if self.unsaved:
                # A stopped process may hold the lock for good, so it is waited out only once.
                with locked(self.path, wait=self.failure is None):
                    append_entries(self.path, self.unsaved)
                self.unsaved, self._needs_sync = [], True
            if sync:
                with self.path.open("rb") as file:
                    os.fsync(file.fileno())
                self._needs_sync = False
        except (OSError, NotImplementedError) as error:  # The latter where nothing can be locked.
            if self.failure is None:
                logger.warning("Winners are served but not saved to %s: %s", self.path, error)
                self.failure = error

    def miss(self, entry: Entry) -> Miss | None:
        """Why the entry cannot be served here, if it cannot."""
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
        then, now = entry.version, self._versions[backend]
        if then != now:
            return Miss("stale", f"tuned with {backend} {then}, which is now {now}", problem)
        return None
