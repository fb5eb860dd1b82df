"""Tuning without a GPU: a recorded sweep answers the real search, and shows what it missed."""

import logging
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from autotune_model.cost_models.arrays import Floats
from autotune_model.cost_models.tables import Table, read_table
from autotune_model.cost_models.timing_store import STORED_NAME
from autotune_model.search import Outcome, Search
from autotune_model.tactics.candidate import Candidate, Tactic
from autotune_model.tactics.device import Device
from autotune_model.tactics.errors import InputError, TacticFailedError
from autotune_model.tactics.known_devices import KNOWN_DEVICES, known_device
from autotune_model.tactics.problem import Problem, layer_of
from autotune_model.tactics.setup import Setup

logger = logging.getLogger(__name__)

MOST_IN_A_SEARCH = 16  # Tactics timed for a typical problem, even with no tables.


class Recording:
    """A sweep of one GPU in one timing mode. It remembers what its benches have compiled."""

    def __init__(self, sweep: Table) -> None:
        gpus = {(each.device_name, each.timing_mode) for each in sweep.conditions}
        if len(gpus) != 1:
            found = ", ".join(f"{name} ({mode})" for name, mode in sorted(gpus)) or "no rows"
            raise InputError(f"a sweep must hold one GPU in one timing mode, but has {found}")
        self.sweep = sweep
        device_name, self.timing_mode = gpus.pop()
        self.device = recorded_device(device_name)
        versions = {each.backend: each.version for each in sweep.candidates}
        self.setup = Setup(self.device, self.timing_mode, tuple(sorted(versions)), versions)
        self.compiled: set[str] = set()
        self._rows: dict[Problem, dict[Tactic, int]] = {}
        tactics = [candidate.tactic for candidate in sweep.candidates]
        of_conditions = [self._rows.setdefault(each.problem, {}) for each in sweep.conditions]
        pairs = zip(sweep.conditions_of_row.tolist(), sweep.candidate_of_row.tolist(), strict=True)
        for row, (conditions, candidate) in enumerate(pairs):
            of_conditions[conditions].setdefault(tactics[candidate], row)

    def problems(self) -> list[Problem]:
        """Shape by shape in the file's order, each in ascending M."""
        shapes: dict[Problem, list[Problem]] = {}
        for problem in self._rows:
            shapes.setdefault(layer_of(problem), []).append(problem)
        return [problem for problems in shapes.values() for problem in sorted(problems)]

    def candidates(self, problem: Problem) -> list[Candidate]:
        """In an order of their own, since a file may be sorted by latency."""
        numbers = self.sweep.candidate_of_row[list(self._rows.get(problem, {}).values())].tolist()
        texts, candidates = self.sweep.sub_tactic_texts, self.sweep.candidates
        numbers.sort(key=lambda number: (candidates[number].backend, texts[number]))
        return [candidates[number] for number in numbers]

    def bench(self, problem: Problem) -> "ReplayBench":
        return ReplayBench(self, problem)

    def prepare_quantizer(self, dtype_name: str) -> None:
        """A recording quantises nothing."""

    def close(self) -> None:
        """It holds nothing that needs freeing."""

    def row(self, problem: Problem, candidate: Candidate) -> int:
        try:
            return self._rows[problem][candidate.tactic]
        except KeyError:
            raise TacticFailedError(f"{candidate.tactic} was not recorded for {problem}") from None

    def latency_us(self, problem: Problem, candidate: Candidate) -> float:
        return float(self.sweep.latency_us[self.row(problem, candidate)])

    def best_us(self, problem: Problem) -> float:
        return self._best_us[problem]

    def sweep_us(self, problem: Problem) -> float:
        """One launch of every tactic."""
        return float(self._latencies_us(problem).sum())

    def is_search_log(self) -> bool:
        """Whether it holds only the few tactics that a search or a host chose to time.

        An unmarked log shows by its layers: few tactics, whose number and names vary with M.
        """
        by_layer = defaultdict(list)
        for problem, rows in self._rows.items():
            by_layer[layer_of(problem)].append(set(rows))
        return (
            self.sweep.is_search_log or statistics.fmean(map(_is_sparse, by_layer.values())) > 0.5
        )

    def regret(self, problem: Problem, candidate: Candidate) -> float:
        return self.latency_us(problem, candidate) / self.best_us(problem) - 1

    @cached_property
    def _best_us(self) -> dict[Problem, float]:
        return {problem: float(self._latencies_us(problem).min()) for problem in self._rows}

    def _latencies_us(self, problem: Problem) -> Floats:
        return self.sweep.latency_us[list(self._rows[problem].values())]

    def label(self, problem: Problem, candidate: Candidate) -> tuple[str, str]:
        """The tactic as the file spells it."""
        number = self.sweep.candidate_of_row[self.row(problem, candidate)]
        return candidate.backend, self.sweep.sub_tactic_texts[number]


@dataclass(frozen=True)
class ReplayBench:
    recording: Recording
    problem: Problem

    def is_compiled(self, candidate: Candidate) -> bool:
        return candidate.compile_key is None or candidate.compile_key in self.recording.compiled

    def compile_ahead(self, candidates: Sequence[Candidate]) -> None:
        """A recording has nothing to wait for."""

    def measure(self, candidate: Candidate, best_us: float | None) -> Sequence[float]:
        recorded = self.recording.sweep.measurement(self.recording.row(self.problem, candidate))
        self.prepare(candidate)
        samples = recorded.samples_us
        # The latency column is the truth; samples add only its spread.
        if samples and None not in samples and statistics.median(samples) == recorded.latency_us:
            return samples
        return (recorded.latency_us,)

    def check(self, candidate: Candidate) -> bool:
        """Only tactics that matched the reference are recorded."""
        self.prepare(candidate)
        return True

    def prepare(self, candidate: Candidate) -> None:
        self.recording.row(self.problem, candidate)
        if candidate.compile_key is not None:
            self.recording.compiled.add(candidate.compile_key)


def _is_sparse(tactics_at_each_m: Sequence[set[Tactic]]) -> bool:
    counts = list(map(len, tactics_at_each_m))
    typical = statistics.median(counts)
    shared = len(set.intersection(*tactics_at_each_m))
    is_uneven = min(counts) <= 2 and max(counts) > 2 * min(counts) and 2 * shared <= typical
    return typical == 1 or (is_uneven and typical <= MOST_IN_A_SEARCH)


def read_recording(path: Path) -> Recording:
    sweep = read_table(path)
    if STORED_NAME.fullmatch(Path(path).name):  # Version 0.1.0 left its logs unmarked.
        sweep = replace(sweep, is_search_log=True)
    try:
        return Recording(sweep)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def recorded_device(name: str) -> Device:
    """A table holds only a GPU's name. For an unknown one, timings must correct a stand-in."""
    device = known_device(name)
    if device is None:
        device = replace(KNOWN_DEVICES[0], name=name)
        logger.warning("%r is unknown; starting from the facts of %s", name, KNOWN_DEVICES[0].name)
    return device


def replay(recording: Recording, search: Search) -> list[Outcome]:
    """Tune every problem of the recording, as one warm-up."""
    return [
        search.tune(problem, recording.candidates(problem), recording.bench(problem))
        for problem in recording.problems()
    ]


def regret_percent(regrets: Sequence[float]) -> dict[str, float]:
    percent = 100 * np.asarray(regrets)
    return {
        "mean": float(percent.mean()),
        "p95": float(np.percentile(percent, 95)),
        "worst": float(percent.max()),
    }
