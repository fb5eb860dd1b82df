"""A command's JSON, the plugin's summary or a cache, as checked records."""

import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from autotune_model.cli.caches import Cache, cache_in, is_host_cache, json_object, open_cache
from autotune_model.cli.labels import kind_of, layer_label
from autotune_model.cli.text_table import printable
from autotune_model.files.text import parse_json, read_text
from autotune_model.store.winner_file import best_entries
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.problem import Problem

OURS = "autotune-model"
LIBRARY_ORDER = "library's order"
MAX_LABEL_LENGTH = 200
MAX_PICKS = 20_000


@dataclass(frozen=True, slots=True)
class Timing:
    backend: str
    measured_us: float
    predicted_us: float  # Before it was measured.


@dataclass(frozen=True, slots=True)
class Tuned:
    layer: str
    m: int
    backend: str
    sub_tactic: str
    latency_us: float | None
    regret_pct: float | None = None  # Known only in a replay.
    timed: int | None = None  # A cache does not say.
    candidates: int | None = None
    timings: Sequence[Timing] = ()


@dataclass(frozen=True, slots=True, order=True)
class RegretPoint:
    timings: float  # The mean over problems.
    mean_pct: float
    worst_pct: float


@dataclass(frozen=True, slots=True)
class Audit:
    """Of one op. The fields are named as in the plugin's summary."""

    search_s: float
    sweep_s: float
    mean_regret_pct: float
    worst_regret_pct: float
    mean_noise_pct: float


@dataclass(frozen=True, slots=True)
class Op:
    name: str
    seconds: float
    left_alone: str
    tried: int | None
    tactics: int | None
    estimated_saved_s: float | None
    expected_regret_pct: float | None
    audit: Audit | None


@dataclass(frozen=True, slots=True)
class Result:
    device: str
    problems: Sequence[Tuned]
    regret: RegretPoint | None
    curves: Mapping[str, Sequence[RegretPoint]]  # Of each ranker.
    problems_in_tables: int
    seconds: Mapping[str, float]
    errors: Mapping[str, str]  # Why each of these layers was not tuned.
    cache_of: str = ""  # Whose cache it is, if it is one.
    host: str = ""  # Of the plugin's summary, as are the ops.
    ops: Sequence[Op] = ()


def read_result(path: Path) -> Result:
    """A command's JSON, or any cache that the cache commands read."""
    if path.is_dir():
        return _of_cache(open_cache(path))
    text = read_text(path)
    # Whatever has a summary is a result, though a benchmark's starts as our caches do.
    if re.match(r'\s*\{\s*"format"', text) and "summary" not in (json_object(text) or {}):
        return _of_cache(cache_in(path, text))
    data = parse_json(path, text)
    if isinstance(data, dict) and "summary" not in data and is_host_cache(data):
        return _of_cache(cache_in(path, text))
    try:
        result = _result(data)
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is not the --json of warmup or evaluate: {cause}") from error
    if not (result.problems or result.curves or result.ops):
        raise InputError(f"{path} holds no tuned problems")
    return result


def _of_cache(cache: Cache) -> Result:
    entries = best_entries(cache.entries).values()
    if len(entries) > MAX_PICKS:
        raise InputError(f"{cache.path} has more than the {MAX_PICKS:,} picks that a page can show")
    devices = sorted({entry.device_name for entry in entries})
    problems = [
        Tuned(
            _label(f"{entry.device_name}: " * (len(devices) > 1) + layer_label(winner.problem)),
            winner.problem.m,
            _label(winner.tactic[0]),
            repr(winner.tactic[1]),
            winner.latency_us,
        )
        for entry in entries
        for winner in [entry.winner]
    ]
    if not problems:
        raise InputError(f"{cache.path} holds no winners")
    problems.sort(key=lambda each: (each.layer, each.m))
    owner = cache.host.host if cache.host else OURS
    return Result(_label(", ".join(devices)), problems, None, {}, 0, {}, {}, cache_of=owner)


