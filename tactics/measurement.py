"""One timing of one tactic: a row of a perf table."""

from dataclasses import dataclass

from autotune_model.tactics.candidate import Candidate, TimingMode
from autotune_model.tactics.problem import Problem


@dataclass(frozen=True, slots=True)
class Measurement:
    device_name: str
    problem: Problem
    candidate: Candidate
    latency_us: float
    samples_us: tuple[float, ...] = ()
    timing_mode: TimingMode = "graph_cold"
    compile_s: float = 0.0  # Paid once for each compile key.
