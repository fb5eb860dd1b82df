"""The file of saved winners: one JSON line for each, only ever appended to or replaced whole.

Every line stands alone, so a writer that is killed damages at most the line it had not finished.
"""

import ast
import gc
import json
import math
import os
import re
import sys
from base64 import b64decode, b64encode
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

from autotune_model.files.atomic import append_lines, replacing
from autotune_model.store.field import Field, is_wider
from autotune_model.tactics.candidate import SubTactic, Tactic
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.problem import Problem

FORMAT_VERSION = 1
FILE_NAME = "winners.jsonl"
MAX_LITERAL_CHARS = 1 << 16
LOCK_TIMEOUT_S = 30

_PROBLEM_FIELDS = [problem_field.name for problem_field in fields(Problem)]
_problem_values = attrgetter(*_PROBLEM_FIELDS)
_ENTRY_TYPES: dict[str, type] = {
    **{"device": str, "timing_mode": str, "problem": dict, "allowed_backends": list},
    **{"backend": str, "sub_tactic": str, "versions": dict},
}
_PROBLEM_TYPES: dict[str, type] = {
    **{"m": int, "n": int, "k": int, "dtype": str, "output_dtype": str},
    **{"op": str, "groups": int, "form": list},
}
_DAMAGE = (ValueError, TypeError, OverflowError, SyntaxError, RecursionError, MemoryError)
_NOT_JSON = "cut off, or not JSON"
_SURROGATE = re.compile("[\udc80-\udcff]")  # Stands for a byte that is not UTF-8.

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Winner:
    problem: Problem
    allowed_backends: tuple[str, ...]
    tactic: Tactic
    latency_us: float | None  # None if it was predicted and never timed.
    effort: str = "default"  # Of its search. "predict" if a time budget cut that short.
    field: Field = ""


@dataclass(frozen=True, slots=True)
class Entry:
    """A winner, and the conditions under which it won."""

    winner: Winner
    device_name: str
    timing_mode: str
    versions: tuple[tuple[str, str], ...]  # Sorted (backend, version) pairs.
    saved_at_s: float  # Unix time.
    host_key: str = ""  # In a host's own cache file, all that the host looks it up by.

    @property
    def lookup_key(self) -> Hashable:
        """Entries with equal lookup keys compete to serve the same calls."""
        problem, allowed = self.winner.problem, self.winner.allowed_backends
        return self.device_name, self.timing_mode, problem, allowed, self.host_key

    @property
    def key(self) -> Hashable:
        """A later line overrules one with an equal key, so two installs can share a file."""
        return self.lookup_key, self.versions

    @property
    def version(self) -> str | None:
        """Of the backend that won."""
        return dict(self.versions).get(self.winner.tactic[0])

    def outranks(self, other: "Entry") -> bool:
        """Timed beats predicted, a wider field a narrower one, and then newer beats older.

        The latencies of two runs do not compare.
        """

        def standing(entry: Entry, rival: Entry) -> tuple[bool, bool, float]:
            is_timed = entry.winner.latency_us is not None
            return is_timed, is_wider(entry.winner.field, rival.winner.field), entry.saved_at_s

        return standing(self, other) > standing(other, self)


@dataclass(frozen=True, slots=True)
class ShippedTimings:
    """One file of the timing store, as an export carries it."""

    parquet: bytes
    saved_at_s: float


@dataclass(slots=True)
class Contents:
    entries: list[Entry] = field(default_factory=list)  # The last of each key, in file order.
    timings: list[ShippedTimings] = field(default_factory=list)
    replaced: int = 0
    damaged: int = 0
    first_damage: str = ""  # Where the first bad line is, and what is wrong with it.
    other_formats: list[str] = field(default_factory=list)  # Another release's lines.


def best_entries(entries: Iterable[Entry]) -> dict[Hashable, Entry]:
    """For each lookup key, whatever the versions. Of two that tie, the later."""
    best: dict[Hashable, Entry] = {}
    for entry in entries:
        held = best.setdefault(key := entry.lookup_key, entry)
        if held is not entry and not held.outranks(entry):
            best[key] = entry
    return best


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


def read_entries(path: Path) -> Contents:
    """The user's own cache, at any size. Needs no lock and no write access."""
    with path.open(encoding="utf-8", errors="surrogateescape") as lines:
        return parse_entries(path, lines)