def _result(data: Any) -> Result:
    if not isinstance(data, dict):
        raise TypeError("it is no JSON object")
    problems = [_tuned(problem) for problem in data.get("problems", ())]
    regret = _regret(problems)
    if "host" in data:
        device, host, ops = _label(data["device"]), _label(data["host"]), map(_op, data["ops"])
        return Result(device, problems, regret, {}, 0, {}, {}, host=host, ops=list(ops))
    summary = data["summary"]
    curves = {
        _label(name): sorted(_point(point) for point in points)
        for name, points in summary.get("curves", {}).items()
    }
    if regret and not any(name.startswith(OURS) for name in curves):
        curves = {OURS: [regret], **curves}
    if regret and all(problem.candidates for problem in problems):
        tactics = statistics.fmean(problem.candidates or 0 for problem in problems)
        curves["full sweep"] = [RegretPoint(tactics, 0, 0)]  # What regret is measured from.
    return Result(
        _label(data.get("device", "")),
        problems,
        regret,
        curves,
        int(summary.get("problems_in_tables", 0)),
        {_label(name): _number(spent) for name, spent in summary.get("seconds", {}).items()},
        {_label(name): str(error) for name, error in data.get("errors", {}).items()},
    )


def _op(op: Mapping[str, Any]) -> Op:
    audit = op.get("audit")
    tried, tactics = (int(op[name]) if name in op else None for name in ("tried", "tactics"))
    saved_s, expected_pct = (
        _number(op[name], -math.inf) if name in op and not audit else None
        for name in ("estimated_saved_s", "expected_regret_pct")
    )
    return Op(
        _label(op["op"]),
        _number(op["seconds"]),
        _label(op.get("left_alone") or ""),
        tried,
        tactics,
        saved_s,
        expected_pct,
        Audit(*(_number(audit[each.name]) for each in fields(Audit))) if audit else None,
    )


def _tuned(problem: Mapping[str, Any]) -> Tuned:
    backend, sub_tactic = problem["chosen"]
    latencies = problem.get("measured_us", ()), problem.get("predicted_us", ())
    latency_us, regret = problem.get("latency_us"), problem.get("regret")
    if regret is None and problem.get("best_us"):
        regret = problem["latency_us"] / problem["best_us"] - 1
    return Tuned(
        layer=_layer(problem),
        m=int(_number(problem["m"])),
        backend=_label(backend),
        sub_tactic=str(sub_tactic),
        latency_us=None if latency_us is None else _number(latency_us),
        regret_pct=None if regret is None else 100 * _number(regret),
        timed=len(problem["timed"]),
        candidates=int(problem.get("candidates") or 0) or None,
        timings=[
            Timing(_label(tactic[0]), _number(measured_us), _number(predicted_us))
            for tactic, measured_us, predicted_us in zip(problem["timed"], *latencies, strict=False)
            if measured_us and predicted_us
        ],
    )


def _layer(row: Mapping[str, Any]) -> str:
    problem = Problem(
        m=0,
        n=int(row["n"]),
        k=int(row["k"]),
        dtype=str(row.get("dtype", "")),
        output_dtype=str(row.get("output_dtype", "")),
        op=str(row.get("op", "")),
        groups=int(row.get("groups", 1)),
        form=tuple(map(str, row.get("form", ()))),
        sizes=tuple((str(name), int(size)) for name, size in row.get("sizes", ())),
    )
    name = kind_of(problem).strip()
    if row.get("layer") and row["layer"] != problem.op:  # One op may run at several sizes.
        name = row["layer"]
    name = _label(name)
    return f"{name} {problem.n}\N{MULTIPLICATION SIGN}{problem.k}" if problem.is_gemm else name


def _regret(problems: Sequence[Tuned]) -> RegretPoint | None:
    regrets = [problem.regret_pct for problem in problems if problem.regret_pct is not None]
    if not regrets:
        return None
    timings = statistics.fmean(problem.timed or 0 for problem in problems)
    return RegretPoint(timings, statistics.fmean(regrets), max(regrets))


def _point(point: Mapping[str, Any]) -> RegretPoint:
    keys = ("timings", "mean_regret_pct", "worst_regret_pct")
    return RegretPoint(*(_number(point[key]) for key in keys))


def _number(value: Any, minimum: float = 0) -> float:
    if not isinstance(value, int | float) or not minimum <= value < math.inf:
        raise ValueError(f"{str(value)[:40]} is not a number of {minimum} or more")
    return float(value)


def _label(value: object) -> str:
    return printable(str(value))[:MAX_LABEL_LENGTH]
