"""Sweeps five Triton kernels over all their configs, as families to judge the search on. GPU."""

import logging
import math
import multiprocessing
import os
import statistics
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from random import Random
from typing import Any

import torch
from triton.errors import TritonError

from autotune_model.cost_models.tables import write_table
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.measurement import Measurement
from autotune_model.tactics.problem import Problem
from autotune_model.timing import Timer, cold_rotation
from benchmarks.triton_families.families import FAMILIES, Config, Family, Operands

logger = logging.getLogger(__name__)

LAUNCHES, SAMPLES = 4, 3
LONG_US = 150  # One launch of a longer kernel is timed well enough.
HOPELESS = 2.0  # A config this many times slower than the best so far gets one sample.
MAX_ERROR = 0.01


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--seconds", type=float, default=math.inf, help="starts no problem later")


def run(args: Namespace) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Writes triton-FAMILY.parquet for each. Later families compile while earlier ones run."""
    started_s, rows = time.monotonic(), []
    args.output.mkdir(parents=True, exist_ok=True)
    # Forked before CUDA starts, so that no worker imports torch again.
    pool = ProcessPoolExecutor(
        len(os.sched_getaffinity(0)) - 1, multiprocessing.get_context("fork")
    )
    compiling = {
        name: [pool.submit(_compile_s, name, config) for config in FAMILIES[name].configs]
        for name in args.families
    }
    timer = Timer()
    for name, futures in compiling.items():
        family, measurements = FAMILIES[name], []
        compile_s = {i: s for i, each in enumerate(futures) if (s := each.result()) is not None}
        for problem in family.problems:
            if time.monotonic() - started_s < args.seconds:
                with torch.device("cuda"):
                    operands = family.operands(problem)
                    expected = operands.reference().float()
                    for number in compile_s:
                        operands.launch(family.configs[number], *operands.cold)
                measurements += _sweep(name, problem, operands, expected, compile_s, timer)
        write_table(args.output / f"triton-{name}.parquet", measurements)
        rows.append({"family": name, "configs": len(compile_s), "timings": len(measurements)})
        logger.warning("%s after %.0f s", rows[-1], time.monotonic() - started_s)
    pool.shutdown()
    return rows, {row["family"]: row["timings"] for row in rows}


def _compile_s(name: str, config: Config) -> float | None:
    family = FAMILIES[name]
    with torch.device("meta"):
        operands = family.operands(family.problems[0])
        grid, arguments = operands.launch(config, *operands.cold)
    started_s = time.monotonic()
    try:
        family.kernel.warmup(*arguments, grid=grid, **config)
    except (TritonError, RuntimeError) as error:
        logger.warning("%s %s does not compile: %s", name, config, str(error)[-200:])
        return None
    return round(time.monotonic() - started_s, 2)


def _launch(family: Family, operands: Operands, config: Config, cold: Sequence[Any]) -> None:
    grid, arguments = operands.launch(config, *cold)
    family.kernel[grid](*arguments, **config)


def _sweep(
    name: str,
    problem: Problem,
    operands: Operands,
    expected: torch.Tensor,
    compile_s: Mapping[int, float],
    timer: Timer,
) -> Iterator[Measurement]:
    """In random order, so that a drifting clock favours no part of the space."""
    family, device_name = FAMILIES[name], torch.cuda.get_device_name()
    rotation = cold_rotation(operands.cold, LAUNCHES)
    tolerance, best_us = MAX_ERROR * float(expected.norm()), math.inf
    for number in Random(repr(problem)).sample(list(compile_s), len(compile_s)):
        config = family.configs[number]
        launches = [partial(_launch, family, operands, config, cold) for cold in rotation]
        operands.out.fill_(math.nan)
        try:
            launches[0]()
        except TritonError:  # It needs more shared memory or threads than there are.
            continue
        if not float(torch.dist(operands.out, expected)) < tolerance:
            continue
        sample = timer.sampler(launches)
        samples_us = [sample()]
        if best_us == math.inf and samples_us[0] > LONG_US:  # All of a problem are timed alike.
            rotation = rotation[:1]
            sample = timer.sampler(launches[:1])
            samples_us = [sample()]
        if samples_us[0] < HOPELESS * best_us:
            samples_us += [sample() for _ in range(SAMPLES - 1)]
        latency_us = round(statistics.median(samples_us), 3)
        best_us = min(best_us, latency_us)
        values = tuple(config.values())
        candidate = Candidate(
            "triton", values, family=name, compile_key=str(values), parameters=(*config.items(),)
        )
        yield Measurement(device_name, problem, candidate, latency_us, compile_s=compile_s[number])
