"""The prior, corrected by this GPU's timings of problems of one operator and operand type."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autotune_model.cost_models.arrays import Bools, Floats, Ints, on_one_thread
from autotune_model.cost_models.gemm import features, roofline
from autotune_model.cost_models.gemm.features import ROW
from autotune_model.cost_models.gemm.kernels import operands_of
from autotune_model.cost_models.gemm.prior import Listing, Prior
from autotune_model.cost_models.learning import gaussian_process
from autotune_model.cost_models.learning.belief import Belief, Expectations
from autotune_model.cost_models.learning.calibration import Calibration
from autotune_model.cost_models.learning.constants import Constants
from autotune_model.cost_models.learning.gaussian_process import Covariance, Embedded, Term
from autotune_model.cost_models.learning.table_sources import Provenance, TableRows, TableSources
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.device import Device
from autotune_model.tactics.problem import Problem

logger = logging.getLogger(__name__)

# These bound the time of a decision, however long a warm-up runs.
REMEMBERED_TIMINGS = 3000
KEPT_FROM_A_PROBLEM = 24
CONSULTED_TIMINGS, CONSULTED_BESIDE_TABLES = 64, 24
# On M, N, K and groups. Which tactic wins depends on M most, so it counts most in what is near.
_RELEVANCE = np.array([[4], [1], [2], [2]])

# A shared or throttled GPU scales all timings by a level, which is learnt apart from their order.
# Its clock creeps during a run, and jumps between runs and after a surprise.
LEVEL = Term({"level_sd": 1.0}, {"clock": 1.0})
LEVEL_SD, CREEP, JUMP = 0.3, 0.004, 10.0

# The roofline alone leaves about 0.05. Tables of this very GPU get more leeway.
MISLEADING_ERROR, MISLEADING_OWN_ERROR = 0.1, 0.15
MAX_LOG_FACTOR = 2.5
_MEASURED, _GAP = -2, -1  # Rows that follow a timed point's features.


class Evidence(NamedTuple):
    """The consulted timings' points, then the asked ones."""

    points: Floats  # With shares for costs.
    mean: Floats
    measured: Floats
    gap: Floats  # Above the best timing of the same problem.


