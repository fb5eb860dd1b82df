"""How good and how steady the picks are, judged by a full sweep. No torch."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tqdm import tqdm

from autotune_model.measure.gpu import Gpu
from autotune_model.measure.guarded import GuardedBench
from autotune_model.measure.stopwatch import Stopwatch
from autotune_model.store.gpu_store import Store
from autotune_model.store.quarantine import Quarantine
from autotune_model.tactics.candidate import Candidate, Tactic
from autotune_model.tactics.errors import TacticFailedError
from autotune_model.tactics.problem import Problem, layer_of, sizes_of
from autotune_model.tuning.sweep import fastest, sweep
from autotune_model.tuning.tuner import Options, Tuner

RETIMING_ROUNDS = 3


@dataclass(frozen=True, slots=True)
class Audited:
    candidate_count: int
    best: Tactic  # The sweep's winner.
    retimed_us: Mapping[Tactic, float]  # Of that and of each pick that still works.

    def regret(self, pick: Tactic) -> float | None:
        """Below zero if the pick beat the sweep's winner when both were timed again."""
        if pick not in self.retimed_us:
            return None
        return self.retimed_us[pick] / self.retimed_us[self.best] - 1


def audit(
    gpu: Gpu, quarantine: Quarantine, picks: Mapping[Problem, Iterable[Tactic]]
) -> dict[Problem, Audited]:
    """Sweep each problem, then time its winner and the picks afresh, taking turns."""
    audited = {}
    trusted: dict[Problem, set[Tactic]] = {}
    in_layers = sorted(picks, key=lambda problem: (layer_of(problem), problem.m))
    for problem in tqdm(in_layers, desc="Sweeping", unit="problem"):
        bench = GuardedBench(gpu, problem, quarantine, Stopwatch())
        # A pick from another bucket may be valid here and yet not listed.
        listed = {candidate.tactic: candidate for candidate in bench.candidates}
        picked = {tactic: listed.get(tactic, Candidate(*tactic)) for tactic in picks[problem]}
        picks_first = list((picked | listed).values())
        ranking = fastest(sweep(bench, picks_first, trusted.setdefault(layer_of(problem), set())))
        if not ranking:
            raise TacticFailedError(f"no tactic works for {sizes_of(problem)}")
        rivals = [ranking[0], *(each for each in ranking[1:] if each.tactic in picked)]
        audited[problem] = Audited(len(listed), ranking[0].tactic, _retimed_us(bench, rivals))
    return audited


def tune_afresh(
    gpu: Gpu, quarantine: Quarantine, max_rows: Mapping[Problem, int], options: Options
) -> Tuner:
    """One warm-up of these layers that neither reads nor saves winners."""
    store = Store(gpu.setup, on_disk=False)
    store.quarantine = quarantine
    tuner = Tuner(gpu, store, options)
    for layer, rows in max_rows.items():
        list(tuner.tune_layer(layer, rows))
    return tuner


def flips(
    picks: Mapping[Problem, Sequence[Tactic]], audited: Mapping[Problem, Audited]
) -> dict[str, float]:
    """How often a tune departs from a problem's commonest pick, and the gap between the two."""
    gaps = []
    for problem, tactics in picks.items():
        usual, _ = Counter(tactics).most_common(1)[0]
        times_us = audited[problem].retimed_us
        for tactic in tactics:
            if tactic != usual and {tactic, usual} <= times_us.keys():
                gaps.append(abs(times_us[tactic] / times_us[usual] - 1))
    return {
        "flip_rate_percent": 100 * len(gaps) / sum(map(len, picks.values())),
        "mean_gap_percent": 100 * statistics.fmean(gaps or [0.0]),
        "worst_gap_percent": 100 * max(gaps, default=0.0),
    }


def _retimed_us(bench: GuardedBench, rivals: Sequence[Candidate]) -> dict[Tactic, float]:
    samples: dict[Tactic, list[float]] = {rival.tactic: [] for rival in rivals}
    for _ in range(RETIMING_ROUNDS):
        for rival in rivals:
            samples[rival.tactic] += bench.measure(rival, None)
    return {tactic: statistics.median(each) for tactic, each in samples.items()}
