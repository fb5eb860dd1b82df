"""Opens whatever a user names as a cache: a folder, an export, or a host's own file."""

import json
import logging
import re
from argparse import ArgumentTypeError
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune_model.cli.text_table import printable
from autotune_model.files.text import MAX_JSON_BYTES, lines_of, parse_json, read_text
from autotune_model.store.winner_file import (
    FILE_NAME,
    Contents,
    Entry,
    ShippedTimings,
    parse_entries,
    read_entries,
)
from autotune_model.tactics import settings
from autotune_model.tactics.errors import InputError

if TYPE_CHECKING:
    from autotune_model.hosts.cache_entries import HostCache

logger = logging.getLogger(__name__)

CACHE_HELP = "a cache folder, an exported file, or TensorRT-LLM's or FlashInfer's cache file"
MAX_DAMAGED_LINES = 10_000  # A named file with more is no cache.


@dataclass(frozen=True, slots=True)
class Cache:
    path: Path
    entries: list[Entry]
    timings: list[ShippedTimings] = field(default_factory=list)  # Of an export.
    host: "HostCache | None" = None


def own_file() -> Path:
    return settings.winners_dir() / FILE_NAME


def open_cache(cache: Path | None) -> Cache:
    """None is the user's own. A folder may be a cache folder, or the winners one in it."""
    if cache is not None and not cache.is_dir():
        return cache_in(cache, read_text(cache))
    path = own_file()
    if cache is not None:
        inner = cache / settings.winners_dir().name
        path = (cache if (cache / FILE_NAME).exists() else inner) / FILE_NAME
    # The plugin leaves its picks to the host, so a cache may hold only timings.
    if not path.exists() and (cache is None or timings_dir_of(cache).is_dir()):
        return Cache(path, [])
    return _ours(path, read_entries(path), may_be_empty=cache is None)


def cache_in(path: Path, text: str) -> Cache:
    if not text or text.isspace():  # No export is, so a copy has failed.
        raise InputError(f"{path} is empty")
    # An indented file is one JSON value, and its parser can say where it is broken.
    whole = parse_json(path, text) if re.match(r"\s*\{[ \t\r]*\n", text) else json_object(text)
    if whole is None or "format" in whole:
        lines = lines_of(path, text) if whole is None else [json.dumps(whole)]
        contents = parse_entries(path, lines, MAX_DAMAGED_LINES, in_order=False)
        return _ours(path, contents, may_be_empty=False)
    host = _host_cache(path, whole)
    if host.unreadable:
        first = printable(f"{path}, {host.unreadable[0]}")
        logger.warning("Skipped %d damaged entries, such as %s", len(host.unreadable), first)
    return Cache(path, host.entries(path.stat().st_mtime), host=host)


def json_object(text: str) -> dict[str, Any] | None:
    """None unless the text is one JSON object, and no more."""
    if len(text) > MAX_JSON_BYTES or not re.match(r"\s*\{", text):
        return None
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError):
        return None


def timings_dir_of(cache: Path | None) -> Path:
    return settings.timings_dir() if cache is None else cache / settings.timings_dir().name


def gpu_words(text: str) -> re.Pattern[str]:
    """Finds these whole words in a GPU's name, so that "b200" is not a GB200."""
    if not (words := re.findall(r"[^\W_]+", text)):
        raise ArgumentTypeError(f"expected words of a GPU's name, such as h100, got {text!r}")
    phrase = r"[\W_]+".join(words)
    return re.compile(rf"(?<![^\W_]){phrase}(?![^\W_])", re.IGNORECASE)


def _ours(path: Path, contents: Contents, *, may_be_empty: bool) -> Cache:
    if faults := contents.damaged + len(contents.other_formats):
        first = contents.first_damage or f"{path}: another format version"
        if not (may_be_empty or contents.entries or contents.timings):
            raise InputError(f"no winners can be read from {first}")
        logger.warning("Skipped %d lines, such as %s", faults, printable(first))
    return Cache(path, contents.entries, contents.timings)


def is_host_cache(saved: dict[str, Any]) -> bool:
    """FlashInfer's early releases wrote no metadata."""
    return "metadata" in saved or "_metadata" in saved or any(key[:2] == "('" for key in saved)


def _host_cache(path: Path, saved: dict[str, Any]) -> "HostCache":
    if not is_host_cache(saved):
        raise InputError(f"{path} is no cache of ours, of TensorRT-LLM or of FlashInfer")
    if "metadata" in saved:
        from autotune_model.hosts.trtllm import files as trtllm

        return trtllm.read_picks(path, saved)
    from autotune_model.hosts.flashinfer import files as flashinfer

    return flashinfer.read_picks(saved)
