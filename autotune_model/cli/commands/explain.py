"""``autotune-model explain``"""

import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from autotune_model.cli.caches import open_cache
from autotune_model.cli.commands import Report
from autotune_model.cli.commands.arguments import non_negative_int, positive_int
from autotune_model.cli.commands.gpu_job import (
    add_backends_argument,
    add_device_argument,
    requested_gpu,
)
from autotune_model.cli.commands.search_flags import add_search_arguments, requested_tables
from autotune_model.cli.labels import layer_label, tactic_label
from autotune_model.cli.text_table import format_table, printable
from autotune_model.cost_models.predictor import Predictor
from autotune_model.cost_models.table_schema import MAX_DIMENSION
from autotune_model.cost_models.tables import Table
from autotune_model.cost_models.timing_store import TimingStore
from autotune_model.measure.gpu import Gpu, NoRoomError
from autotune_model.measure.guarded import GuardedBench
from autotune_model.measure.replay import read_recording
from autotune_model.measure.stopwatch import Stopwatch
from autotune_model.search import Effort, Search
from autotune_model.search.explanation import Verdict, explain
from autotune_model.shapes.layer_shape import SCALE_BLOCK
from autotune_model.store.field import mark_of, marks_in
from autotune_model.store.gpu_store import Store
from autotune_model.store.winner_file import Entry, Winner, as_record, best_entries
from autotune_model.tactics import settings
from autotune_model.tactics.candidate import Candidate, TimingMode
from autotune_model.tactics.errors import InputError, TacticFailedError
from autotune_model.tactics.problem import Problem, layer_of

HEADER = ("", "tactic", "predicted us", "+/- %", "from", "limited by", "measured us", "why")
ROWS_SHOWN = 15  # With the lines around them, one screen of 24.
MAX_LISTED = 20

_PROBLEM_FLAGS = ("op", "n", "k", "dtype", "output_dtype", "groups", "form")


