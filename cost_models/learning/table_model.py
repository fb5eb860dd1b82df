"""What perf tables teach about one family of kernels."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from itertools import accumulate, pairwise, starmap
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from autotune_model.cost_models.arrays import Bools, Floats, Ints, number_of, rows_at
from autotune_model.cost_models.gemm import roofline
from autotune_model.cost_models.gemm.features import SHARE_LENGTHS, Points, points_of
from autotune_model.cost_models.gemm.residency import fit_resident_ctas
from autotune_model.cost_models.learning.regression import Inputs, Regression, mean_and_variance
from autotune_model.cost_models.learning.table_sources import TableRows
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.geometry import Geometry

# Each fit reads a sample, so that its cost does not grow with the table.
FACTOR_ROWS = 1000
FAMILY_ROWS, FAMILY_ANCHORS = 3000, 192
KERNEL_ROWS, KERNEL_ANCHORS = 500, 96
LEAST_KERNEL_ROWS = 8
FIT_THREADS = 4
SAMPLED_GAP = 0.3  # A row this far behind its problem's best is half as likely to be sampled.

# Standard deviations of log latency.
FAMILY_SD = 0.08
KERNEL_SD = 0.09
FACTOR_SD = 0.15
POSITION_SD = 0.03
NOISE_SD = 0.02
LOSER_SD = 0.12  # For each unit of gap: how badly a loser loses matters little.
OUTLIER = 0.1

_SCHEDULING_FIELDS = (
    *("split_k", "cluster_k", "persistent", "swizzle", "raster_m"),
    *("list_position", "resident_ctas"),
)
_kernel_fields = attrgetter(*(f.name for f in fields(Geometry) if f.name not in _SCHEDULING_FIELDS))


class Estimate(NamedTuple):
    roofline: Floats  # Log latency, with the fitted factors.
    correction: Floats  # What to add to that.
    variance: Floats
    inputs: Inputs


class TableModel:
    """The roofline's factors, then two regressions on what is left: the family's, each kernel's."""

    def __init__(self, rows: TableRows) -> None:
        self._rows = rows
        self._geometry = roofline.geometry_rows([each.geometry for each in rows.candidates])
        self._goes_by_name = _has_twins(rows.candidates)
        self._kernels: dict[Hashable, int] = {}
        kernels = [number_of(self._key(each), self._kernels) for each in rows.candidates]
        self._kernel_of_row = np.array(kernels)[rows.candidate_of_row]
        self._rows_of_kernel = np.bincount(self._kernel_of_row)
        self._kernel_fits: dict[int, Regression] = {}

        sample = self._sample(np.arange(len(rows.gap)), FAMILY_ROWS)
        points, measured = self._points(sample), rows.log_latency[sample]
        self.log_factors = _fit_factors(points.costs_us[:FACTOR_ROWS], measured[:FACTOR_ROWS])
        self._resident_ctas = fit_resident_ctas(
            rows.device,
            *self._columns(sample),
            self._kernel_of_row[sample],
            measured,
            self.log_factors,
        )
        if self._resident_ctas:
            self._geometry = roofline.geometry_rows(list(map(self.geometry_of, rows.candidates)))
            points = self._points(sample)
            self.log_factors = _fit_factors(points.costs_us[:FACTOR_ROWS], measured[:FACTOR_ROWS])
        expected, inputs = self._roofline(points)
        self._family_fit = Regression(
            inputs, measured - expected, self._noise_variance(sample), FAMILY_SD, FAMILY_ANCHORS
        )

    def kernel_of(self, candidate: Candidate) -> int:
        """The number of the candidate's kernel in the tables, or -1."""
        return self._kernels.get(self._key(candidate), -1)

    def geometry_of(self, candidate: Candidate) -> Geometry:
        """With what the tables show of its kernel's residency."""
        resident_ctas = self._resident_ctas.get(self.kernel_of(candidate))
        geometry = candidate.geometry
        return replace(geometry, resident_ctas=resident_ctas) if resident_ctas else geometry

    def estimate(self, points: Points) -> Estimate:
        """From what the whole family's rows show."""
        expected, inputs = self._roofline(points)
        variance = np.full(len(expected), self._family_fit.typical_variance + KERNEL_SD**2)
        return Estimate(expected, self._family_fit.mean(inputs), variance, inputs)

    def refine(self, estimate: Estimate, kernels: Ints, is_contender: Bools) -> None:
        """In place: contenders by their kernels' own rows, and the variance of unknown kernels."""
        is_known = (kernels >= 0) & (self._rows_of_kernel[kernels] >= LEAST_KERNEL_ROWS)
        if len(rows := np.flatnonzero(~is_known)):
            whole = [(self._family_fit, slice(None))]
            _, variance = mean_and_variance(whole, rows_at(estimate.inputs, rows))
            estimate.variance[rows] = variance + KERNEL_SD**2
        if len(rows := np.flatnonzero(is_known & is_contender)):
            rows = rows[np.argsort(kernels[rows], kind="stable")]
            ends = {kernel: row + 1 for row, kernel in enumerate(kernels[rows].tolist())}
            if new := [kernel for kernel in ends if kernel not in self._kernel_fits]:
                self._fit_kernels(new)
            fits = [self._kernel_fits[kernel] for kernel in ends]
            runs = list(zip(fits, _slices(ends.values()), strict=True))
            extra, estimate.variance[rows] = mean_and_variance(runs, rows_at(estimate.inputs, rows))
            estimate.correction[rows] += extra

    def _fit_kernels(self, kernels: Sequence[int]) -> None:
        own_rows = (np.flatnonzero(self._kernel_of_row == kernel) for kernel in kernels)
        samples = [self._sample(rows, KERNEL_ROWS) for rows in own_rows]
        sample = np.concatenate(samples)
        expected, inputs = self._roofline(self._points(sample))
        error, noise = self._rows.log_latency[sample] - expected, self._noise_variance(sample)

        def fit(rows: slice) -> Regression:
            own = rows_at(inputs, rows)
            left = error[rows] - self._family_fit.mean(own)
            return Regression(own, left, noise[rows], KERNEL_SD, KERNEL_ANCHORS)

        with ThreadPoolExecutor(FIT_THREADS) as pool:  # numpy releases the GIL.
            map_fits = pool.map if len(kernels) > FIT_THREADS else map  # A few repay no thread.
            fits = map_fits(fit, _slices(accumulate(map(len, samples))))
            self._kernel_fits.update(zip(kernels, fits, strict=True))

    def _key(self, candidate: Candidate) -> Hashable:
        """Tactics that differ only in how one kernel is scheduled share their rows."""
        if self._goes_by_name or candidate.geometry.tile_n is None:
            return candidate.sub_tactic
        key: Hashable = _kernel_fields(candidate.geometry)
        return key

    def _sample(self, rows: Ints, count: int) -> Ints:
        """A fixed random sample, in which near-winners are likelier and come sooner."""
        keys = np.random.default_rng(0).exponential(size=len(rows))
        keys *= 1 + (self._rows.gap[rows] / SAMPLED_GAP) ** 2
        kept = np.argpartition(keys, count)[:count] if len(rows) > count else np.arange(len(rows))
        return rows[kept[np.argsort(keys[kept])]]

    def _columns(self, sample: Ints) -> tuple[Floats, Floats]:
        rows = self._rows
        sizes = rows.size_rows[rows.problem_of_row[sample]]
        return sizes, self._geometry[rows.candidate_of_row[sample]]

    def _points(self, sample: Ints) -> Points:
        return points_of(self._rows.device, *self._columns(sample))

    def _noise_variance(self, sample: Ints) -> Floats:
        return NOISE_SD**2 + (LOSER_SD * self._rows.gap[sample]) ** 2

    def _roofline(self, points: Points) -> tuple[Floats, Inputs]:
        expected, shares = roofline.log_latency(points.costs_us, self.log_factors)
        order = np.column_stack([points.position, points.position > 0])
        linear = np.hstack([shares * FACTOR_SD, order * POSITION_SD])
        return expected, Inputs(np.hstack([points.place, shares / SHARE_LENGTHS]), linear)


def _slices(ends: Iterable[int]) -> Iterator[slice]:
    return starmap(slice, pairwise([0, *ends]))


def _has_twins(candidates: Sequence[Candidate]) -> bool:
    """Whether geometry leaves out something that tells this family's tactics apart."""
    named = {(c.geometry, c.sub_tactic) for c in candidates if c.geometry.list_position is None}
    return len(named) > len({geometry for geometry, _ in named})


def _fit_factors(costs_us: Floats, measured: Floats) -> Floats:
    """Gauss-Newton on the absolute error, so that outliers count for little."""
    ridge = 0.3
    log_factors = np.zeros(len(roofline.COSTS))
    for _ in range(8):
        expected, shares = roofline.log_latency(costs_us, log_factors)
        error = measured - expected
        weighted = shares.T / np.hypot(1, error / OUTLIER)
        curvature = weighted @ shares + ridge * np.eye(len(log_factors))
        step = np.linalg.solve(curvature, weighted @ error - ridge * log_factors)
        log_factors += step.clip(-1, 1)
    return log_factors
