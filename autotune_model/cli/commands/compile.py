"""Compile the kernels of a GPU architecture ahead of time. No GPU is needed."""

import argparse
import os
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path

from tqdm import tqdm

from autotune_model.cli.commands import Report
from autotune_model.cli.commands.arguments import (
    OUTPUT_DTYPES,
    add_expert_form_argument,
    positive_int,
    requested_forms,
)
from autotune_model.runners.compile.kernel_cache import KernelCache
from autotune_model.runners.compile.kernel_spec import KernelSpec
from autotune_model.tactics import settings
from autotune_model.tactics.errors import InputError, TacticFailedError
from autotune_model.tactics.problem import Problem

ARCHITECTURES = ("sm_90a", "sm_100a", "sm_103a", "sm_107a", "sm_120a", "sm_121a")
ACTIVATIONS = {"16bit": "w4a16_nvfp4", "nvfp4": "nvfp4"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", required=True, choices=ARCHITECTURES, help="sm_90a is Hopper")
    parser.add_argument(
        "--output",
        type=Path,
        metavar="DIR",
        help="a folder for AUTOTUNE_MODEL_KERNEL_DIR to name (default: your own kernel cache)",
    )
    parser.add_argument("--backends", metavar="A,B", help="only these backends (default: all)")
    parser.add_argument(
        "--output-dtype",
        action="append",
        choices=OUTPUT_DTYPES,
        help="of the GEMM; may be repeated (default: bfloat16)",
    )
    parser.add_argument(
        "--activations",
        action="append",
        choices=ACTIVATIONS,
        help="may be repeated (default: both)",
    )
    add_expert_form_argument(parser)
    parser.add_argument("--jobs", type=positive_int, help="worker processes (default: one a core)")


def run(args: argparse.Namespace) -> Report:
    wanted = _wanted_kernels(args.arch, args.backends, _layers(args))
    jobs = args.jobs or len(os.sched_getaffinity(0))
    cache = KernelCache(args.output or settings.kernels_dir(), max_workers=jobs)
    missing = sum(not cache.is_compiled(spec) for spec in wanted)
    if missing and not cache.can_compile:
        raise InputError(f"Cannot compile: {cache.why_no_compiler}")
    results = {spec: cache.compile(spec) for spec in wanted}
    kernels, failures = [], []
    for spec, result in tqdm(results.items(), desc=f"Compiling {args.arch}", unit="kernel"):
        try:
            kernels.append({**wanted[spec], "path": str(result.result())})
        except TacticFailedError as error:
            failures.append({**wanted[spec], "error": str(error)})
    size_mb = sum(Path(str(kernel["path"])).stat().st_size for kernel in kernels) / 1e6
    lines = [
        f"{len(kernels)} kernels for {args.arch} ({missing - len(failures)} new, {size_mb:.1f} MB) "
        f"are in {cache.folder}"
    ]
    if failures:
        lines.append(f"{len(failures)} failed. The first: {failures[0]['error']}")
    data = {"arch": args.arch, "kernels": kernels, "failures": failures}
    return Report(data, "\n".join(lines), exit_code=1 if failures else 0)


def _layers(args: argparse.Namespace) -> Iterator[Problem]:
    """One of each kind that is asked for. Kernels do not depend on sizes."""
    dtypes = [ACTIVATIONS[name] for name in args.activations or ACTIVATIONS]
    for dtype, output_dtype in product(dtypes, args.output_dtype or ["bfloat16"]):
        yield Problem(0, dtype=dtype, output_dtype=output_dtype)
        yield from (form.problem(0, 0, 0, output_dtype, 1, dtype) for form in requested_forms(args))


def _wanted_kernels(
    arch: str, backends: str | None, layers: Iterable[Problem]
) -> dict[KernelSpec, dict[str, str]]:
    """Each kernel once, with the backend and the sub-tactic, as text, of one of its users."""
    from autotune_model.runners.fp8 import fp8_kernels
    from autotune_model.runners.quantize import quantize_kernel
    from autotune_model.runners.routing import routing_kernels
    from autotune_model.runners.unified import UnifiedRunner

    runner = UnifiedRunner(allowed_backends=backends)
    wanted: dict[KernelSpec, dict[str, str]] = {}
    for layer in layers:
        for (backend, sub_tactic), spec in runner.all_kernels(arch, layer):
            wanted.setdefault(spec, {"backend": backend, "sub_tactic": repr(sub_tactic)})
    if not wanted:
        raise InputError(f"No kernels of {', '.join(runner.allowed_backends)} run on {arch}")
    for dtype in OUTPUT_DTYPES:
        wanted[quantize_kernel(arch, dtype)] = {"backend": "quantize", "sub_tactic": repr(dtype)}
    for spec in routing_kernels(arch).values():
        wanted[spec] = {"backend": "routing", "sub_tactic": repr(spec.parameters)}
    for spec in fp8_kernels(arch):
        wanted[spec] = {"backend": "fp8", "sub_tactic": repr(spec.parameters[0])}
    return wanted
