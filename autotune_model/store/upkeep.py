"""Compares, merges and prunes files of winners, whichever GPUs and versions they hold."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from autotune_model.store.winner_file import (
    Entry,
    append_entries,
    best_entries,
    locked,
    read_entries,
    write_contents,
)


@dataclass(frozen=True, slots=True)
class Difference:
    only_first: list[Entry]
    only_second: list[Entry]
    changed: list[tuple[Entry, Entry]]  # Won by different tactics.
    other_version: list[tuple[Entry, Entry]]  # The same tactic, which the other side would miss.
    same: int


@dataclass(frozen=True, slots=True)
class Merged:
    added: int
    replaced: int


@dataclass(frozen=True, slots=True)
class Pruned:
    kept: int = 0
    removed: int = 0
    replaced: int = 0  # Lines that a later one had already overruled.
    damaged: int = 0


def compare(first: Sequence[Entry], second: Sequence[Entry]) -> Difference:
    ours, theirs = best_entries(first), best_entries(second)
    only_first, only_second = _unmatched(first, ours, second), _unmatched(second, theirs, first)
    changed, other_version, same = [], [], 0
    for key, entry in ours.items():
        if (other := theirs.pop(key, None)) is None:
            only_first.append(entry)
        elif entry.winner.tactic != other.winner.tactic:
            changed.append((entry, other))
        elif entry.versions != other.versions and entry.version != other.version:
            other_version.append((entry, other))
        else:
            same += 1
    return Difference(only_first, [*only_second, *theirs.values()], changed, other_version, same)


def merge(path: Path, incoming: Iterable[Entry]) -> Merged:
    """Add what is new or better, under its own device and versions."""
    with locked(path):
        before = read_entries(path).entries if path.exists() else []
        held = {entry.key: entry for entry in before}
        taken = {}
        for entry in incoming:
            if (key := entry.key) not in held or entry.outranks(held[key]):
                held[key] = taken[key] = entry
        append_entries(path, taken.values())
    served = best_entries(before) if taken else {}
    replaced = sum(
        _displaces(each, served.get(each.lookup_key)) for each in taken.values() if served
    )
    return Merged(len(taken) - replaced, replaced)


def prune(path: Path, keep: Callable[[Sequence[Entry]], list[Entry]], dry_run: bool) -> Pruned:
    """Rewrite the file with what ``keep`` returns. Another release's lines are left alone."""
    if not path.exists():
        return Pruned()
    with nullcontext() if dry_run else locked(path):
        contents = read_entries(path)
        kept = keep(contents.entries)
        removed = len(contents.entries) - len(kept)
        if not dry_run and (removed or contents.replaced or contents.damaged):
            write_contents(path, replace(contents, entries=kept))
    return Pruned(len(kept), removed, contents.replaced, contents.damaged)


def _unmatched(
    entries: Sequence[Entry], best: Mapping[Hashable, Entry], others: Sequence[Entry]
) -> list[Entry]:
    """Those besides the best, of installs that would find nothing in ``others``."""
    if len(entries) == len(best):
        return []
    rivals = defaultdict(list)
    for other in others:
        rivals[other.lookup_key].append(other)
    return [
        entry
        for entry in entries
        if best[key := entry.lookup_key] is not entry
        and not any(_serves_install_of(other, entry) for other in rivals[key])
    ]


def _displaces(entry: Entry, old: Entry | None) -> bool:
    return old is not None and entry.outranks(old) and _serves_install_of(entry, old)


def _serves_install_of(entry: Entry, other: Entry) -> bool:
    return dict(other.versions).get(entry.winner.tactic[0]) == entry.version