@collector_paused()
def parse_entries(
    path: Path, lines: Iterable[str], max_damaged: float = math.inf, *, in_order: bool = True
) -> Contents:
    """Exports that were joined into one file are not ``in_order``, and their dates decide."""
    contents = Contents()
    latest: dict[Hashable, Entry] = {}
    for number, raw_line in enumerate(lines, start=1):
        if not (line := raw_line.removeprefix("\ufeff").strip()):
            continue
        try:
            if line[0] != "{" or (not line.isascii() and _SURROGATE.search(line)):
                raise ValueError(_NOT_JSON)
            record = json.loads(line)
            if _field(record, "format", int) != FORMAT_VERSION:
                contents.other_formats.append(line)
            elif "timings" in record:
                parquet = b64decode(_field(record, "timings", str), validate=True)
                contents.timings.append(ShippedTimings(parquet, _amount(record, "saved_at_s")))
            else:
                key = (entry := _entry(record)).key
                if (held := latest.pop(key, None)) is not None:
                    contents.replaced += 1
                    if not in_order and held.saved_at_s > entry.saved_at_s and held.outranks(entry):
                        entry = held
                latest[key] = entry
        except _DAMAGE as error:
            contents.damaged += 1
            if not contents.first_damage:
                cause = (
                    _NOT_JSON if isinstance(error, json.JSONDecodeError | MemoryError) else error
                )
                contents.first_damage = f"{path}, line {number}: {cause}"
            if contents.damaged > max_damaged:
                raise InputError(f"no winners can be read from {contents.first_damage}") from None
    contents.entries = list(latest.values())
    return contents


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold this to append or replace. The system releases it if the holder is killed."""
    from filelock import FileLock  # It imports asyncio, which readers need not wait for.

    path.parent.mkdir(parents=True, exist_ok=True)
    # Beside the file itself, which the links in several users' folders may share.
    lock = FileLock(f"{os.path.realpath(path)}.lock", timeout=LOCK_TIMEOUT_S if wait else 0)
    with lock.acquire(poll_interval=0.005):
        yield


def append_entries(path: Path, entries: Iterable[Entry]) -> None:
    append_lines(path, b"".join(map(as_line, entries)))


def write_contents(path: Path, contents: Contents) -> None:
    with replacing(path) as file:
        file.writelines(f"{line}\n".encode() for line in contents.other_formats)
        file.writelines(map(as_line, contents.entries))
        for each in contents.timings:
            record = {"format": FORMAT_VERSION, "saved_at_s": each.saved_at_s}
            line = json.dumps({**record, "timings": b64encode(each.parquet).decode()})
            file.write(f"{line}\n".encode())


def as_record(entry: Entry) -> dict[str, object]:
    winner = entry.winner
    return {
        "format": FORMAT_VERSION,
        "device": entry.device_name,
        "timing_mode": entry.timing_mode,
        "problem": dict(zip(_PROBLEM_FIELDS, _problem_values(winner.problem), strict=True)),
        "allowed_backends": winner.allowed_backends,
        "backend": winner.tactic[0],
        "sub_tactic": repr(winner.tactic[1]),
        "latency_us": winner.latency_us,
        "versions": dict(entry.versions),
        "saved_at_s": entry.saved_at_s,
        "effort": winner.effort,
        **({"field": winner.field} if winner.field else {}),
        **({"host_key": entry.host_key} if entry.host_key else {}),
    }


def as_line(entry: Entry) -> bytes:
    return json.dumps(as_record(entry)).encode() + b"\n"


def _entry(record: dict[str, Any]) -> Entry:
    device, mode, problem, allowed, backend, sub_tactic, versions = _fields(record, _ENTRY_TYPES)
    latency_us = None if record.get("latency_us") is None else _amount(record, "latency_us")
    winner = Winner(
        _problem(problem),
        _sorted_names(*allowed),
        (backend, _literal(sub_tactic)),
        latency_us,
        # Many lines have the same field. sys.intern refuses anything but text.
        sys.intern(record.get("effort", "default")),
        sys.intern(record.get("field", "")),
    )
    return Entry(winner, device, mode, _versions(*versions.items()), _amount(record, "saved_at_s"))


def _problem(record: dict[str, Any]) -> Problem:
    m, n, k, dtype, output_dtype, op, groups, form = _fields(record, _PROBLEM_TYPES)
    if not 0 <= m | n | k < 2**63:
        raise ValueError("m, n or k is out of range")
    sizes = tuple([(str(name), int(size)) for name, size in record.get("sizes", ())])
    return Problem(m, n, k, dtype, output_dtype, op, groups, _sorted_names(*form), sizes)


def _fields(record: dict[str, Any], types: dict[str, type]) -> list[Any]:
    """Checked all at once, and one by one only to name a fault."""
    values = list(map(record.get, types))
    if list(map(type, values)) != list(types.values()):
        for name, kind in types.items():
            _field(record, name, kind)
    return values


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
    if len(text) > MAX_LITERAL_CHARS:
        raise ValueError("sub_tactic is too long")
    sub_tactic: SubTactic = ast.literal_eval(text)
    hash(sub_tactic)  # Raises TypeError for a list.
    return sub_tactic
