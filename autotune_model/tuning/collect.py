"""Sweeps problems into a perf table, keeping what is finished if it is stopped. No torch."""

import logging
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import pyarrow.parquet as pq
from tqdm import tqdm

from autotune_model.cost_models.table_schema import SCHEMA
from autotune_model.cost_models.tables import read_table, write_table
from autotune_model.files.atomic import remove_abandoned_drafts
from autotune_model.measure.gpu import Gpu, NoRoomError
from autotune_model.measure.guarded import GuardedBench
from autotune_model.measure.stopwatch import Stopwatch
from autotune_model.store.quarantine import Quarantine
from autotune_model.tactics.candidate import Candidate, Tactic
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.measurement import Measurement
from autotune_model.tactics.problem import Problem, layer_of
from autotune_model.tuning.ranks import Ranks
from autotune_model.tuning.sweep import fastest, sweep

logger = logging.getLogger(__name__)

SAVE_EVERY_S = 1.0


@dataclass(frozen=True, slots=True)
class Collected:
    rows: int  # In the table.
    new_rows: int
    unfinished: int  # Problems left for a rerun, by the time limit or an error.
    seconds: dict[str, float]  # Of this rank, by activity.


def collect(
    gpu: Gpu,
    quarantine: Quarantine,
    problems: Sequence[Problem],
    output: Path,
    ranks: Ranks,
    time_limit_s: float | None = None,
) -> Collected:
    """Add to ``output`` whatever it lacks. Until the end, rows wait in a folder beside it."""
    deadline_s = time.monotonic() + (time_limit_s or math.inf)
    parts = Path(f"{output}.parts")
    saved = _saved_rows(output, parts)
    parts.mkdir(parents=True, exist_ok=True)
    saved = _latest(row for rows in ranks.gather(saved) for row in rows)
    sweeper = _Sweeper(gpu, quarantine, saved)
    mine = ranks.share(problems, ranks.peers(sweeper.setup))
    new: list[Measurement] = []
    unfinished = len(mine)
    with tqdm(mine, desc="Collecting", unit="problem", disable=ranks.rank > 0) as progress:
        for rows in _saved_in_parts(sweeper.sweep_until(progress, deadline_s), parts):
            new += rows
            unfinished -= 1
    shares = ranks.gather((new, unfinished))
    new = [row for rows, _ in shares for row in rows]
    table = _latest([*saved, *new])
    if ranks.rank == 0 and table:
        write_table(output, table)
    ranks.gather(None)  # The parts may go only once the table is written.
    for part in parts.glob("*.parquet"):
        part.unlink(missing_ok=True)
    with suppress(OSError):
        remove_abandoned_drafts(parts)
        parts.rmdir()
    unfinished = sum(left for _, left in shares)
    return Collected(len(table), len(new), unfinished, dict(sweeper.stopwatch.seconds))


class _Sweeper:
    def __init__(self, gpu: Gpu, quarantine: Quarantine, saved: Iterable[Measurement]) -> None:
        self.setup = gpu.setup
        self.stopwatch = Stopwatch()
        self._gpu = gpu
        self._quarantine = quarantine
        self._trusted: defaultdict[Problem, set[Tactic]] = defaultdict(set)
        self._last_places: dict[Candidate, int] = {}
        self._done: defaultdict[Problem, set[tuple[Tactic, str]]] = defaultdict(set)
        conditions = (self.setup.device.name, self.setup.timing_mode)
        for row in saved:
            if (row.device_name, row.timing_mode) == conditions:
                self._done[row.problem].add((row.candidate.tactic, row.candidate.version))

    def sweep_until(
        self, problems: Iterable[Problem], deadline_s: float
    ) -> Iterator[list[Measurement]]:
        """The new rows of each problem that is finished."""
        for problem in problems:
            if time.monotonic() >= deadline_s:
                return
            try:
                yield self._missing_rows(problem)
            except (InputError, NoRoomError) as error:
                logger.warning("Skipped: %s", error)

    def _missing_rows(self, problem: Problem) -> list[Measurement]:
        bench = GuardedBench(self._gpu, problem, self._quarantine, self.stopwatch)
        done = self._done[problem]
        missing = [each for each in bench.candidates if (each.tactic, each.version) not in done]
        # The last problem's leaders go first, so that most others are clear losers at once.
        missing.sort(key=lambda candidate: self._last_places.get(candidate, math.inf))
        samples = sweep(bench, missing, self._trusted[layer_of(problem)])
        self._last_places = {each: place for place, each in enumerate(fastest(samples))}
        name, mode = self.setup.device.name, self.setup.timing_mode
        return [
            Measurement(name, problem, each, statistics.median(samples[each]), samples[each], mode)
            for each in bench.candidates
            if each in samples
        ]


def _saved_rows(output: Path, parts: Path) -> list[Measurement]:
    rows = list(read_table(output)) if output.exists() else []
    if rows:
        others = [name for name in pq.read_schema(output).names if name not in SCHEMA.names]
        if others or len(_latest(rows)) < len(rows):
            extra = f"its column {others[0]}" if others else "its repeated timings"
            raise InputError(f"adding to {output} would lose {extra}; name another file")
    return rows + [row for path in sorted(parts.glob("*.parquet")) for row in read_table(path)]


def _saved_in_parts(
    batches: Iterable[list[Measurement]], parts: Path
) -> Iterator[list[Measurement]]:
    unsaved: list[Measurement] = []
    saved_at_s = -math.inf

    def save() -> None:
        if unsaved:
            write_table(parts / f"{time.time_ns():020}-{uuid4().hex}.parquet", unsaved)
            unsaved.clear()

    try:
        for rows in batches:
            unsaved += rows
            if time.monotonic() - saved_at_s >= SAVE_EVERY_S:
                save()
                saved_at_s = time.monotonic()
            yield rows
    finally:
        save()


def _latest(rows: Iterable[Measurement]) -> list[Measurement]:
    """The last row of each tactic on each problem, so a changed kernel's replaces the old."""
    by_key = {
        (row.device_name, row.timing_mode, row.problem, row.candidate.tactic): row for row in rows
    }
    return list(by_key.values())
