"""Times every tactic of a problem, for a perf table or an audit. No torch."""

import logging
import statistics
from collections.abc import Sequence

from autotune_model.measure.guarded import GuardedBench
from autotune_model.tactics.candidate import Candidate, Tactic
from autotune_model.tactics.errors import TacticFailedError
from autotune_model.tactics.problem import sizes_of

logger = logging.getLogger(__name__)

# The fastest of many single timings is partly the luckiest, so the leaders are timed again.
FINALISTS = 3

Samples = dict[Candidate, tuple[float, ...]]


def sweep(bench: GuardedBench, candidates: Sequence[Candidate], trusted: set[Tactic]) -> Samples:
    """Samples of each tactic that works. With the likeliest first, losers are timed only once.

    The finalists are checked against the reference, and so is any tactic not in ``trusted``,
    which then joins it.
    """
    bench.compile_ahead(candidates)
    samples: Samples = {}
    best_us = None
    for candidate in candidates:
        if new := sound_samples(bench, candidate, best_us, candidate.tactic not in trusted):
            samples[candidate] = new
            trusted.add(candidate.tactic)
            best_us = min(statistics.median(new), best_us or float("inf"))
    finalists: set[Candidate] = set()
    while untried := [each for each in fastest(samples)[:FINALISTS] if each not in finalists]:
        finalists.add(candidate := untried[0])
        if new := sound_samples(bench, candidate, None, must_check=True):
            samples[candidate] += new
        else:
            del samples[candidate]
    return samples


def fastest(samples: Samples) -> list[Candidate]:
    return sorted(samples, key=lambda candidate: statistics.median(samples[candidate]))


def sound_samples(
    bench: GuardedBench, candidate: Candidate, best_us: float | None, must_check: bool
) -> tuple[float, ...]:
    """None at all, with a warning, if the tactic fails."""
    try:
        if must_check and not bench.check(candidate):
            raise TacticFailedError(f"{candidate.tactic} differs from the reference")
        return tuple(bench.measure(candidate, best_us))
    except TacticFailedError as error:
        logger.warning("Left out at %s: %s", sizes_of(bench.problem), error)
        return ()
