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
from autotune_model.hosts import trtllm_runners
from autotune_model.tactics.candidate import TimingMode
from autotune_model.tactics.decoders.trtllm import CUTLASS_LISTS
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.known_devices import known_device
from autotune_model.tactics.measurement import Measurement
from autotune_model.tactics.problem import Problem

# Real keys and tactics are a few hundred characters long.
MAX_LITERAL_CHARS = 4096

_LOG_MARK = "Profiled runner="
_LOG_LINE = re.compile(
    r"<?(?:[\w<>]+\.)*(?P<runner>\w+)\b.*?, tactic=(?P<tactic>.*), "
    r"shapes=(?P<shapes>\[.*\]): (?P<ms>[\d.]+)ms"
)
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
    sm_version: int
    host_version: str


# Where in its file a record is, and the record.
_Record = tuple[str, Any]


def read_trtllm_file(path: Path, device_name: str | None) -> Imported:
    """A cache file names its GPU. A log does not, and needs ``device_name``."""
    text = read_text(path, errors="replace")  # Progress bars leave cut-off characters in logs.
    # A log may be JSON too, one object a line.
    if _LOG_MARK not in text and text.lstrip().startswith("{"):
        saved = parse_json(path, text)
        origin, parse = _cache_origin(path, saved, device_name), _from_cache_entry
        records = _cache_records(path, saved)
    elif _LOG_MARK in text:
        origin, parse = _log_origin(path, text, device_name), _from_log_line
        lines = enumerate(text.split("\n"), start=1)
        # Ranks write to one log, so a line may hold several records.
        records = [(f"line {n}", part) for n, line in lines for part in line.split(_LOG_MARK)[1:]]
    else:
        raise InputError(
            f"{path} is not a TensorRT-LLM autotuner cache, and has no '{_LOG_MARK}' lines; to log "
            "them, set TLLM_AUTOTUNER_LOG_LEVEL_DEBUG_TO_INFO=1 and TLLM_LOG_LEVEL=INFO"
        )
    timings, unreadable = [], []
    for place, record in records:
        try:
            timings.append(parse(record))
        except (ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError):
            unreadable.append(f"{path}, {place}")
    usable = [timing for timing in timings if timing is not None]
    # Each rank's section of a cache file repeats the winners.
    measurements = list(dict.fromkeys(_measurements(usable, origin)))
    return Imported(measurements, len(timings) - len(usable), unreadable)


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
                "device_capability": [int(major), int(minor)],
                "lib_version": str(version),
            }
        } if name:
            origin = _Origin(name, 10 * major + minor, version)
        case _:
            raise InputError(f"{path} lacks the metadata of a TensorRT-LLM autotuner cache")
    if device_name is not None and _driver_name(device_name) != name:
        raise InputError(f"{path} was written on {name}, not on {device_name}")
    return origin


def _cache_records(path: Path, saved: Any) -> list[_Record]:
    records: list[_Record] = []
    for section, entries in saved.items():
        if re.fullmatch(r"shared|rank_\d+", section):
            if not isinstance(entries, dict):
                raise InputError(f"{path}: {section} is not a table of entries")
            numbered = enumerate(entries.items(), start=1)
            records += [(f"entry {number} of {section}", entry) for number, entry in numbered]
    return records


def _log_origin(path: Path, text: str, device_name: str | None) -> _Origin:
    if device_name is None:
        raise InputError(f"{path} is a log, which does not name its GPU: give --device")
    version = found[1] if (found := _LOGGED_VERSION.search(text)) else ""
    if (device := known_device(device_name)) is not None:
        return _Origin(device.name, device.sm_version, version)
    if not device_name.startswith("NVIDIA "):
        raise InputError(
            f"unknown GPU {device_name!r}: give a short name such as b200, or the full name that "
            "nvidia-smi shows"
        )
    return _Origin(device_name, sm_version=0, host_version=version)


def _driver_name(name: str) -> str:
    device = known_device(name)
    return name if device is None else device.name


def _from_cache_entry(record: Any) -> _Timing | None:
    key, entry = record
    _, runner_name, settings, shapes = _literal(key)
    if trtllm_runners.kind_of(runner_name) is None:
        return None
    dtype = _OUTPUT_DTYPE.search(settings)
    tactic, latency_ms = _literal(entry["tactic"]), entry["min_time"]
    return _timing(runner_name, shapes, tactic, latency_ms, dtype[1] if dtype else "bfloat16")


def _from_log_line(record: Any) -> _Timing | None:
    if (found := _LOG_LINE.match(record[:MAX_LITERAL_CHARS])) is None:
        raise ValueError("the line is cut short")
    if trtllm_runners.kind_of(found["runner"]) is None:
        return None
    shapes = _literal(found["shapes"].replace("torch.Size", ""))
    # The line does not give the output's type, which is bf16 in nearly every model.
    return _timing(
        found["runner"], shapes, _literal(found["tactic"]), float(found["ms"]), "bfloat16"
    )


def _timing(
    runner_name: str, shapes: Any, tactic: object, latency_ms: Any, output_dtype: str
) -> _Timing | None:
    if type(latency_ms) not in (int, float) or not 0 <= latency_ms < 1e9:
        raise ValueError("not a time")
    problem = trtllm_runners.problem_of(shapes, output_dtype)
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
        counts = {"cutlass": _cutlass_count(origin.sm_version, tactics)}
        candidates = trtllm_runners.candidates_of(
            runner_name, tactics, origin.sm_version, origin.host_version, counts
        )
        # Only the CuTe DSL runners, when they are tuned on their own, rotate their inputs.
        is_cold = trtllm_runners.kind_of(runner_name) in ("cutedsl", trtllm_runners.GROUPED)
        mode: TimingMode = "graph_cold" if is_cold else "graph_warm"
        for timing, candidate in zip(own, candidates, strict=True):
            latency_us = 1e3 * timing.latency_ms
            yield Measurement(
                origin.device_name, timing.problem, candidate, latency_us, (latency_us,), mode
            )


def _cutlass_count(sm_version: int, tactics: Sequence[object]) -> int:
    """Files do not give it. It is 0, which decodes nothing, unless only one known list fits."""
    indices = [
        each[-1] if isinstance(each, tuple) and each[:1] == ("cutlass",) else each
        for each in tactics
    ]
    highest = max((each for each in indices if isinstance(each, int)), default=0)
    fitting = [count for sm, count in CUTLASS_LISTS if sm == sm_version and count > highest]
    return fitting[0] if len(fitting) == 1 else 0
