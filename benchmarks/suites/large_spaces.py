"""One config space of thousands, beside Optuna's TPE and Kernel Tuner's strategies. No GPU.

The rivals need `pip install optuna kernel-tuner`.
"""

import json
import math
import random
import statistics
import time
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq

from autotune_model.cost_models.predictor import Predictor
from autotune_model.search import Search
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.errors import TacticFailedError
from autotune_model.tactics.known_devices import KNOWN_DEVICES
from autotune_model.tactics.problem import Problem

OUR_TIMINGS, RIVALS_TIMINGS = 100, 200
STRATEGIES = ("genetic_algorithm", "pso", "dual_annealing", "simulated_annealing", "random_sample")
_FAILED = {"__error__": "RuntimeFailedConfig"}


class Space(NamedTuple):
    names: Sequence[str]
    latency_us: dict[tuple[Any, ...], float]  # Infinite for a config that fails.

    @property
    def values(self) -> dict[str, list[Any]]:
        columns = zip(*self.latency_us, strict=True)
        return {name: sorted(set(each)) for name, each in zip(self.names, columns, strict=True)}


class SpaceBench(NamedTuple):
    space: Space
    tried: set[Any]

    def is_compiled(self, candidate: Candidate) -> bool:
        return True

    def compile_ahead(self, candidates: Sequence[Candidate]) -> None:
        """Nothing needs it."""

    def measure(self, candidate: Candidate, best_us: float | None) -> Sequence[float]:
        self.tried.add(candidate.sub_tactic)
        if math.isinf(latency_us := self.space.latency_us[candidate.sub_tactic]):  # type: ignore[index]
            raise TacticFailedError("it failed when it was recorded")
        return (latency_us,)

    def check(self, candidate: Candidate) -> bool:
        return True


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", type=Path, nargs="+", help="with problem, config and latency_us")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=TUNERS, default=list(TUNERS))


def run(args: Namespace) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """A config that fails counts as a timing. One that the space rules out is free."""
    rows = []
    for name, space in _spaces(args.files):
        best_us = min(space.latency_us.values())
        for tuner in args.only:
            for seed in range(args.seeds):
                started_s = time.process_time()
                tried = TUNERS[tuner](space, seed)
                regret = min(space.latency_us[each] for each in tried) / best_us - 1
                rows.append(
                    {
                        "space": name,
                        "tuner": tuner,
                        "timings": len(tried),
                        "regret_pct": 100 * regret,
                    }
                    | {"seconds": time.process_time() - started_s}
                )
    return rows, {tuner: _line([r for r in rows if r["tuner"] == tuner]) for tuner in args.only}


def ours(space: Space, seed: int) -> set[Any]:
    configs = random.Random(seed).sample(list(space.latency_us), len(space.latency_us))
    candidates = [
        Candidate("", each, parameters=tuple(zip(space.names, each, strict=True)))
        for each in configs
    ]
    bench = SpaceBench(space, set())
    search = Search(Predictor(KNOWN_DEVICES[0]), max_timings=OUR_TIMINGS)
    search.tune(Problem(1, op="kernel"), candidates, bench)
    return bench.tried


def optuna_tpe(space: Space, seed: int) -> set[Any]:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, multivariate=True))
    values, tried = space.values, set()
    for _ in range(5 * RIVALS_TIMINGS):
        trial = study.ask()
        config = tuple(each[trial.suggest_int(n, 0, len(each) - 1)] for n, each in values.items())
        study.tell(trial, space.latency_us.get(config, math.inf))
        if config in space.latency_us:
            tried.add(config)
        if len(tried) == RIVALS_TIMINGS:
            break
    return tried


def kernel_tuner(strategy: str, space: Space, seed: int) -> set[Any]:
    """Its own strategies, with their default options, in its simulation mode."""
    from kernel_tuner import interface
    from kernel_tuner.searchspace import Searchspace

    random.seed(seed)
    np.random.seed(seed)
    values, cache = space.values, {}
    for config, latency_us in space.latency_us.items():
        result = {"time": latency_us / 1e3} if latency_us < math.inf else _FAILED
        cache[",".join(map(str, config))] = dict(zip(values, config, strict=True)) | result
    listed = Searchspace(None, None, None, from_cache={"tune_params": values, "cache": cache})
    with (
        patch.object(interface, "Searchspace", return_value=listed),
        patch.object(interface.util, "process_cache", return_value=cache),
        patch.object(interface.util, "close_cache"),
        warnings.catch_warnings(action="ignore"),
    ):
        results, _ = interface.tune_kernel(
            *("kernel", "", 1, [], values),
            **{"lang": "C", "quiet": True, "cache": "unused.json", "simulation_mode": True},
            strategy=strategy,
            strategy_options={"max_fevals": RIVALS_TIMINGS},
        )
    return {tuple(each[name] for name in values) for each in results} & space.latency_us.keys()


TUNERS: dict[str, Callable[[Space, int], set[Any]]] = {
    "ours": ours,
    "optuna": optuna_tpe,
    **{name: partial(kernel_tuner, name) for name in STRATEGIES},
}


def _spaces(paths: Sequence[Path]) -> Iterator[tuple[str, Space]]:
    for path in paths:
        spaces: dict[str, Space] = {}
        for row in pq.read_table(path).to_pylist():
            config = json.loads(row["config"])
            space = spaces.setdefault(row["problem"], Space(list(config), {}))
            space.latency_us[tuple(config.values())] = row["latency_us"]
        yield from spaces.items()


def _line(rows: Sequence[dict[str, Any]]) -> str:
    regrets = [row["regret_pct"] for row in rows]
    timings, seconds = (
        statistics.fmean(row[name] for row in rows) for name in ("timings", "seconds")
    )
    return (
        f"{timings:.0f} timings, regret {statistics.fmean(regrets):.1f}% mean, "
        f"{statistics.median(regrets):.1f}% median, {max(regrets):.0f}% worst, {seconds:.2f} s"
    )
