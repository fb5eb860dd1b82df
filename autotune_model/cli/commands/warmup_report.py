"""A warm-up as a table and as JSON."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from autotune_model.cli.commands import Report
from autotune_model.cli.commands.evaluate import rival_curves
from autotune_model.cli.text_table import format_table, printable
from autotune_model.measure.replay import Recording, regret_percent
from autotune_model.tactics.candidate import Candidate
from autotune_model.tuning.tuner import Tuned
from autotune_model.tuning.warmup import Warmup

HEADER = ("layer", "N", "K", "M", "backend", "tactic", "us", "timings")


def warmup_report(device_name: str, warmup: Warmup, recording: Recording | None = None) -> Report:
    """With the recording that was replayed, it also gives each pick's regret, and the rivals'."""
    rows = [
        _row(layer.layer.name, tuned, recording)
        for layer in warmup.layers
        for tuned in layer.results
    ]
    errors: dict[str, str] = {}
    for each in warmup.layers:
        if each.error:  # A CSV may give several shapes one name.
            name = each.layer.name
            errors[name] = f"{errors[name]}; {each.error}" if name in errors else each.error
    summary: dict[str, Any] = {
        "problems": len(rows),
        "cached": sum(row["cached"] for row in rows),
        "predicted": sum(row["latency_us"] is None for row in rows),
        "timings": sum(len(row["timed"]) for row in rows),
        "full_sweep_timings": sum(row["candidates"] or 0 for row in rows),
        "unsaved": warmup.unsaved,
        "seconds": dict(warmup.seconds),
    }
    header: tuple[str, ...] = HEADER
    if recording is not None:
        summary["regret_percent"] = regret_percent([row["regret"] for row in rows])
        summary["curves"] = rival_curves(_only_tuned(recording, warmup))
        header += ("regret %",)
    lines = [format_table(header, map(_cells, rows)), "", *_summary_lines(device_name, summary)]
    lines += [printable(f"{name} was not tuned: {error}") for name, error in errors.items()]
    data = {
        "device": device_name,
        "replay": recording is not None,
        "problems": rows,
        "errors": errors,
        "summary": summary,
    }
    return Report(data, "\n".join(lines), exit_code=1 if errors or warmup.unsaved else 0)


def format_seconds(seconds: Mapping[str, float]) -> str:
    parts = ", ".join(f"{activity} {spent:.2f}" for activity, spent in seconds.items())
    return f"{sum(seconds.values()):.2f} s" + (f" ({parts})" if parts else "")


def format_regret(percent: Mapping[str, float]) -> str:
    return "mean {mean:.2f}%, 95th percentile {p95:.2f}%, worst {worst:.2f}%".format_map(percent)


def _only_tuned(recording: Recording, warmup: Warmup) -> Recording:
    problems = {tuned.outcome.problem for layer in warmup.layers for tuned in layer.results}
    sweep = recording.sweep
    return Recording(sweep.select([each.problem in problems for each in sweep.conditions]))


def _row(layer_name: str, tuned: Tuned, recording: Recording | None) -> dict[str, Any]:
    outcome = tuned.outcome
    row = {
        "layer": layer_name,
        **asdict(outcome.problem),
        "chosen": _label(outcome.chosen),
        "latency_us": outcome.latency_us,
        "expected_us": tuned.expected_us,
        "cached": tuned.was_cached,
        "candidates": tuned.candidate_count,
        "timed": [_label(each.candidate) for each in outcome.measurements],
        "measured_us": [each.latency_us for each in outcome.measurements],
        "predicted_us": list(outcome.predicted_us),
        "failed": [[*_label(each.candidate), each.reason] for each in outcome.failures],
    }
    if recording is not None:
        row["regret"] = recording.regret(outcome.problem, outcome.chosen)
    return row


def _label(candidate: Candidate) -> list[str]:
    return [candidate.backend, repr(candidate.sub_tactic)]


def _cells(row: Mapping[str, Any]) -> list[object]:
    spent = "saved" if row["cached"] else f"{len(row['timed'])} of {row['candidates']}"
    if row["expected_us"]:
        spent = f"predicted among {row['candidates']}"
    latency_us = row["latency_us"] or row["expected_us"]
    cells = [row["layer"], row["n"], row["k"], row["m"], *row["chosen"], latency_us, spent]
    return [*cells, 100 * row["regret"]] if "regret" in row else cells


def _summary_lines(device_name: str, summary: Mapping[str, Any]) -> Iterator[str]:
    tuned = summary["problems"] - summary["cached"] - summary["predicted"]
    yield f"{device_name}: {tuned} problems tuned, {summary['cached']} already saved."
    timings, full = summary["timings"], summary["full_sweep_timings"]
    if timings:
        yield f"Timings: {timings:,}, and {full:,} for a full sweep: {full / timings:.1f}x fewer."
    if summary["predicted"]:
        yield f"{summary['predicted']} picks were predicted, not timed, and so are not saved."
    if summary["unsaved"]:
        yield f"{summary['unsaved']} winners could not be saved: see the warnings above."
    if "regret_percent" in summary:
        yield f"Regret against the full sweep: {format_regret(summary['regret_percent'])}."
    else:
        yield f"Time: {format_seconds(summary['seconds'])}."