class Posterior:
    """The Gaussian process on the prior's error, linearised at the factors learnt so far."""

    def __init__(
        self, device: Device, sources: TableSources, like: Problem, constants: Constants
    ) -> None:
        self.prior = Prior(device, sources, like, constants)
        self._sources, self._loser_sd = sources, constants.loser_sd
        terms = {**constants.terms, "level": LEVEL}
        if not operands_of(like).is_grouped:
            del terms["routing"]
        self._terms = {name: Covariance(term, features.LAYOUT) for name, term in terms.items()}
        self._calibration = Calibration()
        self._log_factors = np.zeros((len(roofline.COSTS), 0))
        self._clock = 0.0  # Until this run's first timing.
        self._stored_variance = 0.0  # Of the level that all stored timings are measured from.
        self._timed = np.empty((2 * REMEMBERED_TIMINGS, len(features.NAMES) + 2))
        self._subjects: list[tuple[Problem, Candidate]] = []  # Of each row in use.

    @on_one_thread
    def belief(self, problems: Sequence[Problem], candidates: Sequence[Candidate]) -> Belief:
        """Of all the candidates on each problem in turn. The problems should be close together."""
        listing, asked = self.ask(problems, candidates)
        points, mean, measured, gap = self.evidence(asked)
        count = len(measured)
        old, new = slice(count), slice(count, None)
        embedded = {name: term.embed(points) for name, term in self._terms.items()}
        terms = [each for each in embedded.values() if np.count_nonzero(each.amplitudes)]
        with_timed = gaussian_process.among(terms, old)
        with_timed += (stored := self._stored_variance)
        noise = self._calibration.noise_variance + (self._loser_sd * gap) ** 2
        known = with_timed[:, old] + np.diag(noise)
        told = gaussian_process.Conditioned(known, with_timed[:, new], measured - mean[old])

        def covariance_with(indices: Ints) -> Floats:
            before = gaussian_process.among(terms, count + indices, new) + stored
            return before - told.explained_with(indices)

        expectations = Expectations(
            listing.candidates,
            mean[new] + told.shift,
            gaussian_process.variance(terms)[new] + stored - told.explained_variance,
            covariance_with,
            0.0 if self._clock else LEVEL_SD,
            asked[ROW["residual"]],
            listing.is_blind,
            asked,
            self._suggested_factors(points[ROW["family"], old], embedded["family"], told.weights),
        )
        return Belief(expectations, self._calibration)

    def ask(
        self, problems: Sequence[Problem], candidates: Sequence[Candidate]
    ) -> tuple[Listing, Floats]:
        listing = self.prior.listing(list(candidates) * len(problems))
        self._meet_new_families()
        if len(problems) > 1:
            problems = [each for each in problems for _ in candidates]
        asked = self.prior.points(problems, listing)
        asked[ROW["level_sd"]], asked[ROW["clock"]] = LEVEL_SD * bool(self._clock), self._clock
        return listing, asked

    def evidence(self, asked: Floats) -> Evidence:
        timed = self._timed[: len(self._subjects)]
        is_tabled = np.count_nonzero(asked[ROW["table_sd"]]) == asked.shape[1]
        if len(timed) > (count := CONSULTED_BESIDE_TABLES if is_tabled else CONSULTED_TIMINGS):
            middle = asked[features.PROBLEM, asked.shape[1] // 2, None]
            offset = (timed.T[features.PROBLEM] - middle) * _RELEVANCE
            # Of equally near timings, the newest.
            distance = np.einsum("ij,ij->j", offset, offset) - 1e-9 * np.arange(len(timed))
            timed = timed[np.argpartition(distance, count)[:count]]
        points = np.concatenate([timed.T[:_MEASURED], asked], axis=1)
        log_factors = self._log_factors.take(points[ROW["family"]].astype(np.int64), axis=1)
        points[features.COSTS] *= np.exp(log_factors)
        mean = features.to_shares(points) + points[ROW["correction"]]
        # The tangent's value at no factors, which is where the prior is centred.
        mean -= np.einsum("ij,ij->j", points[features.COSTS], log_factors)
        return Evidence(points, mean, timed[:, _MEASURED], timed[:, _GAP])

    def learn(self, problem: Problem, belief: Belief, is_sound: Bools) -> None:
        timings = sorted((log_us, i) for i, log_us in belief.timings if is_sound[i])
        if not timings:
            return
        expected = belief.expectations
        measured, indices = map(np.array, zip(*timings[:KEPT_FROM_A_PROBLEM], strict=True))
        points = expected.points.take(indices, axis=1)
        self._clock += CREEP if belief.added_factors is None else JUMP
        points[ROW["level_sd"]], points[ROW["clock"]] = LEVEL_SD, self._clock
        subjects = [(problem, expected.candidates[index]) for index in indices.tolist()]
        self._remember(subjects, points, measured, measured - measured[0])
        self._calibration.add_errors(belief.errors)
        # Half a Gauss-Newton step, since each problem consults other timings.
        current = self._log_factors[:, : expected.log_factors.shape[1]]
        current += (expected.log_factors - current) / 2
        sources = {self.prior.families[int(i)].source for i in points[ROW["family"]].tolist()}
        limit = MISLEADING_OWN_ERROR if sources == {"table"} else MISLEADING_ERROR
        if "roofline" not in sources and self._calibration.typical_error > limit:
            self._drop_tables()

    def provenances(self, expected: Expectations) -> list[Provenance]:
        timed = self._timed[: len(self._subjects)]
        points, families = (set(timed[:, ROW[label]].tolist()) for label in ("point", "family"))

        def provenance(point: float, family: float) -> Provenance:
            if point in points:
                return "measured"
            source = self.prior.families[int(family)].source
            return "timings" if source == "roofline" and family in families else source

        return list(map(provenance, *expected.points[[ROW["point"], ROW["family"]]].tolist()))

    def limits(self, expected: Expectations) -> list[str]:
        """Each candidate's largest cost, with the factors that the timings suggest."""
        family = expected.points[ROW["family"]].astype(np.int64)
        shares = expected.points[features.COSTS] * np.exp(expected.log_factors[:, family])
        roofline.to_shares(shares)
        return list(map(roofline.label, shares.argmax(axis=0)))

    def _suggested_factors(self, family: Floats, embedded: Embedded, weights: Floats) -> Floats:
        residuals = [each.residual for each in self.prior.families]
        own_weights = (family[:, None] == np.arange(len(residuals))) * weights[:, None] * residuals
        slopes = np.zeros((len(features.NAMES), len(residuals)))
        rows, slopes[rows] = self._terms["family"].coefficients(embedded, own_weights)
        slopes[roofline.IN_SM] += slopes[ROW["in_sm"]]
        return np.minimum(np.maximum(slopes[features.COSTS], -MAX_LOG_FACTOR), MAX_LOG_FACTOR)

    def _drop_tables(self) -> None:
        logger.warning("The perf tables do not match this GPU's timings, and are set aside")
        self.prior.drop_tables()
        renewed = slice(ROW["level_sd"])
        self._timed[: len(self._subjects), renewed] = self._points_of(self._subjects)[renewed].T
        self._calibration = Calibration()
        self._log_factors[:] = 0

    def _meet_new_families(self) -> None:
        if new := self.prior.families[self._log_factors.shape[1] :]:
            self._log_factors = np.pad(self._log_factors, [(0, 0), (0, len(new))])
            for family in new:
                if rows := self._sources.searched(family.example):
                    self._recall(rows, REMEMBERED_TIMINGS // len(self.prior.families))

    def _recall(self, rows: TableRows, count: int) -> None:
        newest = slice(-count, None)
        numbers = rows.problem_of_row[newest].tolist(), rows.candidate_of_row[newest].tolist()
        subjects = [(rows.problems[p], rows.candidates[c]) for p, c in zip(*numbers, strict=True)]
        points, age = self._points_of(subjects), rows.age[newest]
        # Each stored tuning has a level of its own, which is measured from the newest one's.
        points[ROW["level_sd"]], points[ROW["clock"]] = LEVEL_SD * (age > 0), -JUMP * age
        self._stored_variance = (2 * LEVEL_SD) ** 2
        self._calibration.stored_timings += len(subjects)
        self._remember(subjects, points, rows.log_latency[newest], rows.gap[newest])

    def _points_of(self, subjects: Sequence[tuple[Problem, Candidate]]) -> Floats:
        problems, candidates = zip(*subjects, strict=True)
        return self.prior.points(problems, self.prior.listing(candidates))

    def _remember(
        self,
        subjects: Sequence[tuple[Problem, Candidate]],
        points: Floats,
        measured: Floats,
        gap: Floats,
    ) -> None:
        if (used := len(self._subjects)) + len(subjects) > len(self._timed):
            self._timed[:REMEMBERED_TIMINGS] = self._timed[used - REMEMBERED_TIMINGS : used]
            del self._subjects[:-REMEMBERED_TIMINGS]
        rows = self._timed[len(self._subjects) :][: len(subjects)]
        rows[:, :_MEASURED], rows[:, _MEASURED], rows[:, _GAP] = points.T, measured, gap
        self._subjects += subjects
