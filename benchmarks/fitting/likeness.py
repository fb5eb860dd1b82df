"""Fits the constants for tactics with no roofline, by an evolution strategy. No GPU.

It starts from the shipped constants, so only recordings that it never reads can judge them.
"""

import argparse
import json
import statistics
from dataclasses import asdict, replace

import numpy as np

from autotune_model.cost_models.general.constants import CONSTANTS_FILE, shipped_constants
from autotune_model.files.atomic import write_file
from benchmarks.harness import config_replay, moe_replay

GENERATIONS, PAIRS, STEP = 24, 8, 0.3
FIRMNESS = 0.01  # With which each log constant is held to its start.
HINTS = ("hint_weight", "hint_sd")
SINGLE_PRICES = ("price", "price_exponent", "spread_exponent")
BATCH_PRICES = ("live_price", "live_exponent", "launch_factor")
# Regret, in percent, that each of these must save.
PER_MS, PER_TIMING, PER_COMPILE = 0.2, 0.04, 0.02
KERNEL_TIME_PERCENT = 11.3  # Of a sweep, past which a replay's time counts as a loss.
LIMITS = {"kernel_time_percent": 12, "mean": 0.3, "p95": 2, "worst": 13}
PRICE_TRIES = 120


def fit_signature(start):
    """To the expert layers. Each is replayed alone, so hints play no part."""
    recordings = moe_replay.recorded_layers().values()

    def loss(constants, seed):
        for recording in recordings:
            live = moe_replay.simulated(recording, constants, seed)
            replay = moe_replay.replayed(recording, constants)
            overspent = max(replay["kernel_time_percent"] - KERNEL_TIME_PERCENT, 0)
            time_loss = PER_MS * live["ms_a_problem"] + 0.2 * overspent
            yield _regret(live) + _regret(replay) ** 2 + time_loss

    def worst(constants):
        results = (moe_replay.replayed(recording, constants) for recording in recordings)
        return max(result[name] / limit for result in results for name, limit in LIMITS.items())

    # The prices of single timings change no batch, and are set for the layer that fares worst.
    fitted, random = _evolve(start, loss, held=HINTS), np.random.default_rng(0)
    least = worst(fitted)
    for _ in range(PRICE_TRIES):
        tried = _scaled(fitted, SINGLE_PRICES, random.normal(0, STEP, len(SINGLE_PRICES)))
        if (share := worst(tried)) < least:
            fitted, least = tried, share
    return fitted


def fit_parameters(start):
    """To three Triton families, with any roofline hidden."""

    def loss(constants, generation):
        for family in config_replay.FITTED:
            for seed in range(3 * generation, 3 * generation + 3):
                result = config_replay.replayed(family, constants, seed)
                cost = PER_TIMING * result["timings"] + PER_COMPILE * result["compiles"]
                yield _regret(result) + cost

    return _evolve(start, loss, held=BATCH_PRICES)


def _evolve(start, losses_of, held):
    names, random = [name for name in asdict(start) if name not in held], np.random.default_rng(0)
    centre, weights = np.zeros(len(names)), np.log((PAIRS + 0.5) / np.arange(1, PAIRS + 1))
    for generation in range(GENERATIONS):
        steps = random.normal(0, STEP * (1 - generation / GENERATIONS / 2), (PAIRS, len(names)))
        tried = centre + np.vstack([steps, -steps])
        losses = [
            statistics.fmean(losses_of(_scaled(start, names, logs), generation))
            + FIRMNESS * logs @ logs
            for logs in tried
        ]
        centre = np.average(tried[np.argsort(losses)[:PAIRS]], axis=0, weights=weights)
        print(f"Generation {generation}: {statistics.median(losses):.3f}", flush=True)
    return _scaled(start, names, centre)


def _scaled(constants, names, logs):
    pairs = zip(names, np.exp(logs), strict=True)
    return replace(constants, **{n: float(f"{getattr(constants, n) * by:.2g}") for n, by in pairs})


def _regret(percent):
    return percent["mean"] + 0.1 * percent["p95"] + 0.03 * percent["worst"]


def main():
    fits = {"signature": fit_signature, "parameters": fit_parameters}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fitting.likeness")
    parser.add_argument("kind", choices=fits, help="what tells the tactics apart")
    kind, constants = parser.parse_args().kind, dict(shipped_constants())
    constants[kind] = fits[kind](constants[kind])
    saved = {name: asdict(each) for name, each in constants.items()}
    write_file(CONSTANTS_FILE, f"{json.dumps(saved, indent=1)}\n".encode())


if __name__ == "__main__":
    main()
