"""Token counts between the tuned buckets: which tactic serves them, and which deserve a bucket."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import compress, pairwise

import numpy as np

from autotune_model.cost_models.predictor import Predictor
from autotune_model.tactics.candidate import Candidate, Tactic
from autotune_model.tactics.problem import Problem

BUCKET_GAIN = 0.03  # What an extra bucket must be expected to save.
SHORTLIST_GAP = 0.5  # In log latency. One more row of tiles changes less than this.
FINEST_STEP = 8  # No tensor-core tile is finer.
# With no table, a prediction must beat the winner of the bucket above by this much to replace it.
TRUST_IN_BUCKET = 0.15


def choose_between_buckets(
    predictor: Predictor,
    problem: Problem,
    candidates: Sequence[Candidate],
    winners: Mapping[int, tuple[Tactic, float | None]],
) -> Candidate:
    """The best of ``candidates``, which must be valid at this M, given the layer's winners by M.

    The predictor is left as it was, so the choice does not depend on earlier calls.
    """
    belief = predictor.belief(problem, candidates)
    score = belief.cautious_mean
    if winners:
        # Fewer tokens never need more tiles, so the winner above is a safe fallback.
        above, _ = winners[min((m for m in winners if m >= problem.m), default=max(winners))]
        is_above = np.array([candidate.tactic == above for candidate in candidates])
        score = score - TRUST_IN_BUCKET * belief.expectations.doubt**2 * is_above
    return candidates[int(score.argmin())]


def extra_buckets(
    predictor: Predictor,
    winners: Mapping[Problem, Tactic],
    candidates_of: Callable[[Problem], Sequence[Candidate]],
) -> list[Problem]:
    """Problems at the quarters between one layer's buckets, where a new tactic should win."""
    tactics = set(winners.values())
    extra = []
    for below, above in pairwise(sorted(winners)):
        step = max((above.m - below.m) // 4, FINEST_STEP)
        contenders: Sequence[Candidate] = ()
        for m in range(below.m + step, above.m - step + 1, step):
            problem = replace(below, m=m)
            # One listing, cut down by the first prediction, serves the whole gap.
            if not (contenders := contenders or candidates_of(problem)):
                continue
            expected = predictor.belief(problem, contenders).cautious_mean
            gap = expected - expected.min()
            is_winner = np.array([candidate.tactic in tactics for candidate in contenders])
            if gap[is_winner].min(initial=math.inf) > BUCKET_GAIN and candidates_of(problem):
                extra.append(problem)
                tactics.add(contenders[int(gap.argmin())].tactic)
            contenders = list(compress(contenders, is_winner | (gap < SHORTLIST_GAP)))
    return extra
