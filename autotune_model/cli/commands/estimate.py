"""``estimate``: an operator's latency from perf tables, for one query or a CSV of them."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autotune_model.cli.commands import Report
from autotune_model.cli.commands.arguments import non_negative_int
from autotune_model.cli.text_table import format_table, printable
from autotune_model.cost_models.database import Estimate, Estimator, MissError, PerfDatabase
from autotune_model.cost_models.database.estimator import checked_sizes, operator_named
from autotune_model.cost_models.database.operators import OPERATORS
from autotune_model.files.csv_rows import Row, read_rows
from autotune_model.tactics.errors import InputError

logger = logging.getLogger(__name__)

# Each is a flag and a CSV column. A flag stands in for a column that is absent or empty.
_CHOICES = {
    "system": "the card, such as b200_sxm, gb300 or rtx_5090",
    "dtype": "the operands' type (default: nvfp4)",
    "op": "gemm (default) or moe",
    "backend": "whose tables: trtllm (default), sglang, vllm or autotune-model",
    "version": "the backend's version (default: the newest)",
    "mode": "LEARNED (default), SILICON, HYBRID, EMPIRICAL or SOL",
    "transfer_policy": "off, conservative, balanced, aggressive (default), or rungs between commas",
    "distribution": "of tokens over experts (default: balanced)",
    "kernel_source": "use only the rows with this label",
}
_SIZES = [name for operator in OPERATORS.values() for name in operator.columns]

Query = tuple[Estimator, tuple[int, ...]]
Answer = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "queries", nargs="?", type=Path, metavar="QUERIES.csv", help="columns named like the flags"
    )
    parser.add_argument(
        "--tables",
        action="append",
        type=Path,
        metavar="PATH",
        help="a systems folder, a parquet table or a folder of them, in place of those installed",
    )
    for name, meaning in _CHOICES.items():
        parser.add_argument(_flag(name), metavar="NAME", help=meaning)
    for operator in OPERATORS.values():
        group = parser.add_argument_group(f"sizes of --op {operator.name}")
        for name in operator.columns:
            default = f"default: {operator.defaults[name]}" if name in operator.defaults else None
            group.add_argument(_flag(name), type=non_negative_int, metavar="N", help=default)


def run(args: argparse.Namespace) -> Report:
    database = PerfDatabase(args.tables)
    flags = {name: str(v) for name in (*_CHOICES, *_SIZES) if (v := vars(args)[name]) is not None}
    operator = operator_named(args.op or "gemm")
    needed = [n for n in ("system", *operator.columns) if n not in {*flags, *operator.defaults}]
    if args.queries is None:
        if needed:
            raise InputError(f"give a CSV of queries, or {', '.join(map(_flag, needed))}")
        return _answer_flags(database, flags)
    rows = read_rows(args.queries, needed or operator.columns[:1], (*_CHOICES, *_SIZES))
    answers = _answer_rows(database, rows, flags)
    if failures := sum("error" in answer for answer in answers):
        logger.warning("%d of %d rows have no answer", failures, len(answers))
    return Report(answers, "" if args.json else _table(rows, answers))


def _answer_flags(database: PerfDatabase, flags: dict[str, str]) -> Report:
    try:
        estimator, sizes = _query(database, Row("flags", {}, ","), flags, {})
        answer = _answer(estimator.one(*sizes))
    except MissError as miss:
        raise InputError(f"{type(miss).__name__}: {miss}") from None
    winner = answer["winning_backend"]
    lines = [
        f"{answer['latency_ms'] * 1000:.2f} us ({answer['provenance']}, {answer['coverage']})",
        answer["table"] and f"from {answer['table']}",
        winner and f"won by {winner}",
    ]
    return Report(answer, "\n".join(map(printable, filter(None, lines))))


def _answer_rows(
    database: PerfDatabase, rows: Sequence[Row], flags: dict[str, str]
) -> list[Answer]:
    """Rows that differ only in their sizes go through the database as one batch."""
    answers: dict[int, Answer] = {}
    batches: dict[Estimator, dict[int, tuple[int, ...]]] = {}
    estimators: dict[tuple[str, ...], Estimator] = {}
    for index, row in enumerate(rows):
        try:
            estimator, sizes = _query(database, row, flags, estimators)
            batches.setdefault(estimator, {})[index] = sizes
        except (InputError, MissError) as error:
            answers[index] = _failure(error)
    for estimator, batch in batches.items():
        try:
            estimates = estimator.many(list(batch.values()))
        except InputError as error:
            answers |= dict.fromkeys(batch, _failure(error))
            continue
        for position, index in enumerate(batch):
            try:
                answers[index] = _answer(estimates[position])
            except MissError as miss:
                answers[index] = _failure(miss)
    return [answers[index] for index in range(len(rows))]


def _query(
    database: PerfDatabase, row: Row, flags: dict[str, str], seen: dict[tuple[str, ...], Estimator]
) -> Query:
    row.text("system", flags.get("system"))  # The one choice that has no default.
    choices = tuple(row.text(name, flags.get(name, "")) for name in _CHOICES)
    if choices not in seen:
        given = {name: text for name, text in zip(_CHOICES, choices, strict=True) if text}
        seen[choices] = database.estimator(**given)
    operator = seen[choices].request.operator
    sizes = [
        row.integer(name, int(flags[name]) if name in flags else operator.defaults.get(name))
        for name in operator.columns
    ]
    return seen[choices], checked_sizes(operator.columns, sizes)


def _answer(estimate: Estimate) -> Answer:
    return {**estimate._asdict(), "winning_backend": estimate.winning_backend}


def _failure(error: Exception) -> Answer:
    return {"error": type(error).__name__, "message": str(error)}


def _table(rows: Sequence[Row], answers: Sequence[Answer]) -> str:
    shown = [name for name in ("system", "dtype", "mode", *_SIZES) if name in rows[0].cells]
    lines = []
    for row, answer in zip(rows, answers, strict=True):
        if "error" in answer:
            result = [None, None, None, f"{answer['error']}: {answer['message']}"]
        else:
            result = [answer["latency_ms"] * 1000, answer["provenance"], answer["coverage"], ""]
        lines.append([*(row.cells.get(name, "")[:48] for name in shown), *result])
    return format_table([*shown, "latency_us", "provenance", "coverage", "error"], lines)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
