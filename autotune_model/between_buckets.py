"""Which tactic serves a token count that was not tuned."""

from collections.abc import Mapping, Sequence

from autotune_model.cost_models.predictor import Predictor
from autotune_model.tactics.candidate import Candidate, Tactic
from autotune_model.tactics.problem import Problem


def choose_between_buckets(
    predictor: Predictor,
    problem: Problem,
    candidates: Sequence[Candidate],
    winners: Mapping[int, tuple[Tactic, float | None]],
) -> Candidate:
    """One of ``candidates``, given the layer's winner and its latency at each tuned M."""
    tactics = {tactic for tactic, _ in winners.values()}
    return predictor.rank(problem, [c for c in candidates if c.tactic in tactics] or candidates)[0]
