"""What perf tables teach about one family of kernels."""

from collections.abc import Hashable, Sequence
from dataclasses import fields
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from autotune_model.cost_models.arrays import Floats, Ints, number_of
from autotune_model.cost_models.gemm import features, roofline
from autotune_model.cost_models.gemm.kernels import Kernels, Operands, kernels_of
from autotune_model.cost_models.gemm.schedule import Sizes, size_columns
from autotune_model.cost_models.learning.gaussian_process import (
    EVERY,
    Covariance,
    Embedded,
    between,
    variance,
)
from autotune_model.cost_models.learning.table_sources import TableRows
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.geometry import Geometry

# A fit reads a sample, so that its cost does not grow with the table.
ROWS, FACTOR_ROWS, ANCHORS = 14000, 1000, 160
CHUNK_ROWS = 256  # Few enough for the work on them to stay in the cache.
LEAST_ROWS, ROWS_PER_NEAR_WINNER = 3000, 1.5
SAMPLED_GAP = 0.3  # A row this far behind its problem's best is half as likely to be sampled.
LEAST_KERNEL_ROWS = 8
FACTOR_FIRMNESS = 1.0
# Standard deviations of log latency.
NOISE_SD = 0.02
LOSER_SD = 0.06  # For each unit of gap.
NEW_KERNEL_SD = 0.04
FAR_SD, FAR_ROWS = 0.08, 2.0  # Far from any row. It counts for this many rows.

_SCHEDULING_FIELDS = (
    *("split_k", "cluster_k", "persistent", "swizzle", "raster_m"),
    *("list_position", "resident_ctas"),
)
_kernel_fields = attrgetter(*(f.name for f in fields(Geometry) if f.name not in _SCHEDULING_FIELDS))


