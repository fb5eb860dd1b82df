"""Reads TensorRT-LLM's cache files and logs as timings. Their text is data, and is never run."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from autotune_model.cost_models.table_schema import MAX_DIMENSION
from autotune_model.files.text import parse_json, read_json, read_text
from autotune_model.hosts.cache_entries import HostCache, HostPick, checked_shapes
from autotune_model.hosts.sweep import as_key
from autotune_model.hosts.trtllm import runners
from autotune_model.tactics.candidate import TimingMode
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.known_devices import known_device, unknown_device_message
from autotune_model.tactics.measurement import Measurement
from autotune_model.tactics.problem import Problem

# Real keys and tactics are a few hundred characters long.
MAX_LITERAL_CHARS = 4096
MAX_LOGGED_TIMINGS = 400_000
HOST = "TensorRT-LLM"

_DAMAGE = (ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError)
_LOG_MARK = "Profiled runner="
_RUNNER = re.compile(r"<?(?:[\w<>]+\.)*(\w+)")
_MILLISECONDS = re.compile(r"[\d.]+(?=ms)")
_LOGGED_VERSION = re.compile(r"TensorRT[- ]LLM version: ([\w.+-]+)")
_OUTPUT_DTYPE = re.compile(r"torch\.(bfloat16|float16|float32)\b")


@dataclass(frozen=True, slots=True)
class Imported:
    measurements: list[Measurement]
    other_ops: int  # Records that are not NVFP4 GEMMs, or were stored without being timed.
    unreadable: list[str]  # Where each damaged record is.


@dataclass(frozen=True, slots=True)
class _Timing:
    runner_name: str
    problem: Problem
    tactic: object
    latency_ms: float


@dataclass(frozen=True, slots=True)
class _Origin:
    device_name: str
    host_version: str


# Where in its file a record is, and the record.
_Record = tuple[str, Any]


def read_trtllm_file(path: Path, device_name: str | None) -> Imported:
    """A cache file names its GPU. A log does not, and needs ``device_name``."""
    text = read_text(path, errors="replace")  # Progress bars leave cut-off characters in logs.
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # Of a log that was copied from a web page.
    # A log may be JSON too, one object a line.
    if _LOG_MARK not in text and text.lstrip().startswith("{"):
        saved = parse_json(path, text)
        origin, parse = _cache_origin(path, saved, device_name), _from_cache_entry
        records = [(place, entry) for _, place, entry in _cache_records(path, saved)]
    elif _LOG_MARK in text:
        origin, parse = _log_origin(path, text, device_name), _from_log_line
        if text.count(_LOG_MARK) > MAX_LOGGED_TIMINGS:
            raise InputError(f"{path} has more than the limit of {MAX_LOGGED_TIMINGS:,} timings")
        records = _log_records(text)
    else:
        raise InputError(
            f"{path} is not a TensorRT-LLM autotuner cache, and has no '{_LOG_MARK}' lines; to log "
            "them, set TLLM_AUTOTUNER_LOG_LEVEL_DEBUG_TO_INFO=1 and TLLM_LOG_LEVEL=INFO"
        )
    timings, unreadable = [], []
    for place, record in records:
        try:
            timings.append(parse(record))
        except _DAMAGE:
            unreadable.append(f"{path}, {place}")
    usable = [timing for timing in timings if timing is not None]
    # Each rank's section of a cache file repeats the winners.
    measurements = list(dict.fromkeys(_measurements(usable, origin)))
    return Imported(measurements, len(timings) - len(usable), unreadable)


def read_picks(path: Path, saved: Any) -> HostCache:
    """Of every op in a parsed cache file."""
    origin = _cache_origin(path, saved, None)
    picks, unreadable = [], []
    for section, place, (key, entry) in _cache_records(path, saved):
        try:
            picks.append(_pick(section, key, entry))
        except _DAMAGE:
            unreadable.append(place)
    return HostCache(HOST, origin.host_version, origin.device_name, picks, unreadable)


def cache_sections(path: Path, device_name: str) -> set[str]:
    """The names in a cache file. One from another GPU is refused, which the host never does."""
    saved = read_json(path)
    _cache_origin(path, saved, device_name)
    return set(saved)


def _cache_origin(path: Path, saved: Any, device_name: str | None) -> _Origin:
    match saved:
        case {
            "metadata": {
                "device_name": str(name),
                "device_capability": [int(), int()],
                "lib_version": str(version),
            }
        } if name:
            origin = _Origin(name, version)
        case _:
            raise InputError(f"{path} lacks the metadata of a TensorRT-LLM autotuner cache")
    if device_name is not None and _driver_name(device_name) != name:
        raise InputError(f"{path} was written on {name}, not on {device_name}")
    return origin


def _cache_records(path: Path, saved: Any) -> Iterator[tuple[str, str, Any]]:
    """Each with its section, and where it is."""
    for section, entries in saved.items():
        if re.fullmatch(r"shared|rank_\d+", section):
            if not isinstance(entries, dict):
                raise InputError(f"{path}: {section} is not a table of entries")
            for number, entry in enumerate(entries.items(), start=1):
                yield section, f"entry {number} of {section}", entry


def _log_records(text: str) -> list[_Record]:
    """Ranks write to one log, so a line may hold several records."""
    records, line, position = [], 1, 0
    for found in re.finditer(_LOG_MARK, text):
        line += text.count("\n", position, found.end())
        position = found.end()
        record = text[position : position + MAX_LITERAL_CHARS].partition("\n")[0]
        records.append((f"line {line}", record.partition(_LOG_MARK)[0]))
    return records


def _pick(section: str, key: str, entry: Any) -> HostPick:
    op, runner_name, settings, shapes = _literal(key)
    shapes, tactic = checked_shapes(shapes), as_key(_literal(entry["tactic"]))
    kind, latency_ms = runners.kind_of(runner_name), entry["min_time"]
    match tactic:
        case (str(backend), sub_tactic) if kind == runners.UNIFIED:
            named = backend, sub_tactic
        case _:
            named = str(runner_name), tactic
    gemm = runners.problem_of(shapes, "") if kind else None
    latency_us = 1e3 * latency_ms if 0 < latency_ms < 1e9 else None
    return HostPick(str(op), shapes, gemm, f"{runner_name} {settings}", section, named, latency_us)


def _log_origin(path: Path, text: str, device_name: str | None) -> _Origin:
    if device_name is None:
        raise InputError(f"{path} is a log, which does not name its GPU: give --device")
    version = found[1] if (found := _LOGGED_VERSION.search(text)) else ""
    if (device := known_device(device_name)) is not None:
        return _Origin(device.name, version)
    if not device_name.startswith("NVIDIA "):
        hint = "or else give the full name that nvidia-smi shows"
        raise InputError(f"{unknown_device_message(device_name)}; {hint}")
    return _Origin(device_name, version)


def _driver_name(name: str) -> str:
    device = known_device(name)
    return name if device is None else device.name


def _from_cache_entry(record: Any) -> _Timing | None:
    key, entry = record
    _, runner_name, settings, shapes = _literal(key)
    if runners.kind_of(runner_name) is None:
        return None
    dtype = _OUTPUT_DTYPE.search(settings)
    tactic, latency_ms = _literal(entry["tactic"]), entry["min_time"]
    return _timing(runner_name, shapes, tactic, latency_ms, dtype[1] if dtype else "bfloat16")


def _from_log_line(record: Any) -> _Timing | None:
    runner, _, rest = record.partition(", tactic=")
    tactic, _, rest = rest.rpartition(", shapes=")
    shapes, _, rest = rest.partition("]: ")
    if not ((name := _RUNNER.match(runner)) and tactic and (ms := _MILLISECONDS.match(rest))):
        raise ValueError("the line is cut short")
    if runners.kind_of(name[1]) is None:
        return None
    sizes = _literal(f"{shapes}]".replace("torch.Size", ""))
    # The line does not give the output's type, which is bf16 in nearly every model.
    return _timing(name[1], sizes, _literal(tactic), float(ms[0]), "bfloat16")


def _timing(
    runner_name: str, shapes: Any, tactic: object, latency_ms: Any, output_dtype: str
) -> _Timing | None:
    if type(latency_ms) not in (int, float) or not 0 <= latency_ms < 1e9:
        raise ValueError("not a time")
    problem = runners.problem_of(shapes, output_dtype)
    # The host stores 0 for a lone tactic, which it does not time.
    if problem is None or latency_ms == 0:
        return None
    sizes = (problem.m, problem.n, problem.k, problem.groups)
    if not all(type(size) is int and 0 < size <= MAX_DIMENSION for size in sizes):
        raise ValueError("not a shape")
    return _Timing(runner_name, problem, tactic, latency_ms)


@lru_cache(maxsize=8192)  # A log repeats each tactic and each shape hundreds of times.
def _literal(text: str) -> Any:
    if len(text) > MAX_LITERAL_CHARS:
        raise ValueError("too long")
    return ast.literal_eval(text)


def _measurements(timings: Sequence[_Timing], origin: _Origin) -> Iterator[Measurement]:
    by_runner = defaultdict(list)
    for timing in timings:
        by_runner[timing.runner_name].append(timing)
    for runner_name, own in by_runner.items():
        tactics = [timing.tactic for timing in own]
        candidates = runners.candidates_of(runner_name, tactics, origin.host_version)
        # Only the CuTe DSL runners, when they are tuned on their own, rotate their inputs.
        is_cold = runners.kind_of(runner_name) == "cutedsl"
        mode: TimingMode = "graph_cold" if is_cold else "graph_warm"
        for timing, candidate in zip(own, candidates, strict=True):
            latency_us = 1e3 * timing.latency_ms
            yield Measurement(
                origin.device_name, timing.problem, candidate, latency_us, (latency_us,), mode
            )
