"""What is expected of a GEMM's tactic before any timing: the roofline, corrected by perf tables."""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import repeat
from operator import is_
from typing import NamedTuple

import numpy as np

from autotune_model.cost_models.arrays import Bools, Floats, Ints, number_of
from autotune_model.cost_models.gemm import features, roofline
from autotune_model.cost_models.gemm.card_constants import card_constants, product_of
from autotune_model.cost_models.gemm.features import ROW
from autotune_model.cost_models.gemm.kernels import Kernels, kernels_of, operands_of
from autotune_model.cost_models.gemm.schedule import Sizes, gemm_sizes, size_columns
from autotune_model.cost_models.gemm.table_model import TableModel
from autotune_model.cost_models.learning.constants import Constants
from autotune_model.cost_models.learning.gaussian_process import Covariance, variance
from autotune_model.cost_models.learning.table_sources import (
    RESIDUAL,
    Source,
    TableSources,
    family_of,
)
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.device import Device
from autotune_model.tactics.problem import Problem

logger = logging.getLogger(__name__)

ERRATIC_ERROR = 0.25  # Of a table's own rows, from the fit to them. Sound ones leave under 0.1.
ROWS_TO_TRUST = 50  # A table of this many rows removes half of the variance, at most.
POSITION_COST = 0.03  # The log latency lost with each doubling of a tactic's rank in its library.

_KNOWN = features.rows_of(features.KNOWN)


class Family(NamedTuple):
    example: Candidate
    model: TableModel | None
    source: Source
    residual: float
    log_factors: Floats


class Listing(NamedTuple):
    """Some candidates, and all that does not depend on the problem."""

    candidates: Sequence[Candidate]
    kernels: Kernels
    fixed: Floats
    known: Floats
    factors: Floats
    tabled: list[tuple[TableModel, Ints, Ints]]  # Each table model's candidates, and their kernels.
    is_blind: Bools  # Nothing is known of it: no tile, no rank, no row in a table.


