"""Recorded expert layers, replayed as they are or under a model of the hosts' short timer."""

from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from autotune_model.cost_models.predictor import Predictor
from autotune_model.cost_models.tables import table_from_rows
from autotune_model.measure.replay import Recording, regret_percent, replay
from autotune_model.measure.scoring import summarize
from autotune_model.search import Search
from benchmarks.harness.held_out import DATA

# Of FlashInfer's fused MoE on an H100's host.
LAUNCH_US, EVENT_US, ROUND_US = 35.0, 12.0, 800.0
# Of one launch, once the cycle of dummy routings is taken out. More tokens even out the rest.
FEW_TOKENS, FEW_TOKENS_SD, MANY_TOKENS_SD = 32, 0.015, 0.007


@cache
def recorded_layers():
    """By (layer, dtype, most tokens)."""
    found = {}
    for path in sorted(DATA.glob("h100-fused-moe*.parquet")):
        table = pq.read_table(path)
        layers = zip(table["layer"].to_pylist(), table["dtype"].to_pylist(), strict=True)
        for layer, dtype in dict.fromkeys(layers):
            rows = table.filter((pc.field("layer") == layer) & (pc.field("dtype") == dtype))
            recording = Recording(table_from_rows(rows, path.name))
            found[layer, dtype, pc.max(rows["m"]).as_py()] = recording
    return found


def replayed(recording, constants=None):
    """Each timing costs one launch, and gives the recorded latency."""
    summary = summarize(recording, replay(recording, _search(recording, constants)))
    return {"kernel_time_percent": summary["kernel_time_percent"], **summary["regret_percent"]}


def simulated(recording, constants=None, seed=0):
    """Timings come in batches, with noise, and cost what they would in a host."""
    search, random = _search(recording, constants), np.random.default_rng(seed)
    regrets, spent_us = [], 0.0
    for problem in recording.problems():
        candidates, bench = recording.candidates(problem), _NoisyBench(recording, problem, random)
        _, winner = search.run_trial(problem, candidates, bench)
        regrets.append(recording.regret(problem, candidates[winner]))
        spent_us += bench.spent_us
    return {"ms_a_problem": spent_us / 1e3 / len(regrets), **regret_percent(regrets)}


def _search(recording, constants):
    predictor = Predictor(recording.device, (), recording.timing_mode)
    if constants:
        predictor.general.constants["signature"] = constants
    return Search(predictor)


@dataclass
class _NoisyBench:
    recording: Recording
    problem: object
    random: np.random.Generator
    spent_us: float = field(default=0.0, init=False)

    def is_compiled(self, candidate):
        return True

    def check(self, candidate):
        return True

    def cost_us(self, latency_us, launches):
        return latency_us.clip(LAUNCH_US) * launches + EVENT_US

    def measure_batch(self, candidates, launches, expected_us):
        true_us = np.array([self.recording.latency_us(self.problem, each) for each in candidates])
        self.spent_us += ROUND_US + self.cost_us(true_us, np.array(launches)).sum()
        sd = FEW_TOKENS_SD if self.problem.m <= FEW_TOKENS else MANY_TOKENS_SD
        return (true_us * self.random.lognormal(0, sd / np.sqrt(launches))).tolist()
