"""The prior, corrected by this GPU's timings of problems of one operator and operand type."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autotune_model.cost_models.arrays import Bools, Floats, Ints, on_one_thread, rows_at, stacked
from autotune_model.cost_models.gemm import roofline
from autotune_model.cost_models.gemm.features import PROBLEM, PROBLEM_LENGTHS
from autotune_model.cost_models.learning.belief import Belief
from autotune_model.cost_models.learning.calibration import Calibration
from autotune_model.cost_models.learning.covariance import Covariance
from autotune_model.cost_models.learning.prior import Expectations, Prior
from autotune_model.cost_models.learning.table_sources import TableRows, TableSources
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.device import Device
from autotune_model.tactics.problem import Problem

logger = logging.getLogger(__name__)

# These bound the time of a decision, however long a warm-up runs.
REMEMBERED_TIMINGS = 3000
KEPT_FROM_A_PROBLEM = 24
CONSULTED_TIMINGS, CONSULTED_BESIDE_TABLES = 128, 64

LOSER_SD = 0.4  # For each unit of gap: how badly a loser loses says little about winners.
# The roofline alone leaves about 0.05. Tables of this very GPU get more benefit of the doubt.
MISLEADING_ERROR, MISLEADING_OWN_ERROR = 0.1, 0.15
MAX_LOG_FACTOR = 2.5
# Which tactic wins depends on M most, so it counts more in choosing the timings to consult.
_RELEVANCE = np.array([3 if name == "m" else 1 for name in PROBLEM_LENGTHS])


class _Results(NamedTuple):
    log_latency: Floats
    gap: Floats  # Above the best timing of the same problem.


class Posterior:
    """A Gaussian process on the prior's error, linearised at the factors fitted so far."""

    def __init__(self, device: Device, sources: TableSources) -> None:
        self.prior = Prior(device, sources)
        self._sources = sources
        self._calibration = Calibration()
        self._log_factors = np.zeros((0, len(roofline.COSTS)))
        self._timed = self.prior.expect(roofline.size_rows([]), self.prior.numbers([]))
        self._results = _Results(np.zeros(0), np.zeros(0))

    @on_one_thread
    def belief(self, problems: Sequence[Problem], candidates: Sequence[Candidate]) -> Belief:
        """Of all the candidates on each problem in turn. The problems should be close together."""
        numbers = self.prior.numbers(candidates)
        self._meet_new_families()
        asked = self.prior.expect_of_rivals(roofline.size_rows(problems), numbers)
        middle = asked.place[len(asked.place) // 2, PROBLEM]
        offset = (self._timed.place[:, PROBLEM] - middle) * _RELEVANCE
        # Backwards, so that the newest of equally near timings are the ones consulted.
        nearest = np.argsort(np.square(offset).sum(axis=1)[::-1], kind="stable")
        count = CONSULTED_BESIDE_TABLES if asked.table_sd.all() else CONSULTED_TIMINGS
        return self._conditioned(asked, len(nearest) - 1 - nearest[:count])

    @on_one_thread
    def learn(self, belief: Belief, is_sound: Bools) -> None:
        timings = [timing for timing in belief.timings if is_sound[timing[0]]]
        if not timings:
            return
        indices, measured = map(np.array, zip(*timings, strict=True))
        kept = np.sort(np.argsort(measured, kind="stable")[:KEPT_FROM_A_PROBLEM])
        results = _Results(measured[kept], measured[kept] - measured.min())
        self._remember(rows_at(belief.expectations, indices[kept]), results)
        self._calibration.add_errors(belief.errors)
        self._move_towards(belief.log_factors)
        sources = {self.prior.families[i].source for i in belief.expectations.family[indices]}
        limit = MISLEADING_OWN_ERROR if sources == {"table"} else MISLEADING_ERROR
        if "roofline" not in sources and self._calibration.typical_error > limit:
            self._drop_tables()

    def was_timed(self, rows: Expectations) -> tuple[Bools, Bools]:
        """For the tactics of one problem: whether each was timed there, and its family anywhere."""
        is_here = (self._timed.place[:, PROBLEM] == rows.place[0, PROBLEM]).all(axis=1)
        return (
            np.isin(rows.identity, self._timed.identity[is_here]),
            np.isin(rows.family, self._timed.family),
        )

    def _conditioned(self, asked: Expectations, consulted: Ints) -> Belief:
        rows = stacked(rows_at(self._timed, consulted), asked)
        results = rows_at(self._results, consulted)
        count = len(consulted)
        old, new = slice(count), slice(count, None)

        log_factors = self._log_factors[rows.family]
        expected, shares = roofline.log_latency(rows.costs_us, log_factors)
        # The tangent's value at zero factors, which is where the prior is centred.
        mean = expected - (shares * log_factors).sum(axis=1) + rows.correction
        covariance = Covariance(rows, shares)
        with_timed = covariance.between(old, slice(None))
        across = with_timed[:, new]
        noise = self._calibration.noise_variance + (LOSER_SD * results.gap) ** 2
        errors = results.log_latency - mean[old]
        inverse = np.linalg.inv(with_timed[:, old] + np.diag(noise))
        weights, gains = inverse @ errors, inverse @ across

        def covariance_with(index: int) -> Floats:
            before = covariance.between(slice(count + index, count + index + 1), new)[0]
            after: Floats = before - gains[:, index] @ across
            return after

        return Belief(
            asked,
            mean[new] + weights @ across,
            covariance.variance[new] - np.einsum("ij,ij->j", gains, across),
            covariance_with,
            self._calibration,
            covariance.log_factors(weights, self.prior.doubts),
        )

    def _drop_tables(self) -> None:
        logger.warning("The perf tables do not match this GPU's timings, and are set aside")
        self.prior.drop_tables()
        self._timed = self.prior.expect(self._timed.size_row, self._timed.number)
        self._calibration = Calibration()
        self._log_factors[:] = 0
        self._refit_factors()

    def _refit_factors(self) -> None:
        count = len(self._results.gap)
        spread_out = np.unique(np.linspace(0, count - 1, CONSULTED_TIMINGS).astype(np.int64))
        any_row = rows_at(self._timed, slice(1))
        for _ in range(4):
            self._move_towards(self._conditioned(any_row, spread_out).log_factors)

    def _move_towards(self, log_factors: Floats) -> None:
        """Half a Gauss-Newton step, since each problem consults other timings."""
        current = self._log_factors[: len(log_factors)]
        current += (log_factors.clip(-MAX_LOG_FACTOR, MAX_LOG_FACTOR) - current) / 2

    def _meet_new_families(self) -> None:
        new = self.prior.families[len(self._log_factors) :]
        if not new:
            return
        self._log_factors = np.pad(self._log_factors, [(0, len(new)), (0, 0)])
        stored = [rows for each in new if (rows := self._sources.searched(each.example))]
        for rows in stored:
            self._recall(rows, REMEMBERED_TIMINGS // len(self._log_factors))
        if stored:
            self._refit_factors()

    def _recall(self, rows: TableRows, count: int) -> None:
        newest = slice(-count, None)
        self._calibration.stored_timings += min(count, len(rows.gap))
        numbers = self.prior.numbers(rows.candidates)[rows.candidate_of_row[newest]]
        timed = self.prior.expect(rows.size_rows[rows.problem_of_row[newest]], numbers)
        self._remember(timed, _Results(rows.log_latency[newest], rows.gap[newest]))

    def _remember(self, timed: Expectations, results: _Results) -> None:
        newest = slice(-REMEMBERED_TIMINGS, None)
        self._timed = rows_at(stacked(self._timed, timed), newest)
        self._results = rows_at(stacked(self._results, results), newest)
