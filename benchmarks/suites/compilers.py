"""Cold triton.autotune and max-autotune, with the plugin and without. Needs a GPU.

Every run is a process of its own, with empty caches. The stock tuners, which mostly use one core,
start together. Ours use many, so they take turns meanwhile.
"""

import json
import os
import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

WORKLOADS = (
    *("triton_matmul", "inductor_gemms", "liger_dyt"),
    *("inductor_model", "inductor_flex", "inductor_exhaustive"),
)
# The stock tuner would take hours on the first, so the second stands beside it.
STOCK_STAND_INS = {"inductor_exhaustive": "inductor_gemms"}
CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "AUTOTUNE_MODEL_CACHE_DIR")

LAST_ROW_S = 2  # For a run that is cut short to say how far it came.

Row = dict[str, Any]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--limit-s", type=float, default=600, help="then all runs are cut short")


def run(args: Namespace) -> tuple[list[Row], dict[str, Any]]:
    stock = dict.fromkeys(STOCK_STAND_INS.get(each, each) for each in args.workloads)
    deadline_s = time.monotonic() + args.limit_s
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        rivals = [_start(each, "stock", Path(folder)) for each in stock]
        ours = [_start(each, "ours", Path(folder)) for each in args.workloads]
        for process in ours + rivals:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=max(deadline_s - time.monotonic(), 0))
        for process in ours + rivals:
            process.terminate()
        time.sleep(LAST_ROW_S)
        lines = [line for path in Path(folder).glob("*.jsonl") for line in path.open()]
    rows = [json.loads(line) for line in lines if line.startswith("{")]
    by_stock = {(row["workload"], row["size"]): row for row in rows if row["tuner"] == "stock"}
    summary = {}
    for row in (each for each in rows if each["tuner"] == "ours"):
        rival = by_stock.get((STOCK_STAND_INS.get(row["workload"], row["workload"]), row["size"]))
        summary[f"{row['workload']}, {row['size']}"] = _compared(row, rival or {})
    return [{**row, "timed_us": json.dumps(row.get("timed_us"))} for row in rows], summary


def _start(workload: str, tuner: str, folder: Path) -> subprocess.Popen[bytes]:
    own = folder / f"{workload}-{tuner}"
    variables = {name: str(own / name) for name in CACHES}
    variables |= {"TLLM_AUTOTUNE_MODEL": "0", "AUTOTUNE_MODEL_HOSTS": "triton,inductor"}
    command = [sys.executable, "-m", "benchmarks.harness.cold_compile", workload, tuner, folder]
    with own.with_suffix(".jsonl").open("wb") as rows:
        turn = subprocess.PIPE if tuner == "ours" else subprocess.DEVNULL
        return subprocess.Popen(command, stdin=turn, stdout=rows, env=os.environ | variables)


def _compared(ours: Row, stock: Row) -> Row:
    figures = {
        f"{side} {name}": round(row[name], 4)
        for name in ("seconds", "timings", "is_cut_short", "latency_us", "mean_magnitude")
        for side, row in (("our", ours), ("stock", stock))
        if name in row
    }
    if (swept_us := stock.get("timed_us")) and "chosen" in ours:
        figures["timed"] = f"{len(ours['timed_us'])} of {len(swept_us)} that work"
        regret = swept_us[ours["chosen"]] / min(swept_us.values()) - 1
        figures["regret_pct, by the stock sweep"] = round(100 * regret, 2)
    return figures
