"""Which rows of the perf tables speak for a family of kernels, and how far they can be trusted."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from autotune_model.cost_models.arrays import Floats, Ints, numbered
from autotune_model.tactics.candidate import Candidate, TimingMode
from autotune_model.tactics.device import Device
from autotune_model.tactics.known_devices import known_device
from autotune_model.tactics.problem import Problem

if TYPE_CHECKING:
    from autotune_model.cost_models.tables import Table

Source = Literal["table", "other timing mode", "other version", "other GPU", "roofline"]
# "measured": this very tactic was timed on this problem. "timings": others of its family were.
Provenance = Literal["measured", "timings"] | Source

# The share of the roofline's error that is taken to remain after each kind of table.
RESIDUAL: dict[Source, float] = {
    "table": 0.2,
    "other GPU": 0.3,
    "other timing mode": 0.4,
    "other version": 0.5,
    "roofline": 1.0,
}
# A problem with fewer rows than this was searched, not swept: its losers are missing.
SWEPT_ROWS, SWEPT_ROWS_IN_SEARCH_LOG = 4, 24
AMPLE_ROWS = 400


class TableRows(NamedTuple):
    """Timings of one family on one GPU."""

    device: Device
    problems: Sequence[Problem]
    candidates: Sequence[Candidate]
    problem_of_row: Ints
    candidate_of_row: Ints
    log_latency: Floats
    gap: Floats  # Log latency above the best of the same problem.
    age: Ints  # How many times a problem was tuned after this row's was.


class _Origin(NamedTuple):
    device_name: str
    timing_mode: TimingMode
    is_swept: bool
    backend: str
    family: str
    version: str


class _Part(NamedTuple):
    table: "Table"
    rows: Ints
    gap: Floats
    age: Ints


class TableSources:
    """The tables' rows for problems of one operator and operand type, sorted by origin."""

    def __init__(
        self, tables: Sequence["Table"], device: Device, timing_mode: TimingMode, like: Problem
    ) -> None:
        self._device, self._timing_mode = device, timing_mode
        self._parts: dict[_Origin, list[_Part]] = defaultdict(list)
        for table in tables:
            self._add(table, like)

    def searched(self, like: Candidate) -> TableRows | None:
        """What earlier warm-ups timed of this candidate's family, as it is now, on this GPU."""
        origin = self._own_origin(like)
        return self._joined(origin) if origin in self._parts else None

    def most_trusted(self, like: Candidate) -> tuple[TableRows, Source] | None:
        """The best of the other rows of this candidate's family."""
        own = self._own_origin(like)
        usable = [
            origin
            for origin in self._parts
            if (origin.backend, origin.family) == (own.backend, own.family) and origin != own
        ]
        if not usable:
            return None
        origin = min(usable, key=lambda origin: self._distance(origin, own))
        return self._joined(origin), _source(origin, own)

    def _own_origin(self, like: Candidate) -> _Origin:
        return _Origin(self._device.name, self._timing_mode, False, *family_of(like))

    def _distance(self, origin: _Origin, own: _Origin) -> tuple[float, ...]:
        device = self._device_of(origin)
        return (
            device.sm_version != self._device.sm_version,
            # A few rows from nearby teach less than a whole table from further off.
            sum(len(part.rows) for part in self._parts[origin]) < AMPLE_ROWS,
            not origin.is_swept,
            origin.version != own.version,
            origin.device_name != own.device_name,
            origin.timing_mode != own.timing_mode,
            abs(math.log(device.memory_bytes_per_s / self._device.memory_bytes_per_s)),
        )

    def _device_of(self, origin: _Origin) -> Device:
        if origin.device_name == self._device.name:
            return self._device
        return known_device(origin.device_name) or self._device

    def _add(self, table: "Table", like: Problem) -> None:
        is_alike = [(p.op, p.dtype) == (like.op, like.dtype) for _, _, p in table.conditions]
        if not any(is_alike):
            return
        rows = np.flatnonzero(np.array(is_alike)[table.conditions_of_row])
        conditions_of_row, latency_us = table.conditions_of_row[rows], table.latency_us[rows]
        best_us = np.full(len(is_alike), np.inf)
        np.minimum.at(best_us, conditions_of_row, latency_us)
        gap = np.log(latency_us / best_us[conditions_of_row])
        # The rows of one tuning lie together.
        tuning = np.cumsum(np.diff(conditions_of_row, prepend=-1) != 0)
        age = tuning[-1] - tuning

        least = SWEPT_ROWS_IN_SEARCH_LOG if table.is_search_log else SWEPT_ROWS
        is_swept = (np.bincount(table.conditions_of_row) >= least).tolist()
        conditions, condition = numbered(
            (each.device_name, each.timing_mode, swept)
            for each, swept in zip(table.conditions, is_swept, strict=True)
        )
        families, family = numbered(map(family_of, table.candidates))
        part = condition[conditions_of_row] * len(families) + family[table.candidate_of_row[rows]]
        order = np.argsort(part, kind="stable")
        for kept in np.split(order, np.flatnonzero(np.diff(part[order])) + 1):
            of_conditions, of_families = divmod(int(part[kept[0]]), len(families))
            origin = _Origin(*conditions[of_conditions], *families[of_families])
            self._parts[origin].append(_Part(table, rows[kept], gap[kept], age[kept]))

    def _joined(self, origin: _Origin) -> TableRows:
        problems: list[Problem] = []
        candidates: list[Candidate] = []
        columns = []
        for table, rows, gap, age in self._parts[origin]:
            used, renumbered = np.unique(table.candidate_of_row[rows], return_inverse=True)
            problem_of_row = table.conditions_of_row[rows] + len(problems)
            log_latency = np.log(table.latency_us[rows])
            columns.append((problem_of_row, renumbered + len(candidates), log_latency, gap, age))
            problems += [each.problem for each in table.conditions]
            candidates += [table.candidates[number] for number in used]
        joined = map(np.concatenate, zip(*columns, strict=True))
        return TableRows(self._device_of(origin), problems, candidates, *joined)


def family_of(candidate: Candidate) -> tuple[str, str, str]:
    return candidate.backend, candidate.family, candidate.version


def _source(origin: _Origin, own: _Origin) -> Source:
    if origin.version != own.version:
        return "other version"
    if origin.device_name != own.device_name:
        return "other GPU"
    return "table" if origin.timing_mode == own.timing_mode else "other timing mode"
