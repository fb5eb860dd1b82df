"""What is expected of a tactic before any timing: the roofline, corrected by perf tables."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from autotune_model.cost_models.arrays import Bools, Floats, Ints, number_of, rows_at, stacked
from autotune_model.cost_models.gemm import roofline
from autotune_model.cost_models.gemm.features import Points, points_of
from autotune_model.cost_models.learning.table_model import TableModel
from autotune_model.cost_models.learning.table_sources import Source, TableSources, family_of
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.device import Device

# The share of the roofline's error that is taken to remain after each kind of table.
DOUBT: dict[Source, float] = {
    "table": 0.15,
    "other GPU": 0.3,
    "other timing mode": 0.4,
    "other version": 0.5,
    "roofline": 1.0,
}
ROWS_TO_TRUST = 50  # A table of this many rows removes half of the variance, at most.
TABLE_ERROR_SHARE = 0.6  # Of a fit's uncertainty. The covariance's other terms hold the rest.
CONTENDER_GAP = 0.2  # Further behind in log latency, a kernel's own rows are not worth fitting.

# The log latency lost with each doubling of a tactic's rank in its library's own order.
POSITION_COST = 0.03
# How far a tactic may differ for reasons that its geometry does not show.
LIBRARY_SD = 0.04  # It has a tile, but the library may pick one of several kernels for that.
OPAQUE_SD = 0.06  # It has no tile.
TWIN_SD = 0.1  # Another tactic has the very same geometry.


class Family(NamedTuple):
    example: Candidate
    model: TableModel | None
    source: Source
    doubt: float


class Expectations(NamedTuple):
    """One row for each tactic on a problem. Latencies are logarithms."""

    costs_us: Floats  # With the factors that the tables gave.
    place: Floats
    position: Floats
    wave_waste: Floats
    family: Ints
    identity: Ints  # Equal for the same kernel, as far as that can be known.
    correction: Floats
    table_sd: Floats
    hidden_sd: Floats
    doubt: Floats
    size_row: Floats
    number: Ints
    is_blind: Bools  # Nothing is known of it: no tile, no rank, no row in a table.


class _Entries(NamedTuple):
    geometry: Floats
    family: Ints
    identity: Ints
    look: Ints  # Equal for equal geometry in one family.
    kernel: Ints  # In the family's table model.
    has_tile: Bools
    has_position: Bools


class Prior:
    """Candidates are described once, when first met, and go by a number from then on."""

    def __init__(self, device: Device, sources: TableSources) -> None:
        self.families: list[Family] = []
        self._device, self._sources = device, sources
        self._numbers: dict[Candidate, int] = {}
        self._last_met: dict[Hashable, tuple[Candidate, int]] = {}
        self._family_numbers: dict[Hashable, int] = {}
        self._identities: dict[Hashable, int] = {}
        self._looks: dict[Hashable, int] = {}
        self._identities_of_look: dict[int, set[int]] = defaultdict(set)
        self._entries = self._described([])
        self._has_twins = np.zeros(0, dtype=bool)

    @property
    def doubts(self) -> Floats:
        return np.array([family.doubt for family in self.families])

    def numbers(self, candidates: Sequence[Candidate]) -> Ints:
        known = len(self._numbers)
        numbers = np.array([self._number(each) for each in candidates], dtype=np.int64)
        if len(self._numbers) > known:
            self._entries = stacked(self._entries, self._described(list(self._numbers)[known:]))
            self._has_twins = np.array([len(i) > 1 for i in self._identities_of_look.values()])
        return numbers

    def expect_of_rivals(self, size_rows: Floats, numbers: Ints) -> Expectations:
        """All the candidates on each problem in turn."""
        if (problems := len(size_rows)) > 1:
            size_rows, numbers = size_rows.repeat(len(numbers), axis=0), np.tile(numbers, problems)
        return self.expect(size_rows, numbers, contests=problems)

    def expect(self, size_rows: Floats, numbers: Ints, contests: int = 0) -> Expectations:
        """The rows may be ``contests`` equal runs of rivals, whose losers get less care."""
        entries = rows_at(self._entries, numbers)
        points = points_of(self._device, size_rows, entries.geometry)
        correction, variance = self._corrections(points, entries, contests)
        hidden_sd = np.where(entries.has_tile, entries.has_position * LIBRARY_SD, OPAQUE_SD)
        is_new_twin = self._has_twins[entries.look] & (entries.kernel < 0)
        return Expectations(
            *points,
            entries.family,
            entries.identity,
            correction,
            TABLE_ERROR_SHARE * np.sqrt(variance),
            np.where(is_new_twin, TWIN_SD, hidden_sd),
            self.doubts[entries.family],
            np.broadcast_to(size_rows, (len(numbers), size_rows.shape[1])),
            numbers,
            ~entries.has_tile & ~entries.has_position & (entries.kernel < 0),
        )

    def drop_tables(self) -> None:
        self.families = [_without_tables(family.example) for family in self.families]
        self._entries.kernel[:] = -1

    def _number(self, candidate: Candidate) -> int:
        """Runners list the same objects again and again, and hashing a whole one is slow."""
        met = self._last_met.get(candidate.sub_tactic)
        if met is None or met[0] is not candidate:
            met = candidate, number_of(candidate, self._numbers)
            self._last_met[candidate.sub_tactic] = met
        return met[1]

    def _corrections(
        self, points: Points, entries: _Entries, contests: int
    ) -> tuple[Floats, Floats]:
        """Their means and variances. It also applies the tables' factors to the points' costs."""
        # Where the tile is known too, the roofline already explains part of the order.
        correction = POSITION_COST * points.position / (1 + entries.has_tile)
        variance = np.zeros(len(correction))
        estimates = [
            (family.model, rows, family.model.estimate(rows_at(points, rows)))
            for number, family in enumerate(self.families)
            if family.model and len(rows := np.flatnonzero(entries.family == number))
        ]
        is_contender = np.ones(len(correction), dtype=bool)
        if contests and estimates:
            expected = np.full(len(correction), np.inf)
            for _, rows, estimate in estimates:
                expected[rows] = estimate.roofline + estimate.correction
            best = expected.reshape(contests, -1).min(axis=1).repeat(len(expected) // contests)
            is_contender = expected <= best + CONTENDER_GAP
        for model, rows, estimate in estimates:
            model.refine(estimate, entries.kernel[rows], is_contender[rows])
            correction[rows], variance[rows] = estimate.correction, estimate.variance
            points.costs_us[rows] *= np.exp(model.log_factors)
        return correction, variance

    def _described(self, candidates: Sequence[Candidate]) -> _Entries:
        labels = np.array([self._labels(each) for each in candidates], dtype=np.int64).reshape(
            -1, 4
        )
        models = [self.families[family].model for family in labels[:, 0]]
        geometries = [
            model.geometry_of(each) if model else each.geometry
            for model, each in zip(models, candidates, strict=True)
        ]
        return _Entries(
            roofline.geometry_rows(geometries),
            *(labels[:, 0], labels[:, 1], labels[:, 2], labels[:, 3]),
            np.array([each.tile_n is not None for each in geometries], dtype=bool),
            np.array([each.list_position is not None for each in geometries], dtype=bool),
        )

    def _labels(self, candidate: Candidate) -> tuple[int, int, int, int]:
        family = number_of(family_of(candidate), self._family_numbers)
        if family == len(self.families):
            self.families.append(self._family(candidate))
        geometry, name = candidate.geometry, candidate.sub_tactic
        if geometry.tile_n is not None and geometry.list_position is not None:
            # A place in a library's list names another kernel at another shape.
            name = replace(geometry, list_position=None)
        identity = number_of((family, name), self._identities)
        look = number_of((family, geometry), self._looks)
        self._identities_of_look[look].add(identity)
        model = self.families[family].model
        return family, identity, look, model.kernel_of(candidate) if model else -1

    def _family(self, example: Candidate) -> Family:
        if (found := self._sources.most_trusted(example)) is None:
            return _without_tables(example)
        rows, source = found
        doubt = max(DOUBT[source], (1 + len(rows.gap) / ROWS_TO_TRUST) ** -0.5)
        return Family(example, TableModel(rows), source, doubt)


def _without_tables(example: Candidate) -> Family:
    return Family(example, None, "roofline", DOUBT["roofline"])