def add_arguments(parser: ArgumentParser) -> None:
    problem = parser.add_argument_group("the problem", "Give as much as tells it from the others.")
    problem.add_argument("--m", type=positive_int, required=True, help="tokens")
    problem.add_argument("--n", type=positive_int, help="a GEMM's output features")
    problem.add_argument("--k", type=positive_int, help="a GEMM's input features")
    problem.add_argument("--op", help="such as grouped_gemm")
    problem.add_argument("--dtype", help="of the operands")
    problem.add_argument("--output-dtype")
    problem.add_argument("--groups", type=positive_int, metavar="N", help="experts, or batches")
    problem.add_argument("--form", type=_form, metavar="WORDS", help="such as bias, or swiglu,prob")
    problem.add_argument(
        "--size", type=_size, action="append", default=[], metavar="NAME=N", help="any other size"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--sweep", type=Path, metavar="FILE", help="replay this in place of a GPU")
    add_device_argument(source)
    add_backends_argument(parser)
    parser.add_argument("--retune", action="store_true", help="search, even if a winner is saved")
    parser.add_argument("--all", action="store_true", help="show every tactic")
    add_search_arguments(parser)


def run(args: Namespace) -> Report:
    if max(args.m, args.n or 0, args.k or 0) > MAX_DIMENSION:
        raise InputError(f"a dimension is above the limit of {MAX_DIMENSION:,}")
    if args.sweep and args.backends:
        raise InputError("--backends is for a live GPU, and cannot go with --sweep")
    if args.sweep:
        return _replayed(args)
    with requested_gpu(args) as gpu:
        try:
            return _on_gpu(gpu, args)
        except (NoRoomError, TacticFailedError) as error:
            raise InputError(str(error)) from None


def _replayed(args: Namespace) -> Report:
    recording = read_recording(args.sweep)
    layer = _named_layer(recording.problems(), args)
    if layer is None:
        held = _listed(map(layer_label, recording.problems()), "; ")
        raise InputError(f"{args.sweep} has no such problem, only {held}")
    problem = replace(layer, m=args.m)
    if not (candidates := recording.candidates(problem)):
        held = _listed(str(each.m) for each in recording.problems() if layer_of(each) == layer)
        raise InputError(
            f"{args.sweep} has no M={args.m} of {layer_label(layer)}; it has M = {held}"
        )
    tables = requested_tables(args, recording.device.name)
    predictor = Predictor(recording.device, tables, recording.timing_mode)
    search = Search(predictor, args.effort, max_timings=args.max_timings)
    rows = [
        _row(each) | {"recorded_us": recording.latency_us(problem, each.candidate)}
        for each in explain(search, problem, candidates, recording.bench(problem))
    ]
    return _report(args, recording.device.name, problem, rows, ["Replayed from a recording."])


def _on_gpu(gpu: Gpu, args: Namespace) -> Report:
    """It saves no winner and no timing."""
    setup, store = gpu.setup, Store(gpu.setup)
    saved = _saved_entries(store, is_here=args.device is None)
    layer = _named_layer(saved, args) or _spelled_out(args)
    if not layer.is_gemm:
        raise InputError("give --n and --k: only a --sweep can hold an op that is no GEMM")
    if "nvfp4" in layer.dtype and layer.k % SCALE_BLOCK:
        raise InputError(f"--k is {layer.k}, but NVFP4 needs a multiple of {SCALE_BLOCK}")
    problem = replace(layer, m=args.m)
    stored = TimingStore(settings.timings_dir(), setup.device.name).tables()
    tables = [*requested_tables(args, setup.device.name)]
    tables += [] if args.tables or args.no_tables else stored
    predictor = Predictor(setup.device, tables, setup.timing_mode)
    bench = GuardedBench(gpu, problem, store.quarantine, Stopwatch())
    if (entry := None if args.retune else saved.get(problem)) is not None:
        timed_us = _stored_us(stored, problem, setup.timing_mode)
        verdicts = _saved_verdicts(entry.winner, bench.candidates, predictor, timed_us)
        notes = _about(entry)
    else:
        effort: Effort = "predict" if args.device else args.effort
        search = Search(predictor, effort, max_timings=args.max_timings)
        verdicts = explain(search, problem, bench.candidates, bench)
        if args.device:
            verdicts.sort(key=lambda each: (not each.is_chosen, each.prediction.latency_us))
            verdicts[1:] = [replace(each, why="not timed") for each in verdicts[1:]]
        notes = ["Predicted, with no GPU." if args.device else "Searched just now, and not saved."]
        if not args.retune:
            notes.append(_why_unsaved(store, problem, saved))
    return _report(args, setup.device.name, problem, list(map(_row, verdicts)), notes, entry)


def _saved_entries(store: Store, *, is_here: bool) -> dict[Problem, Entry]:
    """A backend that tells its version only on the card itself is taken to match."""
    setup = store.setup
    wanted = (setup.device.name, setup.timing_mode, setup.allowed_backends)
    entries = [
        each
        for each in open_cache(None).entries
        if (each.device_name, each.timing_mode, each.winner.allowed_backends) == wanted
        and not (store.cache.miss(each) and (is_here or each.winner.tactic[0] in setup.versions))
    ]
    return {each.winner.problem: each for each in best_entries(entries).values()}


def _about(entry: Entry) -> list[str]:
    winner = entry.winner
    latency = "" if winner.latency_us is None else f", at {winner.latency_us:.2f} us"
    among = f" among {len(marks_in(winner.field))} tactics" if winner.field else ""
    days = (time.time() - entry.saved_at_s) / 86_400
    return [
        f"The saved winner is {tactic_label(winner.tactic)}{latency}.",
        f"It was found {days:.0f} days ago{among}, with effort {winner.effort}.",
    ]


def _why_unsaved(store: Store, problem: Problem, saved: Iterable[Problem]) -> str:
    if tuned_at := sorted(each.m for each in saved if layer_of(each) == layer_of(problem)):
        return f"Winners are saved only at M = {_listed(map(str, tuned_at))}."
    return f"No saved winner applies: {store.why_missing(problem) or 'never tuned'}."


def _stored_us(
    tables: Sequence[Table], problem: Problem, mode: TimingMode
) -> dict[Candidate, float]:
    """The last timing of each tactic."""
    return {
        row.candidate: row.latency_us
        for table in tables
        for row in table.select([each[1:] == (mode, problem) for each in table.conditions])
    }


def _saved_verdicts(
    winner: Winner,
    candidates: Sequence[Candidate],
    predictor: Predictor,
    timed_us: dict[Candidate, float],
) -> list[Verdict]:
    """The winner, those that were timed, and then the rest, likeliest first."""
    us_of_mark = {mark_of(each): latency_us for each, latency_us in timed_us.items()}
    verdicts = []
    for each, prediction in zip(
        candidates, predictor.predict(winner.problem, candidates), strict=True
    ):
        measured_us, why = us_of_mark.get(mark_of(each)), "no timing is stored"
        if each.tactic == winner.tactic:
            measured_us, why = winner.latency_us, "the saved winner"
        elif winner.field and mark_of(each) not in marks_in(winner.field):
            why = "new, or failed then: the next warm-up tries it"
        elif measured_us and winner.latency_us:
            why = f"timed at {measured_us / winner.latency_us - 1:+.1%} of the winner"
        verdicts.append(Verdict(each, prediction, measured_us, each.tactic == winner.tactic, why))
    return sorted(
        verdicts,
        key=lambda it: (
            not it.is_chosen,
            not it.measured_us,
            it.measured_us or it.prediction.latency_us,
        ),
    )


def _spelled_out(args: Namespace) -> Problem:
    given = {name: getattr(args, name) for name in _PROBLEM_FLAGS}
    return Problem(
        0, sizes=tuple(args.size), **{name: it for name, it in given.items() if it is not None}
    )


def _named_layer(problems: Iterable[Problem], args: Namespace) -> Problem | None:
    """The one layer of these that fits the flags."""
    names = [name for name in _PROBLEM_FLAGS if getattr(args, name) is not None]
    fitting = [
        layer
        for layer in dict.fromkeys(map(layer_of, problems))
        if all(getattr(layer, name) == getattr(args, name) for name in names)
        and set(args.size) <= set(layer.sizes)
    ]
    if _spelled_out(args) in fitting:
        return _spelled_out(args)
    if len(fitting) > 1:
        differing = [
            name
            for name in (*_PROBLEM_FLAGS, "sizes")
            if len({getattr(each, name) for each in fitting}) > 1
        ]
        flag = "--size" if differing[0] == "sizes" else f"--{differing[0].replace('_', '-')}"
        raise InputError(f"give {flag}: {_listed(map(layer_label, fitting), '; ')}")
    return fitting[0] if fitting else None


def _report(
    args: Namespace,
    device_name: str,
    problem: Problem,
    rows: Sequence[dict[str, Any]],
    notes: Sequence[str],
    saved: Entry | None = None,
) -> Report:
    shown = [row for at, row in enumerate(rows) if args.all or at < ROWS_SHOWN or row["chosen"]]
    cells = [
        [
            "*" if row["chosen"] else "",
            f"{row['backend']} {row['sub_tactic']}",
            *(row["predicted_us"], 100 * row["uncertainty"], row["provenance"], row["limit"]),
            *(row["measured_us"], row["why"]),
        ]
        for row in shown
    ]
    title = f"{layer_label(problem)} at M={problem.m}, on {device_name}. * is the choice."
    lines = [*map(printable, (title, *notes)), "", format_table(HEADER, cells)]
    if len(rows) > len(shown):
        lines.append(f"--all shows {len(rows) - len(shown):,} more tactics.")
    data = {
        "device": device_name,
        **asdict(problem),
        "replay": bool(args.sweep),
        "saved": as_record(saved) if saved else None,
        "tactics": rows,
    }
    return Report(data, "\n".join(lines))


def _row(verdict: Verdict) -> dict[str, Any]:
    prediction = verdict.prediction
    return {
        "backend": verdict.candidate.backend,
        "sub_tactic": repr(verdict.candidate.sub_tactic),
        "parameters": dict(verdict.candidate.parameters),
        "kernels": [each.name for each in verdict.candidate.kernels],
        "predicted_us": prediction.latency_us,
        "interval_us": list(prediction.interval_us),
        "uncertainty": prediction.uncertainty,
        "provenance": prediction.provenance,
        "limit": prediction.limit,
        "measured_us": verdict.measured_us,
        "chosen": verdict.is_chosen,
        "why": verdict.why,
    }


def _form(text: str) -> tuple[str, ...]:
    return tuple(sorted(text.replace(",", " ").split()))


def _size(text: str) -> tuple[str, int]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"expected NAME=N, got {text!r}")
    return name, non_negative_int(value)


def _listed(values: Iterable[str], separator: str = ", ") -> str:
    distinct = list(dict.fromkeys(values))
    return separator.join([*distinct[:MAX_LISTED], *["..."] * (len(distinct) > MAX_LISTED)])
