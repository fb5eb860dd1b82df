"""``autotune-model audit``"""

import random
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from autotune_model.cli.commands import Report
from autotune_model.cli.commands.arguments import non_negative_int, positive_int
from autotune_model.cli.commands.gpu_job import add_backends_argument, worker_gpu
from autotune_model.cli.commands.warmup_report import format_regret
from autotune_model.cli.labels import kind_of
from autotune_model.cli.text_table import format_table
from autotune_model.measure.gpu import Gpu, NoRoomError
from autotune_model.measure.replay import regret_percent
from autotune_model.store.gpu_store import Store
from autotune_model.store.winners import Winner
from autotune_model.tactics.candidate import Tactic
from autotune_model.tactics.errors import InputError, TacticFailedError
from autotune_model.tactics.problem import Problem, layer_of
from autotune_model.tuning.audit import Audited, audit, flips, tune_afresh
from autotune_model.tuning.tuner import Options

HEADER = ("problem", "N", "K", "M", "saved", "us", "sweep's best", "us", "regret %")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--sample",
        type=positive_int,
        default=12,
        metavar="N",
        help="saved winners to check (default: 12)",
    )
    parser.add_argument("--seed", type=non_negative_int, default=0, help="picks the sample")
    parser.add_argument(
        "--tunes",
        type=non_negative_int,
        default=10,
        metavar="N",
        help="fresh tunes over which to count flips, or 0 (default: 10)",
    )
    add_backends_argument(parser)


def run(args: Namespace) -> Report:
    with worker_gpu(0, args.backends) as gpu:
        store = Store(gpu.setup)
        saved = sorted(store.winners(), key=lambda winner: winner.problem)
        if not saved:
            name = store.setup.device.name
            raise InputError(f"no winners are saved for {name} and these backends: run warmup")
        sample = random.Random(args.seed).sample(saved, min(args.sample, len(saved)))
        try:
            fresh = _fresh_picks(gpu, store, sample, args.tunes)
            picks = {each.problem: [each.tactic, *fresh[each.problem]] for each in sample}
            audited = audit(gpu, store.quarantine, picks)
        except (NoRoomError, TacticFailedError) as error:
            raise InputError(str(error)) from None
    rows = [_row(problem, picks[problem][0], each) for problem, each in audited.items()]
    summary: dict[str, Any] = {"broken": sum(row["regret"] is None for row in rows)}
    if regrets := [row["regret"] for row in rows if row["regret"] is not None]:
        summary["regret_percent"] = regret_percent(regrets)
    if args.tunes:
        summary["flips"] = {"tunes": args.tunes, **flips(fresh, audited)}
    data = {"device": store.setup.device.name, "problems": rows, "summary": summary}
    return Report(data, _text(rows, summary), exit_code=1 if summary["broken"] else 0)


def _fresh_picks(
    gpu: Gpu, store: Store, sample: Sequence[Winner], tunes: int
) -> dict[Problem, list[Tactic]]:
    """Whole layers are tuned, as in a warm-up, where each bucket learns from the others."""
    max_rows = {layer_of(each.problem): max(store.winners_of(each.problem)) for each in sample}
    picks: dict[Problem, list[Tactic]] = {winner.problem: [] for winner in sample}
    for _ in range(tunes):
        tuner = tune_afresh(gpu, store.quarantine, max_rows, Options())
        for problem, tactics in picks.items():
            tactics.append(tuner.tune(problem).outcome.chosen.tactic)
    return picks


def _row(problem: Problem, saved: Tactic, audited: Audited) -> dict[str, Any]:
    return {
        **asdict(problem),
        "kind": kind_of(problem),
        "candidates": audited.candidate_count,
        "chosen": [saved[0], repr(saved[1])],
        "latency_us": audited.retimed_us.get(saved),
        "best": [audited.best[0], repr(audited.best[1])],
        "best_us": audited.retimed_us[audited.best],
        "regret": audited.regret(saved),
    }


def _text(rows: Sequence[dict[str, Any]], summary: dict[str, Any]) -> str:
    cells = [
        [
            *(row["kind"], row["n"], row["k"], row["m"]),
            *(" ".join(row["chosen"]), row["latency_us"], " ".join(row["best"]), row["best_us"]),
            None if row["regret"] is None else 100 * row["regret"],
        ]
        for row in rows
    ]
    lines = [format_table(HEADER, cells), ""]
    if "regret_percent" in summary:
        lines.append(f"Regret: {format_regret(summary['regret_percent'])}.")
    if summary["broken"]:
        lines.append(f"{summary['broken']} saved winners no longer work: run warmup --retune.")
    if "flips" in summary:
        lines.append(
            "Over {tunes} fresh tunes, {flip_rate_percent:.1f}% of picks differed from the "
            "commonest, by {mean_gap_percent:.2f}% in latency on average and "
            "{worst_gap_percent:.2f}% at worst.".format_map(summary["flips"])
        )
    return "\n".join(lines)
