"""Start-to-finish time and peak memory of everything that runs without a GPU."""

import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autotune_model.cli.commands.arguments import positive_int
from benchmarks.harness.startup_inputs import write_inputs

COMMANDS = [
    "--help",
    "shapes llama.json --tp 8",
    "shapes deepseek.json --tp 8 --ep 8",
    "shapes shapes-500.csv",
    "shapes shapes-5000.csv",
    "estimate queries-1.csv",
    "estimate queries-10000.csv",
    "cache list winners-100",
    "cache list winners-10000",
    "cache diff winners-10000 winners-10000",
    "cache merge winners-10000",
    "cache export exported.jsonl",
    "cache prune",
    "doctor",
    "demo --replay",
    "evaluate small.parquet",
    "evaluate large.parquet --no-tables",
    "explain --sweep large.parquet --m 16 --n 4096 --k 4096 --dtype bfloat16",
    "report evaluation.json",
    "import server-4.log --device b200 --output imported.parquet",
    "import server-100.log --device b200 --output imported.parquet",
]

# A child's getrusage() would count the memory of this process too.
_SAVE_STATUS = (
    "import atexit; "
    "atexit.register(lambda: open('status', 'w').write(open('/proc/self/status').read()))"
)
_TIME_CALL = (
    "import time; {setup}; wall, cpu = time.perf_counter(), time.process_time(); {call}; "
    "print(time.perf_counter() - wall, time.process_time() - cpu)"
)
_OPEN_CACHE = (
    "from pathlib import Path; from autotune_model.store.winners import WinnerCache; "
    "cache = WinnerCache(Path('winners-{}'), 'H100', 'graph_cold', dict(cutedsl='1'))"
)
_IMPORT_TABLES = "from pathlib import Path; from autotune_model.cost_models.tables import *"
# What to call it, what to do first, and what to time.
CALLS = [
    ("import autotune_model", "pass", "import autotune_model"),
    ("import autotune_model.ops, after torch", "import torch", "import autotune_model.ops"),
    *(
        (f"load {count:,} winners", _OPEN_CACHE.format(count), "assert cache.load().winners")
        for count in (100, 10_000, 100_000)
    ),
    ("load the shipped tables", _IMPORT_TABLES, "shipped_tables()"),
    *(
        (f"load {rows:,} table rows", _IMPORT_TABLES, f"read_table(Path('rows-{rows}.parquet'))")
        for rows in (100_000, 1_000_000)
    ),
]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--repeats", type=positive_int, default=5, help="(default: 5)")


def run(args: Namespace) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder)
        _, evaluation = _measure(_command("evaluate large.parquet --json"), folder)
        (folder / "evaluation.json").write_text(evaluation)
        for _ in range(args.repeats):
            shutil.rmtree(folder / "cache", ignore_errors=True)
            rows.append({"case": "an empty Python program", **_measure("pass", folder)[0]})
            rows += [{"case": words, **_measure(_command(words), folder)[0]} for words in COMMANDS]
            for case, setup, call in CALLS:
                figures, output = _measure(_TIME_CALL.format(setup=setup, call=call), folder)
                seconds, cpu_seconds = map(float, output.split())
                rows.append(
                    {"case": case, **figures, "seconds": seconds, "cpu_seconds": cpu_seconds}
                )
    cases = dict.fromkeys(row["case"] for row in rows)
    return rows, {case: _medians([row for row in rows if row["case"] == case]) for case in cases}


def _command(words: str) -> str:
    return f"import sys; from autotune_model.cli.main import main; sys.exit(main({words.split()}))"


def _measure(code: str, folder: Path) -> tuple[dict[str, float], str]:
    """The time and peak memory of a new interpreter, and what it printed."""
    command = [sys.executable, "-c", f"{_SAVE_STATUS}; {code}"]
    environment = os.environ | {"AUTOTUNE_MODEL_CACHE_DIR": str(folder / "cache")}
    start_s, start_cpu_s = time.perf_counter(), _children_cpu_s()
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    figures = {
        "seconds": time.perf_counter() - start_s,
        "cpu_seconds": _children_cpu_s() - start_cpu_s,
    }
    if result.returncode:
        raise RuntimeError(f"{code} failed: {result.stderr}")
    peak_kib = (folder / "status").read_text().partition("VmHWM:")[2].split()[0]
    return {**figures, "peak_mib": int(peak_kib) / 1024}, result.stdout


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _medians(rows: Sequence[dict[str, Any]]) -> dict[str, float]:
    names = ("seconds", "cpu_seconds", "peak_mib")
    return {name: round(statistics.median(row[name] for row in rows), 3) for name in names}
