"""``autotune-model trtllm-cache``: fills TensorRT-LLM's autotuner cache with no weights loaded."""

import importlib
import shutil
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from autotune_model.cli.commands import Report
from autotune_model.cli.commands.arguments import add_model_arguments, token_count
from autotune_model.cli.text_table import printable
from autotune_model.files.atomic import write_file
from autotune_model.hosts import plugin
from autotune_model.hosts.trtllm.files import cache_sections
from autotune_model.search import EFFORTS
from autotune_model.shapes import load_shapes
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.problem import Problem

HOST_DEFAULT_BACKENDS = "cutlass,cublaslt,cuda_core"


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="the file that TLLM_AUTOTUNER_CACHE_PATH will name; entries already in it are kept",
    )
    parser.add_argument(
        "--max-tokens",
        type=token_count,
        default=8192,
        metavar="N",
        help="the server's max_num_tokens (default: 8192)",
    )
    parser.add_argument(
        "--backends",
        default=HOST_DEFAULT_BACKENDS,
        metavar="NAMES",
        help="the server's allowed_backends, in the same order (default: %(default)s)",
    )
    parser.add_argument("--output-dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--effort", choices=EFFORTS, default="default")


def run(args: Namespace) -> Report:
    # The host rewrites its file in place, so it is given a copy.
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "cache.json")
        if args.output.exists():
            shutil.copyfile(args.output, draft)
        report = _fill(draft, args)
        write_file(args.output, draft.read_bytes())
    return report


def _fill(draft: Path, args: Namespace) -> Report:
    shapes = load_shapes(args.model, args.tp, args.ep, host="trtllm")
    dense = list(dict.fromkeys((shape.n, shape.k) for shape in shapes if shape.experts is None))
    # The host serves M from the bucket at or below it, and never looks up any other size.
    top_bucket = 1 << args.max_tokens.bit_length() - 1
    problems = [Problem(top_bucket, n, k, output_dtype=args.output_dtype) for n, k in dense]
    autotuner = _import_host()
    cache = autotuner.AutoTuner.get().profiling_cache
    sections = cache_sections(args.output, cache.device_name) if args.output.exists() else set()
    args.output.parent.mkdir(parents=True, exist_ok=True)
    plugin.install(args.effort)
    try:
        with autotuner.autotune(cache_path=str(draft)):
            for problem in problems:
                _call_op(problem, args.backends)
    finally:
        plugin.uninstall()
    entries = dict(cache.cache)
    # The 1.2 line refuses a file that lacks a section for each rank.
    for rank in range(1, max(args.tp, args.ep)):
        if f"rank_{rank}" in sections:  # Saving would overwrite what that rank tuned for itself.
            cache.load_cache(str(draft), rank)
            cache.cache = entries | cache.cache
        else:
            cache.cache = dict(entries)
        cache.save_cache(str(draft), rank)
    left = [shape.layer for shape in shapes if shape.experts is not None]
    data = {"output": str(args.output), "entries": len(entries), "layers_left": left}
    text = f"{args.output} has {len(entries)} entries, for {len(dense)} shapes."
    if left:
        text += f" The server will tune the expert layers itself: {', '.join(left)}."
    return Report(data, printable(text))


def _import_host() -> Any:
    try:
        importlib.import_module("tensorrt_llm._torch.custom_ops")
    except ImportError as error:
        raise InputError(f"this needs TensorRT-LLM, which cannot be imported: {error}") from error
    return importlib.import_module("tensorrt_llm._torch.autotuner")


def _call_op(problem: Problem, backends: str) -> None:
    import torch

    from autotune_model.runners.nvfp4 import random_operands

    operands = random_operands(problem, "cuda")[:5]
    try:
        torch.ops.trtllm.nvfp4_gemm(
            *operands, getattr(torch, problem.output_dtype), allowed_backends=backends
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(f"TensorRT-LLM refused N={problem.n}, K={problem.k}: {error}") from error
