"""What the constants are fitted to: moments of replayed searches, and rows of perf tables."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from autotune_model.cost_models.arrays import Floats
from autotune_model.cost_models.gemm import features
from autotune_model.cost_models.gemm.kernels import operands_of
from autotune_model.cost_models.gemm.posterior import Evidence
from autotune_model.cost_models.gemm.table_model import sampled_points
from autotune_model.cost_models.learning.table_sources import TableSources, family_of
from autotune_model.cost_models.tables import Table
from autotune_model.measure.replay import Recording
from autotune_model.search import Search
from benchmarks.harness.held_out import Model

TIMED, UNTIMED = 56, 40  # Points of one moment.
MOST_OWN_TIMINGS = 8
SHUFFLE_SD = 0.15  # The untimed points are those expected to be fastest, give or take this.


class Episode(NamedTuple):
    """One problem of a replay."""

    evidence: Evidence
    truth: Floats  # Each candidate's log latency.
    timed: Sequence[int]  # In order.


class Moment(NamedTuple):
    """TIMED points, the leader last, then UNTIMED others of the leader's problem."""

    points: Floats  # [point, feature]
    mean: Floats
    truth: Floats
    gap: Floats
    is_used: Floats  # The rest is padding.


class Rows(NamedTuple):
    """Of one family's sweep, near-winners first."""

    points: Floats  # [feature, row], with costs in microseconds.
    truth: Floats
    compile_key: list[str | None]


def episodes(model: Model) -> Iterator[Episode]:
    recording = Recording(model.sweep)
    # A fixed count of timings, so that the constants do not depend on the prices.
    search = Search(model.predictor(recording), "exhaustive", max_timings=3 if model.tables else 7)
    for problem in recording.problems():
        candidates, posterior = recording.candidates(problem), search.predictor.posterior(problem)
        evidence = posterior.evidence(posterior.ask([problem], candidates)[1])
        trial, _ = search.run_trial(problem, candidates, recording.bench(problem))
        truth = np.log([recording.latency_us(problem, each) for each in candidates])
        if len(evidence.measured):  # The first has no level yet.
            yield Episode(
                evidence, truth, list(dict.fromkeys(each.number for each in trial.timings))
            )


def moment(episode: Episode, random: np.random.Generator) -> Moment:
    """After some of the episode's timings."""
    evidence, truth, timed = episode
    earlier = len(evidence.measured)
    timed = timed[: random.integers(min(len(timed), MOST_OWN_TIMINGS)) + 1]
    own = earlier + np.array(sorted(timed, key=lambda number: -truth[number]))
    known = np.append(random.permutation(earlier)[: TIMED - len(own)], own)
    others = np.setdiff1d(np.arange(earlier, earlier + len(truth)), own)
    hope = evidence.mean[others] + random.normal(0, SHUFFLE_SD, len(others))
    chosen = np.append(known, others[np.argsort(hope)[:UNTIMED]])
    places = np.arange(TIMED + UNTIMED) - (TIMED - len(known))
    rows = chosen[places.clip(0, len(chosen) - 1)]
    points = evidence.points.T[rows]
    # In single precision, large labels would no longer differ.
    points[:, features.ROW["point"]] = np.unique(points[:, features.ROW["point"]], True, True)[2]
    return Moment(
        points,
        evidence.mean[rows],
        np.append(evidence.measured, truth)[rows],
        np.append(evidence.gap, 0 * truth)[rows],
        1.0 * ((places >= 0) & (places < len(chosen))),
    )


def sweep_rows(sweep: Table, count: int) -> Iterator[Rows]:
    """A sample for each backend of the sweep, in proportion to its rows."""
    recording = Recording(sweep)
    like = recording.problems()[0]
    sources = TableSources([sweep], recording.device, recording.timing_mode, like)
    for example in {family_of(each): each for each in sweep.candidates}.values():
        if found := sources.most_trusted(example):
            rows = found[0]
            share = count * len(rows.gap) // len(sweep)
            sample, points = sampled_points(rows, operands_of(like), share)
            keys = [rows.candidates[number].compile_key for number in rows.candidate_of_row[sample]]
            yield Rows(points, rows.log_latency[sample], keys)
