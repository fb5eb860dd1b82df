"""Reads the file that FlashInfer's ``save_configs`` writes. Its text is data, and is never run."""

import ast
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from autotune_model.hosts.cache_entries import HostCache, HostPick, Shapes, checked_shapes
from autotune_model.tactics.problem import Problem

HOST = "FlashInfer"
MAX_KEY_CHARS = 1 << 14

# What follows the shapes may hold dtypes and enums, so the key as a whole is no literal.
_KEY = re.compile(
    r"\('(?P<op>[^']*)', '(?P<runner>[^']*)', (?P<shapes>\((?:\([-\d, ]*\)(?:, ?)?)*\))"
    r"(?:, (?P<settings>.*))?\)",
    re.DOTALL,
)


def read_picks(saved: Mapping[str, Any]) -> HostCache:
    picks, unreadable = [], []
    entries = [(key, value) for key, value in saved.items() if not key.startswith("_")]
    for number, (key, value) in enumerate(entries, start=1):
        try:
            picks.append(_pick(key, value))
        except (ValueError, SyntaxError, TypeError, LookupError, RecursionError):
            unreadable.append(f"entry {number}")
    # The key names the runner that won. It tells entries apart only if nothing else does.
    counts = Counter((each.op, each.shapes, each.settings) for each in picks)
    picks = [
        replace(each, settings=f"{each.settings} {each.tactic[0]}")
        if counts[each.op, each.shapes, each.settings] > 1
        else each
        for each in picks
    ]
    metadata = saved["_metadata"] if isinstance(saved.get("_metadata"), dict) else {}
    version, gpu = (str(metadata.get(name, "unknown")) for name in ("flashinfer_version", "gpu"))
    return HostCache(HOST, version, gpu, picks, unreadable)


def _pick(key: str, value: Any) -> HostPick:
    if len(key) > MAX_KEY_CHARS or not (found := _KEY.fullmatch(key)) or type(value) is not list:
        raise ValueError("not an entry")
    shapes = checked_shapes(ast.literal_eval(found["shapes"]))
    tactic = found["runner"], _as_tuples(value[1])
    hash(tactic)
    gemm = _gemm(shapes) if found["op"] == "fp4_gemm" else None
    return HostPick(found["op"], shapes, gemm, found["settings"] or "", "", tactic, None)


def _gemm(shapes: Shapes) -> Problem | None:
    match shapes[:2]:
        case ((m, half_k), (weight_half_k, n)) if half_k == weight_half_k:
            return Problem(m, n, 2 * half_k)
    return None


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
