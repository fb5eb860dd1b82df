"""Reads the text and JSON files that users name, or says in one line why not."""

import json
from pathlib import Path
from typing import Any

from autotune_model.tactics.errors import InputError

MAX_TEXT_BYTES = 256 << 20


def read_text(path: Path, errors: str = "strict") -> str:
    try:
        with path.open("rb") as file:
            # A pipe has no size to ask for, so the read itself is bounded.
            content = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if len(content) > MAX_TEXT_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
    try:
        return content.decode("utf-8-sig", errors)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from error


def read_json(path: Path) -> Any:
    return parse_json(path, read_text(path))


def parse_json(path: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
