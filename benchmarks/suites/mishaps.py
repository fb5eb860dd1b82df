"""How the search fares when its model, its tables or its timer is wrong. No GPU."""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, cycle, repeat
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import pyarrow as pa

from autotune_model.cost_models.tables import Table, read_table, table_from_rows
from autotune_model.measure.replay import Recording, ReplayBench
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.errors import TacticFailedError
from autotune_model.tactics.geometry import Geometry
from benchmarks.harness.held_out import (
    DATA,
    Model,
    WarmUp,
    families,
    models,
    one_line,
    score,
    stored_timings,
    warm_up,
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--sweep", type=Path, default=DATA / "h100.parquet")


def run(args: Namespace) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    rows = []
    for family, sweep in families(read_table(args.sweep)).items():
        held_out = list(models(sweep, sweep))
        for name, mishap in MISHAPS.items():
            rows.append({"family": family, "case": name, **score([*map(mishap, held_out)])})
    return rows, {f"{row['family']}: {row['case']}": one_line(row) for row in rows}


def with_column(table: Table, name: str, values: Any) -> Table:
    rows = table.rows.drop_columns([name] if name in table.rows.column_names else [])
    return table_from_rows(rows.append_column(name, pa.array(values)), "an altered table")


def inverted(table: Table) -> Table:
    """Each problem's latencies in reverse order: the fastest tactic becomes the slowest."""
    latency_us = table.latency_us.copy()
    for conditions in range(len(table.conditions)):
        rows = np.flatnonzero(table.conditions_of_row == conditions)
        rows = rows[np.argsort(latency_us[rows])]
        latency_us[rows] = latency_us[rows[::-1]]
    return with_column(table, "latency_us", latency_us)


def poisoned(table: Table) -> Table:
    """One row in ten is off by up to ten times, either way."""
    random = np.random.default_rng(0)
    octaves = random.uniform(-1, 1, len(table)) * (random.random(len(table)) < 0.1)
    return with_column(table, "latency_us", table.latency_us * 10**octaves)


def renamed(table: Table, column: str, name: str) -> Table:
    return with_column(table, column, [name] * len(table))


def partly_undecodable(table: Table) -> Table:
    """One tactic in five loses all its geometry."""
    candidates = [
        replace(each, geometry=Geometry()) if Random(repr(each.tactic)).random() < 0.2 else each
        for each in table.candidates
    ]
    return replace(table, candidates=candidates)


@dataclass(frozen=True)
class NoisyBench(ReplayBench):
    """Each timing is off by 5%, as one standard deviation."""

    random: Random = field(default_factory=lambda: Random(0))

    def __post_init__(self) -> None:
        self.random.seed(repr(self.problem))

    def measure(self, candidate: Candidate, best_us: float | None) -> Sequence[float]:
        factor = math.exp(self.random.gauss(0, 0.05))
        return [sample * factor for sample in super().measure(candidate, best_us)]


class FailingBench(ReplayBench):
    """Three in ten of the tactics fail, though never the best, which regret is judged against."""

    def measure(self, candidate: Candidate, best_us: float | None) -> Sequence[float]:
        is_best = not self.recording.regret(self.problem, candidate)
        if not is_best and Random(repr(candidate.tactic)).random() < 0.3:
            raise TacticFailedError("a planted failure")
        return super().measure(candidate, best_us)


@dataclass(frozen=True)
class ScaledBench(ReplayBench):
    """Each timing is multiplied by the next of ``factors``."""

    factors: Iterator[float]

    def measure(self, candidate: Candidate, best_us: float | None) -> Sequence[float]:
        factor = next(self.factors)
        return [sample * factor for sample in super().measure(candidate, best_us)]


def with_timer(model: Model, factors: Iterable[float]) -> WarmUp:
    return warm_up(model, partial(ScaledBench, factors=iter(factors)))


def after_slow_run(model: Model) -> WarmUp:
    """Tuned again on the idle GPU, with what a run at half the speed left in the store."""
    slow = with_timer(model, repeat(2.0))
    return warm_up(replace(model, tables=[*model.tables, stored_timings(slow)]))


def _with_tables(change: Callable[[Table], Table]) -> Callable[[Model], WarmUp]:
    return lambda model: warm_up(replace(model, tables=[change(each) for each in model.tables]))


def _with_sweep(change: Callable[[Table], Table]) -> Callable[[Model], WarmUp]:
    return lambda model: warm_up(Model(change(model.sweep), []))


def _on_unknown_gpu(model: Model) -> WarmUp:
    """It has fewer SMs and less bandwidth than the tuner is told, and there is no table."""
    recording = Recording(model.sweep)
    told = replace(recording.device, name="New GPU", sm_count=160, memory_bytes_per_s=8e12)
    return warm_up(Model(model.sweep, []), device=told)


MISHAPS: dict[str, Callable[[Model], WarmUp]] = {
    "none, with tables": warm_up,
    "inverted tables": _with_tables(inverted),
    "poisoned tables": _with_tables(poisoned),
    "tables of an unlike GPU": _with_tables(lambda table: renamed(table, "device", "NVIDIA B200")),
    "inverted tables of an older version": _with_tables(
        lambda table: renamed(inverted(table), "version", "old")
    ),
    "failing tactics": lambda model: warm_up(model, FailingBench),
    "5% noise": lambda model: warm_up(model, NoisyBench),
    "one timing in 20 three times slow": lambda model: with_timer(model, cycle([1] * 19 + [3])),
    "a clock that falls by 0.2% a timing": lambda model: with_timer(model, count(1, 0.002)),
    "a GPU shared for 40 timings in 80": lambda model: with_timer(
        model, cycle([2] * 40 + [1] * 40)
    ),
    "a GPU shared for 40 timings in 80, no tables": lambda model: with_timer(
        replace(model, tables=[]), cycle([2] * 40 + [1] * 40)
    ),
    "after a run at half the speed": after_slow_run,
    "after a run at half the speed, no tables": lambda model: after_slow_run(
        replace(model, tables=[])
    ),
    "none, no tables": _with_sweep(lambda table: table),
    "inverted roofline": _with_sweep(inverted),
    "unknown GPU": _on_unknown_gpu,
    "undecodable tactics": _with_sweep(partly_undecodable),
    "5% noise, no tables": lambda model: warm_up(Model(model.sweep, []), NoisyBench),
}
