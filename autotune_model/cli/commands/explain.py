"""``autotune-model explain``"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from autotune_model.cli.commands import Report
from autotune_model.cli.commands.arguments import positive_int
from autotune_model.cli.commands.gpu_job import add_backends_argument, worker_gpu
from autotune_model.cli.commands.search_flags import add_search_arguments, requested_tables
from autotune_model.cli.text_table import format_table, printable
from autotune_model.cost_models.predictor import Predictor
from autotune_model.cost_models.table_schema import MAX_DIMENSION
from autotune_model.cost_models.timing_store import TimingStore
from autotune_model.measure.gpu import NoRoomError
from autotune_model.measure.guarded import GuardedBench
from autotune_model.measure.replay import Recording, read_recording
from autotune_model.measure.stopwatch import Stopwatch
from autotune_model.search import Search
from autotune_model.search.explanation import Verdict, explain
from autotune_model.store.gpu_store import Store
from autotune_model.tactics import settings
from autotune_model.tactics.errors import InputError, TacticFailedError
from autotune_model.tactics.problem import Problem, sizes_of

HEADER = ("", "tactic", "predicted us", "+/- %", "from", "limited by", "measured us", "why")


def add_arguments(parser: ArgumentParser) -> None:
    for flag, meaning in (("--m", "tokens"), ("--n", "output features"), ("--k", "input features")):
        parser.add_argument(flag, type=positive_int, required=True, help=meaning)
    parser.add_argument(
        "--sweep", type=Path, metavar="FILE", help="replay this in place of the GPU"
    )
    add_backends_argument(parser)
    parser.add_argument(
        "--dtype", help="the operands' type, if the sweep has several at this shape"
    )
    add_search_arguments(parser)


def run(args: Namespace) -> Report:
    if max(args.m, args.n, args.k) > MAX_DIMENSION:
        raise InputError(f"a dimension is above the limit of {MAX_DIMENSION:,}")
    if args.sweep and args.backends:
        raise InputError("--backends is for a live GPU, and cannot go with --sweep")
    device_name, problem, rows = _replayed(args) if args.sweep else _live(args)
    data = {"device": device_name, **asdict(problem), "replay": bool(args.sweep), "tactics": rows}
    cells = [
        [
            "*" if row["chosen"] else "",
            f"{row['backend']} {row['sub_tactic']}",
            *(row["predicted_us"], 100 * row["uncertainty"], row["provenance"], row["limit"]),
            *(row["measured_us"], row["why"]),
        ]
        for row in rows
    ]
    how = "replayed from a recording of" if args.sweep else "timed on"
    title = printable(f"{problem.dtype} {sizes_of(problem)}, {how} {device_name}. * is the choice.")
    return Report(data, f"{title}\n\n{format_table(HEADER, cells)}")


def _replayed(args: Namespace) -> tuple[str, Problem, list[dict[str, Any]]]:
    recording = read_recording(args.sweep)
    problem = _recorded_problem(recording, args)
    tables = requested_tables(args, recording.device.name)
    predictor = Predictor(recording.device, tables, recording.timing_mode)
    search = Search(predictor, args.effort, max_timings=args.max_timings)
    verdicts = explain(search, problem, recording.candidates(problem), recording.bench(problem))
    rows = [
        _row(each) | {"recorded_us": recording.latency_us(problem, each.candidate)}
        for each in verdicts
    ]
    return recording.device.name, problem, rows


def _recorded_problem(recording: Recording, args: Namespace) -> Problem:
    asked = Problem(args.m, args.n, args.k)
    of_layer = [
        each
        for each in recording.problems()
        if (each.n, each.k) == (asked.n, asked.k) and args.dtype in (None, each.dtype)
    ]
    matches = [each for each in of_layer if each.m == asked.m]
    if len({each.dtype for each in matches}) > 1:
        raise InputError(f"give --dtype: {_listed([each.dtype for each in matches])}")
    if not matches:
        hint = f"; it has M = {_listed([each.m for each in of_layer])}" if of_layer else ""
        raise InputError(
            f"{args.sweep} has no {args.dtype or 'problem'} of {sizes_of(asked)}{hint}"
        )
    return matches[0]


def _live(args: Namespace) -> tuple[str, Problem, list[dict[str, Any]]]:
    """It saves no winner and no timing."""
    problem = Problem(args.m, args.n, args.k, args.dtype or "nvfp4")
    with worker_gpu(0, args.backends) as gpu:
        setup = gpu.setup
        tables = list(requested_tables(args, setup.device.name))
        if not (args.tables or args.no_tables):
            tables += TimingStore(settings.timings_dir(), setup.device.name).tables()
        predictor = Predictor(setup.device, tables, setup.timing_mode)
        search = Search(predictor, args.effort, max_timings=args.max_timings)
        try:
            bench = GuardedBench(gpu, problem, Store(setup).quarantine, Stopwatch())
            verdicts = explain(search, problem, bench.candidates, bench)
        except (NoRoomError, TacticFailedError) as error:
            raise InputError(str(error)) from None
    return setup.device.name, problem, [_row(each) for each in verdicts]


def _row(verdict: Verdict) -> dict[str, Any]:
    prediction = verdict.prediction
    return {
        "backend": verdict.candidate.backend,
        "sub_tactic": repr(verdict.candidate.sub_tactic),
        "predicted_us": prediction.latency_us,
        "interval_us": list(prediction.interval_us),
        "uncertainty": prediction.uncertainty,
        "provenance": prediction.provenance,
        "limit": prediction.limit,
        "measured_us": verdict.measured_us,
        "chosen": verdict.is_chosen,
        "why": verdict.why,
    }


def _listed(values: Sequence[object]) -> str:
    return ", ".join(dict.fromkeys(map(str, values)))
