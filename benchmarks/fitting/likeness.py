"""Fits the constants for tactics with no roofline to the recorded expert layers. No GPU.

An evolution strategy weighs regret against time, in replays and under a model of the short timer.
"""

import argparse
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
KERNEL_TIME_PERCENT, MAX_KERNEL_TIME_PERCENT = 11.3, 12.0  # Of a sweep, that a replay spends.
UNSEEN = ("hint_weight", "hint_sd")  # They act between layers, and each is replayed alone.


def fit(recordings):
    start, random = shipped_constants(), np.random.default_rng(0)
    names = [name for name in asdict(start) if name not in UNSEEN]

    def constants(logs):
        pairs = zip(names, np.exp(logs), strict=True)
        return replace(start, **{n: float(f"{getattr(start, n) * by:.2g}") for n, by in pairs})

    centre, weights = np.zeros(len(names)), np.log((PAIRS + 0.5) / np.arange(1, PAIRS + 1))
    for generation in range(GENERATIONS):
        steps = random.normal(0, STEP * (1 - generation / GENERATIONS / 2), (PAIRS, len(names)))
        tried = centre + np.vstack([steps, -steps])
        losses = [_loss(recordings, constants(it), generation) + FIRMNESS * it @ it for it in tried]
        centre = np.average(tried[np.argsort(losses)[:PAIRS]], axis=0, weights=weights)
        print(f"Generation {generation}: {statistics.median(losses):.3f}", flush=True)
    return within_budget(recordings, constants(centre))


def within_budget(recordings, constants):
    """The loss only discourages overspending."""
    spent = (replayed(each, constants)["kernel_time_percent"] for each in recordings)
    if max(spent) <= MAX_KERNEL_TIME_PERCENT:
        return constants
    return within_budget(recordings, replace(constants, price=round(constants.price + 1e-4, 4)))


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
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fitting.likeness")
    parser.add_argument(
        "--without", nargs="+", default=[], metavar="LAYER", help="judge on these; write nothing"
    )
    left_out, layers = parser.parse_args().without, recorded_layers()
    fitted = fit([each for (layer, *_), each in layers.items() if layer not in left_out])
    for key, recording in layers.items():
        if key[0] in left_out:
            print(*key, replayed(recording, fitted), simulated(recording, fitted))
    if not left_out:
        write_file(CONSTANTS_FILE, f"{json.dumps(asdict(fitted), indent=1)}\n".encode())


if __name__ == "__main__":
    main()