class Prior:
    """Candidates are described once, when first met, and go by a number from then on."""

    def __init__(
        self, device: Device, sources: TableSources, like: Problem, constants: Constants
    ) -> None:
        self.families: list[Family] = []
        self._device, self._sources, self._constants = device, sources, constants
        self._operands = operands_of(like)
        self._card = card_constants(device, self._operands)
        self._numbers: dict[Candidate, int] = {}
        self._problems: dict[Problem, int] = {}
        self._by_id: dict[int, int] = {}
        self._met: list[Candidate] = []  # Kept alive, so that their ids stay theirs.
        self._family_numbers: dict[Hashable, int] = {}
        self._identities: dict[Hashable, int] = {}
        self._descriptions: dict[Hashable, int] = {}
        self._first_identities: dict[int, int] = {}  # By description.
        self._ambiguous: set[int] = set()
        self._table_covariance = Covariance(constants.table_term, features.LAYOUT)
        self._columns = np.zeros((len(Kernels._fields) + len(features.FIXED), 0))
        self._labels = np.zeros((4, 0), dtype=np.int64)
        self._listing: Listing | None = None

    def listing(self, candidates: Sequence[Candidate]) -> Listing:
        last = self._listing
        if (
            last
            and len(last.candidates) == len(candidates)
            and all(map(is_, last.candidates, candidates))
        ):
            return last
        self._listing = self._listed(list(candidates))
        return self._listing

    def points(self, problems: Sequence[Problem], listing: Listing) -> Floats:
        """[feature, candidate], on one problem or each on its own. Costs are in microseconds."""
        sizes = gemm_sizes(problems[0]) if len(problems) == 1 else Sizes(*size_columns(problems))
        points = features.points_of(
            self._device, self._operands, sizes, listing.kernels, listing.fixed
        )
        points[features.COSTS] *= listing.factors
        points[_KNOWN] = listing.known
        correction, table_sd = points[ROW["correction"]], points[ROW["table_sd"]]
        correction += POSITION_COST * points[ROW["position"]]
        for names, offset in self._card.offsets.items():
            correction += offset * product_of(names, points)
        points[ROW["problem"]] = [number_of(each, self._problems) for each in problems]
        points[ROW["point"]] = points[ROW["candidate"]] + points[ROW["problem"]] * 2.0**24
        if listing.tabled:
            shares = points.copy()
            features.to_shares(shares)
            embedded = self._table_covariance.embed(shares)
            variances = variance([embedded])
            for model, own, kernels in listing.tabled:
                correction[own], table_sd[own] = model.correction(embedded, variances, own, kernels)
        return points

    def drop_tables(self) -> None:
        self.families = [self._without_tables(family.example) for family in self.families]
        self._labels[-1] = -1
        self._listing = None

    def _listed(self, candidates: Sequence[Candidate]) -> Listing:
        known = len(self._numbers)
        numbers = self._numbers_of(candidates)
        if len(self._numbers) > known:
            self._describe(list(self._numbers)[known:])
        columns = self._columns.take(numbers, axis=1)
        kernels = Kernels(*columns[: len(Kernels._fields)])
        family, identity, description, kernel = self._labels[:, numbers]
        # Tactics that are described alike differ in some way that no feature shows.
        is_ambiguous = np.zeros(len(self._descriptions), dtype=bool)
        is_ambiguous[list(self._ambiguous)] = True
        is_hidden = (is_ambiguous[description] | (kernels.has_tile == 0)) & (kernel < 0)
        residual = np.array([each.residual for each in self.families])[family]
        return Listing(
            candidates,
            kernels,
            columns[len(Kernels._fields) :],
            np.array([family, identity, numbers, residual, is_hidden]),
            np.exp([each.log_factors for each in self.families]).T[:, family],
            [
                (each.model, own, kernel[own])
                for number, each in enumerate(self.families)
                if each.model and len(own := np.flatnonzero(family == number))
            ],
            (kernels.has_tile == 0) & (kernels.list_position == 0) & (kernel < 0),
        )

    def _numbers_of(self, candidates: Sequence[Candidate]) -> Ints:
        """Runners list the same objects again and again, and hashing a whole one is slow."""
        if len(self._met) > 2 * len(self._numbers):  # This one makes new objects each time.
            self._by_id, self._met = {}, []
        numbers = np.array(list(map(self._by_id.get, map(id, candidates), repeat(-1))), np.int64)
        for index in (numbers < 0).nonzero()[0].tolist():
            self._met.append(new := candidates[index])
            numbers[index] = self._by_id[id(new)] = number_of(new, self._numbers)
        return numbers

    def _describe(self, candidates: Sequence[Candidate]) -> None:
        kernels = kernels_of(self._device, self._operands, candidates)
        fixed = features.fixed_features(Kernels(*kernels), candidates)
        self._columns = np.hstack([self._columns, np.vstack([kernels, fixed])])
        self._labels = np.hstack([self._labels, np.array(list(map(self._labelled, candidates))).T])

    def _labelled(self, candidate: Candidate) -> tuple[int, int, int, int]:
        family = number_of(family_of(candidate), self._family_numbers)
        if family == len(self.families):
            self.families.append(self._family(candidate))
        geometry, name = candidate.geometry, candidate.sub_tactic
        if geometry.tile_n is not None and geometry.list_position is not None:
            # A place in a library's list names another kernel at another shape.
            name = replace(geometry, list_position=None)
        identity = number_of((family, name), self._identities)
        description = number_of((family, geometry, candidate.parameters), self._descriptions)
        if self._first_identities.setdefault(description, identity) != identity:
            self._ambiguous.add(description)
        model = self.families[family].model
        return family, identity, description, model.kernel_of(candidate) if model else -1

    def _family(self, example: Candidate) -> Family:
        bare = self._without_tables(example)
        if (found := self._sources.most_trusted(example)) is None:
            return bare
        rows, source = found
        model = TableModel(rows, self._operands, bare.log_factors, self._table_covariance)
        if model.typical_error > ERRATIC_ERROR:
            logger.warning(
                "The perf table of %s contradicts itself, and is set aside", example.backend
            )
            return bare
        residual = max(RESIDUAL[source], (1 + len(rows.gap) / ROWS_TO_TRUST) ** -0.5)
        return Family(example, model, source, residual, model.log_factors)

    def _without_tables(self, example: Candidate) -> Family:
        factors = {**self._constants.factors, **self._card.factors}
        log_factors = np.log([factors[name] for name in roofline.COSTS])
        return Family(example, None, "roofline", RESIDUAL["roofline"], log_factors)
