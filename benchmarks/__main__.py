"""Runs one suite, prints its summary, and saves its rows beside the hardware and versions.

A suite is a module of ``suites`` with ``add_arguments(parser)`` and
``run(args) -> (rows, summary)``.
"""

import argparse
import ast
import importlib
import json
import sys
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness.environment import describe_environment

FOLDER = Path(__file__).parent
FORMAT_VERSION = 1


def main() -> None:
    args = _parser().parse_args()
    started_at = datetime.now(timezone.utc).isoformat(timespec="seconds")
    rows, summary = args.run(args)
    print(json.dumps(summary, indent=2, default=_plain), flush=True)
    record = {
        "format": FORMAT_VERSION,
        "suite": args.suite,
        "arguments": sys.argv[1:],
        "started_at": started_at,
        "environment": describe_environment(),
        "summary": summary,
    }
    _save(args.output / args.suite, record, rows)


def _suites() -> dict[str, str]:
    """Each suite's summary line. They are parsed, not imported, since some need a GPU."""
    suites = {}
    for path in sorted(FOLDER.glob("suites/*.py")):
        module = ast.parse(path.read_bytes())
        functions = {node.name for node in module.body if isinstance(node, ast.FunctionDef)}
        if {"add_arguments", "run"} <= functions:
            suites[path.stem] = (ast.get_docstring(module) or "").partition("\n")[0]
    return suites


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    subparsers = parser.add_subparsers(dest="suite", metavar="SUITE", required=True)
    for name, summary in _suites().items():
        subparser = subparsers.add_parser(name, help=summary.replace("%", "%%"))
        if sys.argv[1:2] == [name]:
            suite = importlib.import_module(f"benchmarks.suites.{name}")
            subparser.add_argument(
                "--output",
                type=Path,
                default=FOLDER / "results",
                metavar="DIR",
                help=f"where {name}.json and {name}.parquet go (default: benchmarks/results)",
            )
            suite.add_arguments(subparser)
            subparser.set_defaults(run=suite.run)
    return parser


def _save(stem: Path, record: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    # JSON first: it takes any rows, so a column of mixed types cannot lose a long run.
    stem.with_suffix(".json").write_text(json.dumps({**record, "rows": rows}, default=_plain))
    names = dict.fromkeys(name for row in rows for name in row)
    table = pa.table(
        {name: [row.get(name) for row in rows] for name in names},
        metadata={"benchmark": json.dumps(record, default=_plain)},
    )
    pq.write_table(table, stem.with_suffix(".parquet"))
    print(f"Wrote {stem}.json and {stem}.parquet", file=sys.stderr)


def _plain(value: Any) -> object:
    """What JSON holds in place of a numpy value or a path."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


if __name__ == "__main__":
    main()
