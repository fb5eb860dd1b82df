"""Tunes Llama 3.1 8B on the GPU several times, and judges the picks by a full sweep."""

import statistics
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any
from unittest import mock

import torch

from autotune_model.cli.commands.demo import LLAMA_8B, tables_without_llama
from autotune_model.cost_models.tables import Table
from autotune_model.measure.live import LiveGpu, numbered_gpu
from autotune_model.measure.replay import regret_percent
from autotune_model.ops import dispatcher
from autotune_model.store.quarantine import Quarantine
from autotune_model.tactics.candidate import Tactic
from autotune_model.tactics.problem import Problem
from autotune_model.tuning.audit import Audited, audit, flips, tune_afresh
from autotune_model.tuning.tuner import Options, Tuner

BUCKETS = [bucket for layer in LLAMA_8B for bucket in layer.buckets()]
# Neither a bucket nor half-way between two.
BETWEEN = [replace(layer.problem, m=m) for layer in LLAMA_8B for m in (11, 40, 150, 620)]


@dataclass(frozen=True)
class Tune:
    tuner: Tuner
    wall_s: float

    @property
    def timings(self) -> int:
        """Repeats, failures and the extra buckets all count."""
        outcomes = [tuned.outcome for tuned in self.tuner.results.values()]
        return sum(len(outcome.measurements) + len(outcome.failures) for outcome in outcomes)

    def pick(self, problem: Problem) -> Tactic:
        return self.tuner.results[problem].outcome.chosen.tactic


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--tunes", type=int, default=10, help="with tables (default: 10)")
    parser.add_argument("--tunes-without-tables", type=int, default=3, help="(default: 3)")


def run(args: Namespace) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    gpu = numbered_gpu(0, None)
    quarantine = Quarantine(None, gpu.setup.device.name)
    tables = tables_without_llama(gpu.setup.device.name)
    # The first tune of a process also loads libraries and kernels, so it is reported apart.
    first = _tune(gpu, quarantine, Options(tables=tables))
    cases = {
        "tables": [_tune(gpu, quarantine, Options(tables=tables)) for _ in range(args.tunes)],
        "no tables": [
            _tune(gpu, quarantine, Options(tables=[])) for _ in range(args.tunes_without_tables)
        ],
    }
    picks = {each: [t.pick(each) for tunes in cases.values() for t in tunes] for each in BUCKETS}
    start_s = time.perf_counter()
    audited = audit(gpu, quarantine, picks)
    sweep_s = time.perf_counter() - start_s
    between = _between_buckets(gpu, quarantine, first, tables)
    summary: dict[str, Any] = {
        "table_rows": sum(map(len, tables)),
        "full_sweep": {"timings": _sweep_size(audited), "wall_s": sweep_s},
        "first_tune": {"wall_s": first.wall_s, "seconds": dict(first.tuner.stopwatch.seconds)},
        **{case: _summary(tunes, audited) for case, tunes in cases.items() if tunes},
        "regret_percent_between_buckets": {
            case: _regret([row["regret"] for row in rows]) for case, rows in between.items()
        },
    }
    rows = [
        {"tune": number, **_row(case, problem, tune.pick(problem), audited[problem])}
        for case, tunes in cases.items()
        for number, tune in enumerate(tunes)
        for problem in BUCKETS
    ]
    return [*rows, *(row for each in between.values() for row in each)], summary


def _row(case: str, problem: Problem, pick: Tactic, audited: Audited) -> dict[str, Any]:
    return {
        "case": case,
        **asdict(problem),
        "chosen": repr(pick),
        "best": repr(audited.best),
        "best_us": audited.retimed_us[audited.best],
        "regret": audited.regret(pick),
    }


def _tune(gpu: LiveGpu, quarantine: Quarantine, options: Options) -> Tune:
    start_s = time.perf_counter()
    tuner = tune_afresh(
        gpu, quarantine, {each.problem: each.max_rows for each in LLAMA_8B}, options
    )
    gpu.close()
    return Tune(tuner, time.perf_counter() - start_s)


def _between_buckets(
    gpu: LiveGpu, quarantine: Quarantine, tune: Tune, tables: Sequence[Table]
) -> dict[str, list[dict[str, Any]]]:
    """What the op serves after that tune, beside the winner of the power of two below."""
    server = dispatcher.Dispatcher(torch.device("cuda", 0), None)
    server.store = tune.tuner.store
    with mock.patch("autotune_model.cost_models.tables.shipped_tables", return_value=tables):
        picks = {
            each: [server.choose(each)[0], tune.pick(replace(each, m=1 << each.m.bit_length() - 1))]
            for each in BETWEEN
        }
    audited = audit(gpu, quarantine, picks)
    return {
        name: [_row(name, each, picks[each][column], audited[each]) for each in BETWEEN]
        for column, name in enumerate(("served", "rounding down"))
    }


def _regret(regrets: Sequence[float | None]) -> dict[str, float]:
    known = [regret for regret in regrets if regret is not None]
    return {**regret_percent(known), "picks_that_did_not_run": len(regrets) - len(known)}


def _sweep_size(audited: Mapping[Problem, Audited]) -> int:
    return sum(each.candidate_count for each in audited.values())


def _summary(tunes: Sequence[Tune], audited: Mapping[Problem, Audited]) -> dict[str, Any]:
    picks = {problem: [tune.pick(problem) for tune in tunes] for problem in BUCKETS}
    regrets = [audited[problem].regret(pick) for problem in BUCKETS for pick in picks[problem]]
    timings = statistics.fmean(tune.timings for tune in tunes)
    typical = sorted(tunes, key=lambda tune: tune.wall_s)[len(tunes) // 2]
    return {
        "tunes": len(tunes),
        "problems": statistics.fmean(len(tune.tuner.results) for tune in tunes),
        "timings": timings,
        "times_fewer_timings": _sweep_size(audited) / timings,
        "wall_s": typical.wall_s,
        "seconds": dict(typical.tuner.stopwatch.seconds),
        "regret_percent": _regret(regrets),
        **flips(picks, audited),
    }
