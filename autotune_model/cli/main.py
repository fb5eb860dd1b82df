"""The ``autotune-model`` command: parses flags, runs one subcommand, and prints its report."""

import argparse
import importlib
import json
import keyword
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, NoReturn

from autotune_model import __version__
from autotune_model.cli.commands import Report
from autotune_model.cli.text_table import printable
from autotune_model.tactics.errors import InputError

COMMANDS = {
    "demo": "tune Llama 3.1 8B on this GPU, or replay a recording where there is none",
    "shapes": "list a model's GEMM shapes",
    "warmup": "tune a model's GEMMs and save the winners",
    "cache": "list, compare, merge, export or prune saved winners",
    "coverage": "say whether a cache covers a model",
    "audit": "check saved winners against a full sweep",
    "collect": "time every tactic into a perf table",
    "compile": "build kernels ahead of time, with no GPU",
    "evaluate": "replay a recorded sweep through the search",
    "explain": "show why one problem has the winner that it has",
    "estimate": "look up a GEMM's latency in published perf tables",
    "report": "draw a warm-up, an evaluation or a cache as one HTML page",
    "trtllm-cache": "fill TensorRT-LLM's autotuner cache for a model, without its weights",
    "import": "turn a host's tuning results into a perf table",
    "doctor": "show which backends and hosts work here",
}

# The extra that installs each optional library.
EXTRAS = {
    "torch": "kernels",  # With only the runtime, nothing can be compiled.
    "tvm_ffi": "runtime",
    "nvmath": "runtime",
    "cutlass": "kernels",
    "transformers": "models",
    "huggingface_hub": "hub",
    "matplotlib": "report",
    "yaml": "tables",
}

BAD_INPUT = 2  # The same exit code as argparse's.


class _Parser(argparse.ArgumentParser):
    """Takes the common flags before or after any subcommand, and fails in one line."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        # With a default, a subcommand's parser would overwrite what its parent had read.
        flag: dict[str, Any] = {"action": "store_true", "default": argparse.SUPPRESS}
        self.add_argument("--json", help="print the result as one JSON value", **flag)
        self.add_argument("-v", "--verbose", help="log details, and show tracebacks", **flag)

    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"{self.prog}: error: {printable(message)} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    args = None
    try:
        args = parse_arguments(sys.argv[1:] if argv is None else argv)
        logging.basicConfig(format="%(message)s")
        logging.getLogger("autotune_model").setLevel("DEBUG" if args.verbose else "INFO")
        # A library that prints must not break the one JSON value on standard output.
        with redirect_stdout(sys.stderr), _unwinding_on_sigterm():
            report: Report = args.run(args)
        output = json.dumps(report.data, allow_nan=False) if args.json else report.text
        if output and report.data is not None:  # Of many ranks, only the first reports.
            encoding = sys.stdout.encoding or "utf-8"
            print(output.encode(encoding, "backslashreplace").decode(encoding), flush=True)
        return report.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Otherwise Python reports the closed pipe again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (InputError, OSError, ModuleNotFoundError, MemoryError) as error:
        if args and args.verbose:
            raise
        print(f"autotune-model: error: {printable(_cause(error))}", file=sys.stderr)
        return BAD_INPUT


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="autotune-model",
        description="Picks the fastest kernel for each NVFP4 GEMM of a model.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    chosen = next((word for word in words if not word.startswith("-")), None)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        # Importing only the chosen command keeps the others' libraries out of its start-up.
        if name == chosen:
            module_name = f"{name}_" if keyword.iskeyword(name) else name.replace("-", "_")
            module = importlib.import_module(f"autotune_model.cli.commands.{module_name}")
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    return parser.parse_args(words, argparse.Namespace(json=False, verbose=False))


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """As on Ctrl-C, finished work is then saved, and drafts and workers go."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _cause(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory: the input is too large for this machine"
    if isinstance(error, ModuleNotFoundError) and error.name in EXTRAS:
        return f"this needs {error.name}: pip install 'autotune-model[{EXTRAS[error.name]}]'"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).splitlines())
