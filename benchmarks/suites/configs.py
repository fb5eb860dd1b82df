"""Triton families that the fit never reads, as configs with no roofline. No GPU."""

import statistics

from benchmarks.harness.config_replay import LEFT_OUT, replayed

SEEDS = range(100, 112)


def add_arguments(parser):
    """It takes none."""


def run(args):
    rows = []
    for family in LEFT_OUT:
        for in_rounds in (True, False):
            runs = [replayed(family, seed=seed, in_rounds=in_rounds) for seed in SEEDS]
            means = {name: statistics.fmean(each[name] for each in runs) for name in runs[0]}
            del means["p95"]
            worst = max(each["worst"] for each in runs)
            rows.append({"family": family, "in_rounds": in_rounds, **means, "worst": worst})
    return rows, {"runs": rows}
