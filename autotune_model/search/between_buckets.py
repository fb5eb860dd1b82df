"""Token counts between the tuned buckets: which tactic serves them, and which deserve a bucket."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import compress, pairwise

import numpy as np

from autotune_model.cost_models.learning.belief import Belief
from autotune_model.cost_models.predictor import Predictor
from autotune_model.tactics.candidate import Candidate, Tactic
from autotune_model.tactics.problem import Problem

BUCKET_GAIN = 0.03  # What an extra bucket must be expected to save.
HOPELESS_GAP = 0.35  # In log latency, behind the winner. With no table, twice that.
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
        score = score - TRUST_IN_BUCKET * belief.expectations.residual**2 * is_above
    return candidates[int(score.argmin())]


def hopeless_tactics(
    belief: Belief, candidates: Sequence[Candidate], winner: int
) -> list[Candidate]:
    bound = belief.mean[winner] + HOPELESS_GAP * (1 + belief.expectations.residual)
    return list(compress(candidates, (belief.mean > bound).tolist()))


def extra_buckets(
    predictor: Predictor,
    winners: Mapping[Problem, Tactic],
    candidates_of: Callable[[Problem], Sequence[Candidate]],
    hopeless: Mapping[Problem, Sequence[Candidate]],
) -> list[Problem]:
    """Problems at the quarters between one layer's buckets, where a new tactic should win.

    A tactic that was ``hopeless`` at the buckets on both sides is not asked about.
    """
    tactics = set(winners.values())
    lost = {problem: {each.tactic for each in hopeless.get(problem, ())} for problem in winners}
    extra = []
    for below, above in pairwise(sorted(winners)):
        step = max((above.m - below.m) // 4, FINEST_STEP)
        probes = [replace(below, m=m) for m in range(below.m + step, above.m - step + 1, step)]
        left_out = lost[below] & lost[above]
        # One listing serves the whole gap.
        listed = next(filter(None, map(candidates_of, probes)), ())
        contenders = [each for each in listed if each.tactic not in left_out]
        if not contenders:
            continue
        for problem, expected in zip(probes, predictor.compare(probes, contenders), strict=True):
            is_winner = np.array([candidate.tactic in tactics for candidate in contenders])
            gain = expected[is_winner].min(initial=math.inf) - expected.min()
            if gain > BUCKET_GAIN and candidates_of(problem):
                extra.append(problem)
                tactics.add(contenders[int(expected.argmin())].tactic)
    return extra
