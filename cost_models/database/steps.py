"""The kinds of step that a query goes through. The first that has an answer gives it."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from autotune_model.cost_models.arrays import Floats, Ints
from autotune_model.cost_models.database.answers import (
    COVERAGES,
    EXTRAPOLATED,
    Estimate,
)
from autotune_model.cost_models.database.grid import Grid
from autotune_model.cost_models.database.operators import (
    Operator,
    Rates,
    Sizes,
    moe_as_gemm,
    moe_beyond_gemm_ms,
)
from autotune_model.cost_models.database.selection import suits_low_latency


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
    is_low_latency: bool = False  # The rows are of a kernel that serves only some queries.

    def one(self, sizes: Sizes) -> Estimate | None:
        if self.is_low_latency and not suits_low_latency(sizes):
            return None
        site, row, coverage = self.grid.locate_one(sizes)
        if (self.needs_site and site < 0) or (self.needs_row and row < 0):
            return None
        latency_ms = self.model.one(sizes, site)
        return self.estimate(latency_ms, row, coverage) if latency_ms >= 0 else None

    def many(self, sizes: Floats) -> tuple[Floats, Ints, Ints]:
        """Each query's latency, row and coverage."""
        site, row, coverage = self.grid.locate(sizes)
        is_served = ((site >= 0) | (not self.needs_site)) & ((row >= 0) | (not self.needs_row))
        if self.is_low_latency:
            is_served &= suits_low_latency(list(sizes))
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
