"""Runs the search over a compiler's configs, and keeps the session's summary and audit."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from autotune_model.hosts.audit_row import audit_row
from autotune_model.hosts.configs import ConfigBench
from autotune_model.hosts.session import Session, effort_named
from autotune_model.search import Search
from autotune_model.search.rounds import fitting
from autotune_model.tactics import settings
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.device import Device
from autotune_model.tactics.errors import TacticFailedError
from autotune_model.tactics.problem import Problem


def search_of(session: Session, device: Device) -> Search:
    return session.search(device, "eager", effort_named(settings.host_switch()), False)


def search_configs(
    session: Session,
    device: Device,
    problem: Problem,
    bench: ConfigBench,
    host_time_us: Callable[[int], float],
    left_out: Sequence[Candidate] = (),
    estimate_sweep_s: Callable[[], float] = lambda: 0.0,
) -> dict[int, float]:
    """The latency of each config that was tried, or nothing if all failed.

    ``left_out`` are the configs that a shortlist cut. An audit times them after the bench's own.
    """
    problem = as_device_allows(problem, device)
    every = [*bench.candidates, *left_out]
    began_s, count = time.perf_counter(), len(every)
    search = search_of(session, device)
    try:
        trial, _ = search.run_trial(problem, bench.candidates, bench)
    except TacticFailedError:
        return {}
    latency_us, search_s = dict(bench.latency_us), time.perf_counter() - began_s
    winner = min(latency_us, key=latency_us.__getitem__)
    summary = session.ops[problem.op]
    summary.problems += 1
    summary.seconds += search_s
    summary.search_s += search_s
    summary.tactics += count
    summary.tried += len(latency_us)
    summary.timings += bench.timings
    summary.compiles += bench.compiles
    summary.estimated_sweep_s += max(search_s * count / len(latency_us), estimate_sweep_s())
    belief = search.predictor.belief(problem, every) if left_out else trial.belief
    gains = belief.expected_gains(winner)
    if problem.is_gemm:
        gains *= fitting(device, problem, every)
    gains[list(latency_us)] = 0
    summary.expected_regrets.append(float(gains.max()))
    if not session.is_auditing:
        return latency_us
    began_s = time.perf_counter()
    swept_us = {position: host_time_us(position) for position in range(count)}
    sweep_s = time.perf_counter() - began_s
    summary.seconds += sweep_s
    best = min(swept_us, key=swept_us.__getitem__)
    if swept_us[winner] < math.inf:
        noise = abs(host_time_us(best) / swept_us[best] - 1)
        timed = [position for position, us in latency_us.items() if us < math.inf]
        row = audit_row(problem, dict(enumerate(every)), timed, winner, swept_us, noise, sweep_s)
        summary.audits.append(row)
    return swept_us


def gpu_or_cpu(index: int | None) -> Device:
    """A GPU that we cannot describe has no peak rates, and so no roofline."""
    if index is None:
        return Device("CPU", 0, 0, 0, 0, 0.0, 0.0)
    import torch

    from autotune_model.runners.live_device import live_device

    with suppress(ImportError):  # The driver's bindings come with torch only from 2.10 on.
        if torch.version.cuda:
            return live_device(index)
    return Device(torch.cuda.get_device_name(index), 0, 0, 0, 0, 0.0, 0.0)


def as_device_allows(problem: Problem, device: Device) -> Problem:
    """Without peak rates, a GEMM is an op like any other."""
    if device.fp16_flops or not problem.is_gemm:
        return problem
    return replace(problem, n=0, k=0, sizes=(("N", problem.n), ("K", problem.k), *problem.sizes))