class TableModel:
    """The roofline's factors, then what is left: for the family, and for each kernel in it.

    Both are the Gaussian process, summed up by its values at a few anchors.
    """

    def __init__(
        self, rows: TableRows, operands: Operands, log_factors: Floats, covariance: Covariance
    ) -> None:
        self._covariance = covariance
        self._goes_by_name = _hides_differences(rows.candidates)
        self._kernels: dict[Hashable, int] = {}
        kernels = np.array([number_of(self._key(each), self._kernels) for each in rows.candidates])
        near_winners = np.count_nonzero(rows.gap < SAMPLED_GAP)
        count = min(ROWS, max(LEAST_ROWS, round(ROWS_PER_NEAR_WINNER * near_winners)))
        sample, points = sampled_points(rows, operands, count)
        costs_us, measured = points[features.COSTS], rows.log_latency[sample]
        self.log_factors = roofline.fit_factors(
            costs_us[:, :FACTOR_ROWS], measured[:FACTOR_ROWS], log_factors, FACTOR_FIRMNESS
        )
        costs_us *= np.exp(self.log_factors)[:, None]
        error = measured - features.to_shares(points)
        noise_sd = np.hypot(NOISE_SD, LOSER_SD * rows.gap[sample])
        self._fit(points, error, noise_sd, kernels[rows.candidate_of_row[sample]])

    def kernel_of(self, candidate: Candidate) -> int:
        """The number of the candidate's kernel in the tables, or -1."""
        return self._kernels.get(self._key(candidate), -1)

    def correction(
        self, points: Embedded, variances: Floats, own: Ints, kernels: Ints
    ) -> tuple[Floats, Floats]:
        """Its mean, and its deviation: how badly the kernel's nearby rows fit, or how few."""
        basis, closeness = self._basis(points, variances, own)
        misfit, rows = (self._misfits[kernels] @ closeness[:, :, None])[:, :, 0].T
        sd = np.sqrt((misfit + FAR_ROWS * FAR_SD**2) / (rows + FAR_ROWS))
        return np.einsum("ij,ij->i", basis, self._weights[kernels]), sd

    def _basis(
        self, points: Embedded, variances: Floats, own: Ints | slice
    ) -> tuple[Floats, NDArray[np.float32]]:
        """The covariance with each anchor, and the correlation's eighth power."""
        basis = between(points, self._anchors, own)
        closeness = np.square(basis, dtype=np.float32)
        closeness *= self._per_anchor_variance
        closeness /= variances[own, None].astype(np.float32)
        closeness *= closeness
        closeness *= closeness
        return basis, closeness

    def _fit(self, points: Floats, error: Floats, noise_sd: Floats, kernels: Ints) -> None:
        self._anchors = self._covariance.embed(points[:, :ANCHORS])
        self._per_anchor_variance = 1 / variance([self._anchors]).astype(np.float32)
        basis = np.empty((len(error), len(self._per_anchor_variance)))
        closeness = np.empty(basis.shape, dtype=np.float32)
        for start in range(0, len(error), CHUNK_ROWS):
            chunk = slice(start, start + CHUNK_ROWS)
            embedded = self._covariance.embed(points[:, chunk])
            basis[chunk], closeness[chunk] = self._basis(embedded, variance([embedded]), EVERY)
        prior = basis[:ANCHORS] + np.diag(1e-4 / self._per_anchor_variance)
        basis /= noise_sd[:, None]
        family = np.linalg.solve(basis.T @ basis + prior, (error / noise_sd) @ basis)
        left = error / noise_sd - basis @ family
        self.typical_error = float(np.sqrt(left @ left / np.sum(noise_sd**-2)))
        # Each row's squared error and its weight, as an exact row's would be 1.
        misfit = (np.array([left**2, noise_sd**-2]) * NOISE_SD**2).astype(np.float32)
        # A last entry stands for kernels that the tables lack.
        self._weights = np.tile(family, (len(self._kernels) + 1, 1))
        self._misfits = np.tile(misfit @ closeness, (len(self._weights), 1, 1))
        self._misfits[:, 0] += self._misfits[:, 1] * NEW_KERNEL_SD**2
        per_prior = np.linalg.inv(prior)
        for kernel in np.flatnonzero(np.bincount(kernels) >= LEAST_KERNEL_ROWS):
            rows = np.flatnonzero(kernels == kernel)
            own = basis[rows]
            if len(rows) < len(prior):  # The same, by the smaller system.
                spread = own @ per_prior
                extra = np.linalg.solve(spread @ own.T + np.eye(len(rows)), left[rows]) @ spread
            else:
                extra = np.linalg.solve(own.T @ own + prior, left[rows] @ own)
            self._weights[kernel] += extra
            misfit[0, rows] = np.square((left[rows] - own @ extra) * NOISE_SD)
            self._misfits[kernel] = misfit[:, rows] @ closeness[rows]

    def _key(self, candidate: Candidate) -> Hashable:
        """Tactics that differ only in how one kernel is scheduled share their rows."""
        if self._goes_by_name or candidate.geometry.tile_n is None:
            return candidate.sub_tactic
        key: Hashable = _kernel_fields(candidate.geometry)
        return key


def sampled_points(rows: TableRows, operands: Operands, count: int) -> tuple[Ints, Floats]:
    """A fixed random sample of the rows, in which near-winners are likelier and come sooner."""
    keys = np.random.default_rng(0).exponential(size=len(rows.gap))
    keys *= 1 + (rows.gap / SAMPLED_GAP) ** 2
    sample = np.argpartition(keys, count)[:count] if len(keys) > count else np.arange(len(keys))
    sample = sample[np.argsort(keys[sample])]
    candidate = rows.candidate_of_row[sample]
    kernels = kernels_of(rows.device, operands, rows.candidates)
    return sample, features.points_of(
        rows.device,
        operands,
        Sizes(*size_columns(rows.problems).take(rows.problem_of_row[sample], axis=1)),
        Kernels(*kernels.take(candidate, axis=1)),
        features.fixed_features(Kernels(*kernels), rows.candidates).take(candidate, axis=1),
    )


def _hides_differences(candidates: Sequence[Candidate]) -> bool:
    """Whether geometry leaves out something that tells this family's tactics apart."""
    named = {(c.geometry, c.sub_tactic) for c in candidates if c.geometry.list_position is None}
    return len(named) > len({geometry for geometry, _ in named})
