"""How the prior's errors at two points go together. All figures are in log latency."""

import numpy as np

from autotune_model.cost_models.arrays import Floats
from autotune_model.cost_models.gemm import roofline
from autotune_model.cost_models.gemm.features import GEOMETRY, PROBLEM, SHARE_LENGTHS, Space
from autotune_model.cost_models.learning.prior import Expectations

# How far each cost's log factor may be off: for a whole family, and for one kernel within it.
_FACTOR_SD = {
    "launch": (0.6, 0.05),
    "split-K launch": (1.4, 0.05),
    "split-K traffic": (1.4, 0.25),
    "predecode": (0.8, 0.05),
    "ramp": (1.4, 0.9),
    "epilogue": (1.4, 0.15),
    "exposed memory": (1.7, 0.5),
    "exposed L2": (1.7, 0.5),
    "memory": (0.5, 0.05),
    "L2": (1.3, 0.3),
    "pipeline latency": (1.7, 0.4),
    "loop overhead": (2.1, 0.4),
    "math": (0.8, 0.15),
    "SM loads": (1.3, 0.2),
    "decode": (1.7, 0.2),
    "ragged tiles": (2.1, 0.8),
}
# A last factor scales all of an SM's costs at once: how well the kernel is written, and whether
# its registers spill.
FAMILY_SD, KERNEL_SD = np.array([*map(_FACTOR_SD.get, roofline.COSTS), (1.0, 0.2)]).T
SHARED_BY_FAMILIES = 0.5  # The share of the family factors' variance that is the GPU's own.
CORRECTION_SD = 1.0  # Of the weight that a table's correction deserves.
POSITION_SD = 0.03
PARTIAL_WAVE_SD = 0.4  # Of how much of a full wave's time the last, partial wave takes.
LOCAL_SD = 0.1  # What no factor explains.
PROBLEM_SD = 0.018  # Common to all tactics of a problem, and again half of it to each family.
OWN_SD = 0.004  # Of one tactic at one problem...
OWN_SHARE = 0.3  # ...with this share of its other local errors.
# On the features, whose lengths suit a whole table. A few timings should not reach as far.
ZOOM, PROBLEM_ZOOM = 2.0, 8.0
TABLE_ROUGHNESS = 3.0  # Tables have explained the smooth part, so what is left changes sooner.


class Covariance:
    """Among some rows, with the roofline taken as linear in its log factors."""

    def __init__(self, rows: Expectations, shares: Floats) -> None:
        self._rows = rows
        sm_share = shares[:, roofline.IN_SM].sum(axis=1)
        doubt = rows.doubt[:, None]
        slopes = np.column_stack([shares, sm_share]) * doubt
        hints = np.column_stack(
            [
                rows.correction * CORRECTION_SD,
                rows.position * POSITION_SD,
                sm_share * rows.wave_waste * PARTIAL_WAVE_SD,
            ]
        )
        self._of_family = np.hstack([slopes * FAMILY_SD, hints * doubt])
        self._of_kernel = slopes * KERNEL_SD
        self._local_sd = LOCAL_SD * rows.doubt
        self._problem = Space(rows.place[:, PROBLEM] * PROBLEM_ZOOM)
        self._geometry = Space(rows.place[:, GEOMETRY] * ZOOM)
        self._place = Space(np.hstack([rows.place * ZOOM, shares / SHARE_LENGTHS]))
        self._has_tables = rows.table_sd.any()
        self._is_one_family = (rows.family == rows.family[0]).all()
        local_variance = self._local_sd**2 + rows.table_sd**2
        self._own = OWN_SD**2 + OWN_SHARE**2 * local_variance + rows.hidden_sd**2 / 4
        self.variance: Floats = (
            np.square(self._of_family).sum(axis=1)
            + np.square(self._of_kernel).sum(axis=1)
            + (local_variance + rows.hidden_sd**2 + 1.25 * PROBLEM_SD**2 + self._own)
        )

    def between(self, a: slice, b: slice) -> Floats:
        rows = self._rows
        problem = self._problem.similarity(a, b)
        near = self._place.similarity(a, b)

        result = self._geometry.similarity(a, b)
        result *= self._of_kernel[a] @ self._of_kernel[b].T
        result += self._local_sd[a, None] * self._local_sd[b] * near
        if self._has_tables:
            near /= TABLE_ROUGHNESS - (TABLE_ROUGHNESS - 1) * near
            near *= near
            near *= rows.table_sd[a, None] * rows.table_sd[b]
            result += near
        same_kernel = np.flatnonzero(rows.identity[a, None] == rows.identity[b])
        i, j = np.divmod(same_kernel, result.shape[1])
        alike = problem.take(same_kernel)
        is_same_point = (alike > 1 - 1e-9) & (rows.position[a][i] == rows.position[b][j])
        own = np.sqrt(self._own[a][i] * self._own[b][j]) * is_same_point
        result[i, j] += rows.hidden_sd[a][i] * rows.hidden_sd[b][j] * alike + own

        factors = self._of_family[a] @ self._of_family[b].T
        problem *= PROBLEM_SD**2
        result += factors
        result += 1.25 * problem
        if self._is_one_family:
            return result
        factors *= SHARED_BY_FAMILIES
        factors += problem
        return np.where(rows.family[a, None] == rows.family[b], result, factors)

    def log_factors(self, weights: Floats, doubts: Floats) -> Floats:
        """Each family's expected log factors, given the posterior's weights on the first rows."""
        timed = slice(len(weights))
        is_own = self._rows.family[timed] == np.arange(len(doubts))[:, None]
        coupling = np.where(is_own, 1, SHARED_BY_FAMILIES)
        factors = (coupling * weights) @ self._of_family[timed, : len(FAMILY_SD)] * FAMILY_SD
        factors[:, roofline.IN_SM.start - 1 : -1] += factors[:, -1:]
        of_costs: Floats = factors[:, :-1] * doubts[:, None]
        return of_costs
