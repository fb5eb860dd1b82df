"""Splits a sweep into models of four shapes, each with tables that have never seen them."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Any

from autotune_model.cost_models.predictor import Predictor
from autotune_model.cost_models.tables import Table, table_from_rows
from autotune_model.measure import scoring as evaluation
from autotune_model.measure.replay import Recording, regret_percent
from autotune_model.search import Bench, Outcome, Search
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.device import Device
from autotune_model.tactics.geometry import Geometry
from autotune_model.tactics.problem import Problem

DATA = Path(__file__).parents[1] / "data"
SHAPES_PER_MODEL = 4


@dataclass(frozen=True)
class Model:
    sweep: Table
    tables: Sequence[Table]


@dataclass(frozen=True)
class WarmUp:
    recording: Recording
    search: Search
    outcomes: Sequence[Outcome]

    @property
    def regrets(self) -> list[float]:
        return [self.recording.regret(each.problem, each.chosen) for each in self.outcomes]


def models(sweep: Table, tables_from: Table | None, seed: int = 0) -> Iterator[Model]:
    shapes = sorted({(each.problem.n, each.problem.k) for each in sweep.conditions})
    Random(seed).shuffle(shapes)
    for first in range(0, len(shapes), SHAPES_PER_MODEL):
        own = shapes[first : first + SHAPES_PER_MODEL]
        others = [_with_shapes(tables_from, own, False)] if tables_from else []
        yield Model(_with_shapes(sweep, own, True), others)


def warm_up(
    model: Model,
    bench_of: Callable[[Recording, Problem], Bench] = Recording.bench,
    device: Device | None = None,
    **options: Any,
) -> WarmUp:
    """From a fresh tuner, with nothing compiled."""
    recording = Recording(model.sweep)
    search = Search(
        Predictor(device or recording.device, model.tables, recording.timing_mode), **options
    )
    outcomes = [
        search.tune(problem, recording.candidates(problem), bench_of(recording, problem))
        for problem in recording.problems()
    ]
    return WarmUp(recording, search, outcomes)


def score(warm_ups: Sequence[WarmUp]) -> dict[str, float]:
    outcomes = [outcome for each in warm_ups for outcome in each.outcomes]
    compiled = [evaluation.compiled_tactics(each.outcomes) for each in warm_ups]
    regrets = regret_percent([regret for each in warm_ups for regret in each.regrets])
    return {
        "problems": len(outcomes),
        "timings": statistics.fmean(len(each.measurements) for each in outcomes),
        **{f"{name}_regret_pct": percent for name, percent in regrets.items()},
        "tactics_compiled": statistics.fmean(map(len, compiled)),
        "most_tactics_compiled": max(map(len, compiled)),
        "compiles": statistics.fmean(len(set(each.values())) for each in compiled),
    }


def families(sweep: Table) -> dict[str, Table]:
    """Tactics compete only within one operand type and operator."""
    names = [f"{each.problem.dtype} {each.problem.op}" for each in sweep.conditions]
    return {name: sweep.select([each == name for each in names]) for name in sorted(set(names))}


def with_tactics(table: Table, keep: Callable[[Candidate], bool]) -> Table:
    is_kept = [keep(candidate) for candidate in table.candidates]
    rows = table.rows.filter([is_kept[number] for number in table.candidate_of_row.tolist()])
    return table_from_rows(rows, "part of a sweep")


def with_opaque_libraries(model: Model) -> Model:
    """Ranked tactics keep only their rank, as TensorRT-LLM presents cuBLASLt's."""

    def blanked(candidate: Candidate) -> Candidate:
        position = candidate.geometry.list_position
        if position is None:
            return candidate
        return replace(candidate, geometry=Geometry(list_position=position))

    sweep, *tables = (
        replace(table, candidates=[blanked(each) for each in table.candidates])
        for table in (model.sweep, *model.tables)
    )
    return Model(sweep, tables)


def one_line(figures: dict[str, Any]) -> str:
    return (
        "{timings:.2f} timings, regret {mean_regret_pct:.2f} / {p95_regret_pct:.1f} / "
        "{worst_regret_pct:.1f} %, {tactics_compiled:.1f} tactics compiled "
        "(at most {most_tactics_compiled}) in {compiles:.1f} compiles"
    ).format_map(figures)


def _with_shapes(table: Table, shapes: Sequence[tuple[int, int]], is_among: bool) -> Table:
    return table.select([((p.n, p.k) in shapes) == is_among for _, _, p in table.conditions])
