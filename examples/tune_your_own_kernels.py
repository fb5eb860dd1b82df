"""Puts the search in front of a timer of your own. It needs neither torch nor a GPU.

The latencies here come from a made-up formula: replace ``time_us`` with a real measurement.
"""

import math
from itertools import product

from autotune_model.cost_models.predictor import Predictor
from autotune_model.search import Search
from autotune_model.tactics.buckets import token_buckets
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.geometry import Geometry
from autotune_model.tactics.known_devices import known_device
from autotune_model.tactics.problem import Problem

DEVICE = known_device("h100")
# The predictor reads the geometry. The sub-tactic is only a name, for you to launch by.
CANDIDATES = [
    Candidate("mine", tile, Geometry(*tile), family="mine")
    for tile in product((16, 32, 64, 128, 256), (32, 64, 128, 256), (64, 128))
]


def time_us(problem, tile):
    tile_m, tile_n, tile_k = tile
    tiles = math.ceil(problem.m / tile_m) * math.ceil(problem.n / tile_n)
    step_us = 0.05 + tile_k * (tile_m * tile_n + 64 * (tile_m + tile_n)) / 4e6
    return 3 + math.ceil(tiles / DEVICE.sm_count) * problem.k / tile_k * step_us


class MyBench:
    def __init__(self, problem):
        self.problem = problem

    def is_compiled(self, candidate):
        return True

    def compile_ahead(self, candidates):
        """A hint that these may be timed soon."""

    def measure(self, candidate, best_us):
        return [time_us(self.problem, candidate.sub_tactic)]

    def check(self, candidate):
        """Compare a would-be winner's result with your reference here."""
        return True


# One search for all the problems, so that each teaches the predictor about the next.
search = Search(Predictor(DEVICE, tables=[]))
for m in token_buckets(2048):
    problem = Problem(m, 4096, 4096)
    outcome = search.tune(problem, CANDIDATES, MyBench(problem))
    regret = outcome.latency_us / min(time_us(problem, each.sub_tactic) for each in CANDIDATES) - 1
    print(
        f"M={m}: tile {outcome.chosen.sub_tactic} after {len(outcome.measurements)} of "
        f"{len(CANDIDATES)} timings, {regret:.1%} slower than the best"
    )
