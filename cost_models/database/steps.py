"""Each mode as a list of steps. The first step that has an answer gives it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from autotune_model.cost_models.arrays import Floats, Ints
from autotune_model.cost_models.database.answers import (
    COVERAGES,
    EXTRAPOLATED,
    PROVENANCES,
    Estimate,
)
from autotune_model.cost_models.database.catalog import Catalog
from autotune_model.cost_models.database.empirical import Empirical
from autotune_model.cost_models.database.grid import Grid
from autotune_model.cost_models.database.ladder import Donor, Request, donors
from autotune_model.cost_models.database.learned import Learned, LearnedFit
from autotune_model.cost_models.database.once import Once
from autotune_model.cost_models.database.operators import (
    OPERATORS,
    PROFILES,
    Operator,
    Rates,
    Sizes,
    moe_as_gemm,
    moe_beyond_gemm_ms,
)
from autotune_model.cost_models.database.rows import rows_where
from autotune_model.cost_models.database.silicon import Silicon

MODES = ("LEARNED", "SILICON", "HYBRID", "EMPIRICAL", "SOL")


class Model(Protocol):
    """Latency in milliseconds, NaN for a miss. ``site`` is -1 for one that the grid lacks."""

    def one(self, sizes: Sizes, site: int) -> float: ...
    def many(self, sizes: Floats, site: Ints) -> Floats: ...


@dataclass(frozen=True, slots=True)
class SpeedOfLightStep:
    operator: Operator
    rates: Rates

    def one(self, sizes: Sizes) -> Estimate | None:
        return self.estimate(self.operator.speed_of_light_ms(sizes, self.rates), -1, EXTRAPOLATED)

    def many(self, sizes: Floats) -> tuple[Floats, Ints, Ints]:
        latency_ms = self.operator.speed_of_light_ms(list(sizes), self.rates)
        return latency_ms, np.full(len(latency_ms), -1), np.full(len(latency_ms), EXTRAPOLATED)

    def estimate(self, latency_ms: float, row: int, coverage: int) -> Estimate:
        return Estimate(latency_ms, "sol", COVERAGES[coverage], "sol", None)


@dataclass(frozen=True, slots=True)
class TableStep:
    grid: Grid
    model: Model
    source: str
    provenance: str
    needs_site: bool = False
    needs_row: bool = False

    def one(self, sizes: Sizes) -> Estimate | None:
        site, row, coverage = self.grid.locate_one(sizes)
        if (self.needs_site and site < 0) or (self.needs_row and row < 0):
            return None
        latency_ms = self.model.one(sizes, site)
        return self.estimate(latency_ms, row, coverage) if latency_ms >= 0 else None

    def many(self, sizes: Floats) -> tuple[Floats, Ints, Ints]:
        """Each query's latency, row and coverage."""
        site, row, coverage = self.grid.locate(sizes)
        is_served = ((site >= 0) | (not self.needs_site)) & ((row >= 0) | (not self.needs_row))
        latency_ms = np.full(len(site), np.nan)
        latency_ms[is_served] = self.model.many(sizes[:, is_served], site[is_served])
        return latency_ms, row, coverage

    def estimate(self, latency_ms: float, row: int, coverage: int) -> Estimate:
        if self.provenance != self.source:  # What is borrowed was measured of something else.
            row, coverage = -1, EXTRAPOLATED
        kernel_source = self.grid.kernel_sources[row] if row >= 0 else None
        label = self.grid.label
        return Estimate(
            latency_ms, self.provenance, COVERAGES[coverage], self.source, label, kernel_source
        )


@dataclass(frozen=True, slots=True)
class DenseStep:
    """The xop rung: a mixture of experts as one dense GEMM, and the kernels around it."""

    gemm: TableStep
    rates: Rates

    def one(self, sizes: Sizes) -> Estimate | None:
        dense = self.gemm.one(moe_as_gemm(sizes))
        around_ms = moe_beyond_gemm_ms(sizes, self.rates)
        return dense and dense._replace(latency_ms=dense.latency_ms + around_ms)

    def many(self, sizes: Floats) -> tuple[Floats, Ints, Ints]:
        latency_ms, row, coverage = self.gemm.many(np.array(moe_as_gemm(list(sizes))))
        return latency_ms + moe_beyond_gemm_ms(list(sizes), self.rates), row, coverage

    def estimate(self, latency_ms: float, row: int, coverage: int) -> Estimate:
        return self.gemm.estimate(latency_ms, row, coverage)


Step = SpeedOfLightStep | TableStep | DenseStep


class StepBuilder:
    """Grids and fits depend on their rows alone, so every mode and policy shares them."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._once = Once()

    def steps(self, request: Request, rates: Rates) -> Iterator[Step]:
        """The choice between modes, for every operator."""
        mode, needs_site = request.mode, not request.operator.interpolates_sites
        if mode == "SOL":
            yield SpeedOfLightStep(request.operator, rates)
            return
        if mode != "EMPIRICAL":
            for own in donors(self._catalog, request._replace(policy=frozenset())):
                grid = self._grid(own)
                silicon = self._once.get((Silicon, grid), partial(Silicon, grid))
                yield TableStep(grid, silicon, "silicon", "silicon", needs_site, mode == "LEARNED")
        if mode == "SILICON":
            return
        source = "learned" if mode == "LEARNED" else "empirical"
        policy = request.policy if mode == "LEARNED" else request.policy - {"xgpu"}
        for donor in donors(self._catalog, request._replace(policy=policy)):
            grid = self._grid(donor)
            provenance = max({source, *donor.rungs}, key=PROVENANCES.index)
            step = TableStep(grid, self._model(request, rates, donor, grid), source, provenance)
            if grid.operator.interpolates_sites:
                yield DenseStep(step, rates) if provenance == "xop" else step
                continue
            yield replace(step, needs_site=True)
            if "xshape" in policy:
                yield replace(step, provenance=max(provenance, "xshape", key=PROVENANCES.index))

    def _model(self, request: Request, rates: Rates, donor: Donor, grid: Grid) -> Model:
        if request.mode == "LEARNED":
            return Learned(self._once.get((LearnedFit, grid), partial(LearnedFit, grid)), rates)
        if "xprofile" not in donor.rungs:
            return Empirical(grid, rates, rates, 1.0)
        ours, theirs = (grid.operator.levels[PROFILES[d][:2]] for d in (request.dtype, donor.dtype))
        return Empirical(grid, rates, grid.rates, ours / theirs)

    def _grid(self, donor: Donor) -> Grid:
        key, labels, dtype, _ = donor

        def build() -> Grid:
            rows = rows_where(self._catalog.rows(key), {"dtype": dtype, **dict(labels)})
            rates = self._catalog.card(key.card).rates(dtype, key.backend)
            assert rates is not None, "the ladder offers only dtypes that have rates"
            label = " / ".join([*key, dtype, *(value for _, value in labels)])
            return Grid(label, OPERATORS[key.op], rows, rates)

        return self._once.get((Grid, key, labels, dtype), build)
