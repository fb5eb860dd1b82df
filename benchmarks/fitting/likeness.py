"""Fits the constants for tactics with no roofline to the recorded expert layers. No GPU.

An evolution strategy weighs regret against time, in replays and under a model of the short timer.
It starts from the shipped constants, so only layers that were never recorded can judge them.
"""

import json
import statistics
from dataclasses import asdict, replace

import numpy as np

from autotune_model.cost_models.general.constants import CONSTANTS_FILE, shipped_constants
from autotune_model.files.atomic import write_file
from benchmarks.harness.moe_replay import recorded_layers, replayed, simulated

GENERATIONS, PAIRS, STEP = 24, 8, 0.3
FIRMNESS = 0.01  # With which each log constant is held to its start.
PERCENT_PER_MS = 0.2  # Of regret, that a millisecond on each problem must save.
KERNEL_TIME_PERCENT = 11.3  # Of a sweep, past which a replay's time counts as a loss.
LIMITS = {"kernel_time_percent": 12, "mean": 0.3, "p95": 2, "worst": 13}
PRICES, PRICE_TRIES = ("price", "price_exponent", "spread_exponent"), 120
UNSEEN = ("hint_weight", "hint_sd")  # They act between layers, and each is replayed alone.


def fit(recordings):
    start, random = shipped_constants(), np.random.default_rng(0)
    names = [name for name in asdict(start) if name not in UNSEEN]
    centre, weights = np.zeros(len(names)), np.log((PAIRS + 0.5) / np.arange(1, PAIRS + 1))
    for generation in range(GENERATIONS):
        steps = random.normal(0, STEP * (1 - generation / GENERATIONS / 2), (PAIRS, len(names)))
        tried = centre + np.vstack([steps, -steps])
        losses = [
            _loss(recordings, _scaled(start, names, each), generation) + FIRMNESS * each @ each
            for each in tried
        ]
        centre = np.average(tried[np.argsort(losses)[:PAIRS]], axis=0, weights=weights)
        print(f"Generation {generation}: {statistics.median(losses):.3f}", flush=True)
    return within_budget(recordings, _scaled(start, names, centre))


def within_budget(recordings, constants):
    """The prices of single timings, for the layer that fares worst. They change no batch."""

    def worst(each):
        results = (replayed(recording, each) for recording in recordings)
        return max(result[name] / limit for result in results for name, limit in LIMITS.items())

    random, least = np.random.default_rng(0), worst(constants)
    for _ in range(PRICE_TRIES):
        tried = _scaled(constants, PRICES, random.normal(0, STEP, len(PRICES)))
        if (share := worst(tried)) < least:
            constants, least = tried, share
    return constants


def _scaled(constants, names, logs):
    pairs = zip(names, np.exp(logs), strict=True)
    return replace(constants, **{n: float(f"{getattr(constants, n) * by:.2g}") for n, by in pairs})


def _loss(recordings, constants, seed):
    losses = []
    for recording in recordings:
        live, replay = simulated(recording, constants, seed), replayed(recording, constants)
        overspent = max(replay["kernel_time_percent"] - KERNEL_TIME_PERCENT, 0)
        time_loss = PERCENT_PER_MS * live["ms_a_problem"] + 0.2 * overspent
        losses.append(_regret(live) + _regret(replay) ** 2 + time_loss)
    return statistics.fmean(losses)


def _regret(percent):
    return percent["mean"] + 0.1 * percent["p95"] + 0.03 * percent["worst"]


def main():
    fitted = fit(list(recorded_layers().values()))
    write_file(CONSTANTS_FILE, f"{json.dumps(asdict(fitted), indent=1)}\n".encode())


if __name__ == "__main__":
    main()
