"""Token counts between the tuned buckets: which tactic serves them, and which deserve a bucket."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from autotune_model.cost_models.predictor import Predictor
from autotune_model.tactics.candidate import Candidate, Tactic
from autotune_model.tactics.problem import Problem

BUCKET_GAIN = 0.02  # What an extra bucket must be expected to save.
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
    """Problems half-way between one layer's buckets, where none of its winners should win."""
    tactics = set(winners.values())
    extra = []
    for below, above in pairwise(sorted(winners)):
        middle = replace(below, m=(below.m + above.m) // 2)
        if middle.m - below.m >= FINEST_STEP and (candidates := candidates_of(middle)):
            expected = predictor.belief(middle, candidates).cautious_mean
            is_winner = np.array([candidate.tactic in tactics for candidate in candidates])
            if expected[is_winner].min(initial=math.inf) - expected.min() > BUCKET_GAIN:
                extra.append(middle)
    return extra
