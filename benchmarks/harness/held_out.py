"""Splits a sweep into models of four shapes, each with tables that have never seen them."""

import json
import statistics
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, groupby
from pathlib import Path
from random import Random
from typing import Any

from autotune_model.cost_models.learning.constants import Constants, constants_from
from autotune_model.cost_models.predictor import Predictor
from autotune_model.cost_models.tables import (
    SHIPPED_FOLDER,
    Table,
    read_table,
    table_from_rows,
    table_of,
)
from autotune_model.measure import scoring as evaluation
from autotune_model.measure.replay import Recording, regret_percent
from autotune_model.search import Bench, Outcome, Search
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.device import Device
from autotune_model.tactics.geometry import Geometry
from autotune_model.tactics.problem import Problem, layer_of

DATA = Path(__file__).parents[1] / "data"
SHAPES_PER_MODEL = 4
LEFT_OUT_FILE = DATA / "left_out_constants.json"

# Each GEMM family's sweep on an H100, and its operand type where the file holds several.
FAMILIES = {
    "ours": (SHIPPED_FOLDER / "h100.parquet", "nvfp4"),
    "our experts": (SHIPPED_FOLDER / "h100-grouped.parquet", "nvfp4"),
    "bf16": (DATA / "h100.parquet", "bfloat16"),
    "Triton NVFP4": (DATA / "h100.parquet", "w4a16_nvfp4"),
    "Triton FP8": (DATA / "families/triton-fp8.parquet", "fp8"),
    "Triton TMA": (DATA / "families/triton-tma.parquet", "float16"),
    "Triton experts": (DATA / "families/triton-experts.parquet", "float16"),
}

_Shape = tuple[int, int, tuple[tuple[str, int], ...]]


@dataclass(frozen=True)
class Model:
    sweep: Table
    tables: Sequence[Table]
    constants: Constants | None = None  # The shipped ones.

    def predictor(self, recording: Recording, device: Device | None = None) -> Predictor:
        return Predictor(
            device or recording.device, self.tables, recording.timing_mode, self.constants
        )


@dataclass(frozen=True)
class WarmUp:
    recording: Recording
    search: Search
    outcomes: Sequence[Outcome]

    @property
    def regrets(self) -> list[float]:
        return [self.recording.regret(each.problem, each.chosen) for each in self.outcomes]


@cache
def family_sweep(name: str) -> Table:
    path, dtype = FAMILIES[name]
    table = read_table(path)
    return table.select([each.problem.dtype == dtype for each in table.conditions])


def left_out_constants(name: str) -> Constants:
    """Fitted on all the other families."""
    return constants_from(json.loads(LEFT_OUT_FILE.read_bytes())[name])


def models(
    sweep: Table, tables_from: Table | None, seed: int = 0, constants: Constants | None = None
) -> Iterator[Model]:
    shapes = sorted({_shape(each.problem) for each in sweep.conditions})
    Random(seed).shuffle(shapes)
    for first in range(0, len(shapes), SHAPES_PER_MODEL):
        own = shapes[first : first + SHAPES_PER_MODEL]
        others = [_with_shapes(tables_from, own, False)] if tables_from else []
        yield Model(_with_shapes(sweep, own, True), others, constants)


def warm_up(
    model: Model,
    bench_of: Callable[[Recording, Problem], Bench] = Recording.bench,
    device: Device | None = None,
    first_layer: int = 0,
    **options: Any,
) -> WarmUp:
    """From a fresh tuner, with nothing compiled."""
    recording = Recording(model.sweep)
    search = Search(model.predictor(recording, device), **options)
    layers = deque(list(each) for _, each in groupby(recording.problems(), key=layer_of))
    layers.rotate(-first_layer)
    outcomes = [
        search.tune(problem, recording.candidates(problem), bench_of(recording, problem))
        for problem in chain.from_iterable(layers)
    ]
    return WarmUp(recording, search, outcomes)


def stored_timings(earlier: WarmUp) -> Table:
    """What it would leave in the timing store."""
    table = table_of([timing for each in earlier.outcomes for timing in each.measurements])
    return replace(table, is_search_log=True)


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
    return replace(model, sweep=sweep, tables=tables)


def one_line(figures: dict[str, Any]) -> str:
    return (
        "{timings:.2f} timings, regret {mean_regret_pct:.2f} / {p95_regret_pct:.1f} / "
        "{worst_regret_pct:.1f} %, {tactics_compiled:.1f} tactics compiled "
        "(at most {most_tactics_compiled}) in {compiles:.1f} compiles"
    ).format_map(figures)


def _shape(problem: Problem) -> _Shape:
    return problem.n, problem.k, problem.sizes


def _with_shapes(table: Table, shapes: Sequence[_Shape], is_among: bool) -> Table:
    return table.select([(_shape(p) in shapes) == is_among for _, _, p in table.conditions])
