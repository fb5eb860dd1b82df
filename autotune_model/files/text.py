"""Reads the text and JSON files that users name, or says in one line why not."""

import json
from pathlib import Path
from typing import Any

from autotune_model.tactics.errors import InputError

MAX_TEXT_BYTES = 256 << 20
MAX_LINES = 2_000_000
MAX_JSON_BYTES = 32 << 20  # Parsed, it can take 25 times as much.


def read_text(path: Path, errors: str = "strict", max_bytes: int = MAX_TEXT_BYTES) -> str:
    """UTF-8, or the UTF-16 that PowerShell and spreadsheets write."""
    try:
        with path.open("rb") as file:
            # A pipe has no size to ask for, so the read itself is bounded.
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if len(content) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes >> 20} MiB")
    try:
        # A log that was rotated while open starts with zeros.
        return content.decode(json.detect_encoding(content.lstrip(b"\0")), errors)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from error


def lines_of(path: Path, text: str) -> list[str]:
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path} has more than the limit of {MAX_LINES:,} lines")
    return text.split("\n")


def read_json(path: Path) -> Any:
    return parse_json(path, read_text(path, max_bytes=MAX_JSON_BYTES))


def parse_json(path: Path, text: str) -> Any:
    if len(text) > MAX_JSON_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
