"""The file of saved winners: one JSON line for each, only ever appended to or replaced whole.

Every line stands alone, so a writer that is killed damages at most the line it had not finished.
"""

import ast
import gc
import json
import os
import sys
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from autotune_model.tactics.candidate import SubTactic, Tactic
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.problem import Problem

FORMAT_VERSION = 1
FILE_NAME = "winners.jsonl"
MAX_FILE_BYTES = 256 << 20  # About 600,000 entries.
LOCK_TIMEOUT_S = 30

_PROBLEM_FIELDS = [problem_field.name for problem_field in fields(Problem)]

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Winner:
    problem: Problem
    allowed_backends: tuple[str, ...]  # Those that competed.
    tactic: Tactic
    latency_us: float | None  # None if it was predicted and never timed.


@dataclass(frozen=True, slots=True)
class Entry:
    """A winner, and the conditions under which it won."""

    winner: Winner
    device_name: str
    timing_mode: str
    versions: tuple[tuple[str, str], ...]  # Sorted (backend, version) pairs.
    saved_at_s: float  # Unix time.

    @property
    def contest(self) -> Hashable:
        """Entries with equal contests answer the same question."""
        winner = self.winner
        return self.device_name, self.timing_mode, winner.problem, winner.allowed_backends

    @property
    def key(self) -> Hashable:
        """A later entry replaces one with an equal key, so two installs can share a file."""
        return self.contest, self.versions


@dataclass(slots=True)
class Contents:
    entries: list[Entry] = field(default_factory=list)  # The last of each key, in file order.
    replaced: int = 0
    damaged: list[str] = field(default_factory=list)  # What is wrong with each bad line.
    other_formats: list[bytes] = field(default_factory=list)  # Another release's lines.


@contextmanager
def collector_paused() -> Iterator[None]:
    """Entries hold no cycles, and scanning them again and again would outlast reading them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@collector_paused()
def read_entries(path: Path) -> Contents:
    """Needs no lock and no write access."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    contents = Contents()
    latest: dict[Hashable, Entry] = {}
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line.decode().removeprefix("\ufeff"))
            if _field(record, "format", int) != FORMAT_VERSION:
                contents.other_formats.append(line)
                continue
            entry = _entry(record)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError) as error:
            cause = "cut off, or not JSON" if isinstance(error, json.JSONDecodeError) else error
            contents.damaged.append(f"{path}, line {number}: {cause}")
            continue
        key = entry.key
        contents.replaced += latest.pop(key, None) is not None
        latest[key] = entry
    contents.entries = list(latest.values())
    return contents


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold this to append or replace. The system releases it if the holder is killed."""
    from filelock import FileLock  # It imports asyncio, which readers need not wait for.

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock", timeout=LOCK_TIMEOUT_S).acquire(poll_interval=0.005):
        yield


def append_entries(path: Path, entries: Iterable[Entry]) -> None:
    lines = b"".join(as_line(entry) for entry in entries)
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        unfinished = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * unfinished + lines)


def replace_entries(
    path: Path, entries: Iterable[Entry], other_formats: Iterable[bytes] = ()
) -> None:
    """Readers see the old file or the new one, never a part of either."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.writelines(line + b"\n" for line in other_formats)
            file.writelines(as_line(entry) for entry in entries)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def as_record(entry: Entry) -> dict[str, object]:
    winner = entry.winner
    return {
        "format": FORMAT_VERSION,
        "device": entry.device_name,
        "timing_mode": entry.timing_mode,
        "problem": {name: getattr(winner.problem, name) for name in _PROBLEM_FIELDS},
        "allowed_backends": winner.allowed_backends,
        "backend": winner.tactic[0],
        "sub_tactic": repr(winner.tactic[1]),
        "latency_us": winner.latency_us,
        "versions": dict(entry.versions),
        "saved_at_s": entry.saved_at_s,
    }


def as_line(entry: Entry) -> bytes:
    return json.dumps(as_record(entry)).encode() + b"\n"


def _entry(record: dict[str, Any]) -> Entry:
    latency_us = None if record.get("latency_us") is None else _amount(record, "latency_us")
    tactic = _field(record, "backend", str), _literal(_field(record, "sub_tactic", str))
    allowed_backends = _sorted_names(*_field(record, "allowed_backends", list))
    return Entry(
        Winner(_problem(_field(record, "problem", dict)), allowed_backends, tactic, latency_us),
        _field(record, "device", str),
        _field(record, "timing_mode", str),
        _versions(*_field(record, "versions", dict).items()),
        _amount(record, "saved_at_s"),
    )


def _problem(record: dict[str, Any]) -> Problem:
    return Problem(
        m=_field(record, "m", int),
        n=_field(record, "n", int),
        k=_field(record, "k", int),
        dtype=_field(record, "dtype", str),
        output_dtype=_field(record, "output_dtype", str),
        op=_field(record, "op", str),
        groups=_field(record, "groups", int),
        form=_sorted_names(*_field(record, "form", list)),
        sizes=tuple((str(name), int(size)) for name, size in record.get("sizes", ())),
    )


def _field(record: object, name: str, kind: type[T]) -> T:
    value = record.get(name) if isinstance(record, dict) else None
    if type(value) is not kind:
        raise TypeError(f"{name} is missing, or not of type {kind.__name__}")
    return value


def _amount(record: dict[str, Any], name: str) -> float:
    value = record.get(name)
    if not isinstance(value, int | float) or not 0 <= value <= sys.float_info.max:
        raise ValueError(f"{name} is not a number of 0 or more")
    return value


# Thousands of lines repeat each of these values, so they are checked once and then shared.
@lru_cache(maxsize=256)
def _sorted_names(*names: str) -> tuple[str, ...]:
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{names} are not all text")
    return tuple(sorted(names))


@lru_cache(maxsize=256)
def _versions(*pairs: tuple[str, str]) -> tuple[tuple[str, str], ...]:
    _sorted_names(*(version for _, version in pairs))
    return tuple(sorted(pairs))


@lru_cache(maxsize=4096)
def _literal(text: str) -> SubTactic:
    sub_tactic: SubTactic = ast.literal_eval(text)
    hash(sub_tactic)  # Raises TypeError for a list.
    return sub_tactic
