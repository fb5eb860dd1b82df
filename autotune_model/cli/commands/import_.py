"""``autotune-model import``: TensorRT-LLM's cache files and logs, as perf-table rows."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path

from autotune_model.cli.commands import Report
from autotune_model.cli.text_table import printable
from autotune_model.cost_models.tables import table_of, write_table
from autotune_model.cost_models.timing_store import MAX_STORED_ROWS, add_new_rows
from autotune_model.hosts.trtllm.files import read_trtllm_file
from autotune_model.tactics import settings
from autotune_model.tactics.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "files",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="a TLLM_AUTOTUNER_CACHE_PATH file, or a log with 'Profiled runner' lines",
    )
    parser.add_argument(
        "--device", metavar="GPU", help="where a log was written: b200, or as nvidia-smi names it"
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="TABLE.parquet",
        help="write a perf table, instead of adding to the timings that later warm-ups learn from",
    )


def run(args: Namespace) -> Report:
    files = [read_trtllm_file(path, args.device) for path in args.files]
    measurements = [each for file in files for each in file.measurements]
    other_ops = sum(file.other_ops for file in files)
    unreadable = [place for file in files for place in file.unreadable]
    skipped = f"{other_ops} records of other ops or with no time"
    if unreadable:
        skipped += f", and {len(unreadable)} that are damaged (first: {unreadable[0]})"
    if not measurements:
        raise InputError(f"found no NVFP4 timings, only {skipped}")
    devices = Counter(each.device_name for each in measurements)
    if args.output:
        if args.output.exists() and any(map(args.output.samefile, args.files)):
            raise InputError(f"--output would overwrite {args.output}, which is being read")
        if args.output.is_dir():
            raise InputError(f"--output: {args.output} is a folder; name a file")
        if not args.output.parent.is_dir():
            raise InputError(f"--output: there is no folder {args.output.parent}")
        write_table(args.output, measurements)
    elif max(devices.values()) > MAX_STORED_ROWS:
        raise InputError(
            f"{max(devices.values()):,} timings are more than the {MAX_STORED_ROWS:,} that are "
            "stored for a GPU: give --output to keep them as a table"
        )
    else:
        add_new_rows(settings.timings_dir(), [(table_of(measurements), None)])
    destination = args.output or settings.timings_dir()
    data = {
        "rows": len(measurements),
        "problems": len({each.problem for each in measurements}),
        "devices": dict(devices),
        "other_ops": other_ops,
        "unreadable": unreadable,
        "output": str(destination),
    }
    text = (
        f"Wrote {data['rows']} timings of {data['problems']} problems on {', '.join(devices)} "
        f"to {destination}. Skipped {skipped}."
    )
    return Report(data, printable(text))
