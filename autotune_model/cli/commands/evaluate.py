"""``autotune-model evaluate``"""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autotune_model.cli.commands import Report
from autotune_model.cli.commands.search_flags import add_search_arguments, requested_tables
from autotune_model.cli.report.result import LIBRARY_ORDER
from autotune_model.cli.text_table import format_table, printable
from autotune_model.cost_models.predictor import Predictor
from autotune_model.cost_models.tables import Table
from autotune_model.measure import scoring as evaluation
from autotune_model.measure.replay import Recording, read_recording, replay
from autotune_model.search import Search
from autotune_model.tactics.errors import InputError

RIVALS = {LIBRARY_ORDER: evaluation.library_order, "random order": evaluation.random_order}
HEADER = ("dtype", "tokens", "regret %: mean", "p95", "worst")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("sweep", type=Path, metavar="SWEEP.parquet", help="every tactic's timing")
    add_search_arguments(parser)


def run(args: Namespace) -> Report:
    recording = read_recording(args.sweep)
    if recording.is_search_log():
        raise InputError(
            f"{args.sweep} holds only the few timings that a search chose, so it cannot show what "
            "a search misses; `autotune-model collect` records a full sweep"
        )
    tables = requested_tables(args, recording.device.name)
    predictor = Predictor(recording.device, tables, recording.timing_mode)
    started_s = time.perf_counter()
    outcomes = replay(recording, Search(predictor, args.effort, max_timings=args.max_timings))
    deciding_s = time.perf_counter() - started_s

    summary = evaluation.summarize(recording, outcomes) | {
        "by_dtype": {
            dtype: evaluation.summarize(
                recording, [o for o in outcomes if o.problem.dtype == dtype]
            )
            for dtype in dict.fromkeys(outcome.problem.dtype for outcome in outcomes)
        },
        "problems_in_tables": _problems_in(tables, recording),
        "curves": rival_curves(recording),
        "seconds": {"deciding": deciding_s},
    }
    problems = [evaluation.problem_row(recording, outcome) for outcome in outcomes]
    data = {"device": recording.device.name, "problems": problems, "summary": summary}
    return Report(data, _text(recording.device.name, summary))


def rival_curves(recording: Recording) -> dict[str, list[dict[str, float]]]:
    curves = {name: evaluation.shortlist_curve([recording], rank) for name, rank in RIVALS.items()}
    return {name: points for name, points in curves.items() if points}


def _problems_in(tables: Sequence[Table], recording: Recording) -> int:
    tabled = {each for table in tables for each in table.conditions}
    return len(tabled.intersection(recording.sweep.conditions))


def _text(device_name: str, summary: dict[str, Any]) -> str:
    regrets = [
        [dtype, tokens, *percent.values()]
        for dtype, each in summary["by_dtype"].items()
        for tokens, percent in {
            "all": each["regret_percent"],
            **each["regret_percent_by_tokens"],
        }.items()
    ]
    lines = [
        f"Replayed {summary['problems']:,} problems recorded on {printable(device_name)}.",
        "",
        format_table(HEADER, regrets),
        "",
        "{timings:,} timings ({timings_per_problem:.1f} a problem) against {full_sweep_timings:,} "
        "for the full sweep: {kernel_time_percent:.1f}% of its kernel time. "
        "{tactics_compiled} tactics compiled.".format_map(summary),
    ]
    if summary["prediction"]:
        lines.append(
            "Predictions were off by {median_error_percent:.1f}% at the median, and "
            "{inside_90_percent_interval:.0f}% of timings fell in the 90% interval.".format_map(
                summary["prediction"]
            )
        )
    if count := summary["problems_in_tables"]:
        lines.append(
            f"The tables hold {count:,} of these very problems, which flatters the result."
        )
    return "\n".join(lines)
