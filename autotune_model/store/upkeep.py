"""Compares, merges and prunes files of winners, whichever GPUs and versions they hold."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune_model.store.winner_file import (
    Entry,
    append_entries,
    locked,
    read_entries,
    replace_entries,
)


@dataclass(frozen=True, slots=True)
class Difference:
    only_first: list[Entry]
    only_second: list[Entry]
    changed: list[tuple[Entry, Entry]]  # The same contest, won by different tactics.
    same: int


@dataclass(frozen=True, slots=True)
class Pruned:
    kept: int = 0
    removed: int = 0
    replaced: int = 0  # Lines that a later one had already overruled.
    damaged: int = 0


def newest(entries: Iterable[Entry]) -> dict[Hashable, Entry]:
    """Of each contest, whatever its versions. By time, as a merge appends old entries too."""
    return {entry.contest: entry for entry in sorted(entries, key=lambda entry: entry.saved_at_s)}


def compare(first: Iterable[Entry], second: Iterable[Entry]) -> Difference:
    ours, theirs = newest(first), newest(second)
    shared = [(entry, theirs[contest]) for contest, entry in ours.items() if contest in theirs]
    changed = [(a, b) for a, b in shared if a.winner.tactic != b.winner.tactic]
    return Difference(
        only_first=[entry for contest, entry in ours.items() if contest not in theirs],
        only_second=[entry for contest, entry in theirs.items() if contest not in ours],
        changed=changed,
        same=len(shared) - len(changed),
    )


def merge(path: Path, incoming: Iterable[Entry]) -> int:
    """Add what is new or better, under its own device and versions. Returns how many."""
    with locked(path):
        held = {entry.key: entry for entry in (read_entries(path).entries if path.exists() else ())}
        added = {}
        for entry in incoming:
            if entry.key not in held or _standing(entry) > _standing(held[entry.key]):
                held[entry.key] = added[entry.key] = entry
        append_entries(path, added.values())
    return len(added)


def prune(path: Path, keep: Callable[[Sequence[Entry]], list[Entry]], dry_run: bool) -> Pruned:
    """Rewrite the file with what ``keep`` returns. Another release's lines are left alone."""
    if not path.exists():
        return Pruned()
    with locked(path):
        contents = read_entries(path)
        kept = keep(contents.entries)
        if not dry_run:
            replace_entries(path, kept, contents.other_formats)
    removed = len(contents.entries) - len(kept)
    return Pruned(len(kept), removed, contents.replaced, len(contents.damaged))


def _standing(entry: Entry) -> tuple[bool, float]:
    """Timed beats predicted, then newer beats older. Latencies of two runs do not compare."""
    return entry.winner.latency_us is not None, entry.saved_at_s
