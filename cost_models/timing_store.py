"""The timings of earlier warm-ups on one GPU, which let the next model tune sooner."""

import logging
import re
import time
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote
from uuid import uuid4

import numpy as np
import pyarrow as pa

from autotune_model.cost_models.table_schema import SCHEMA, arrow_of, checked_rows, rows_of
from autotune_model.cost_models.tables import (
    Table,
    TableOutOfReachError,
    read_rows,
    table_from_rows,
    write_rows,
)
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.measurement import Measurement

logger = logging.getLogger(__name__)

MAX_STORED_ROWS = 50_000
MAX_FILES = 16
STORED_NAME = re.compile(r"\d{20}-[0-9a-f]{32}\.parquet")

# Spelled out in every row, the names in a small file could fill the memory.
_TEXT = pa.dictionary(pa.int32(), pa.string())
_ENCODED = pa.schema(each.with_type(_TEXT) if each.type == pa.string() else each for each in SCHEMA)


class TimingStore:
    """A folder of perf tables. Each append is a new file, so writers never wait for each other.

    Past MAX_FILES, the files are merged into one that keeps the newest ``max_rows`` rows.
    """

    def __init__(self, folder: Path, device_name: str, max_rows: int = MAX_STORED_ROWS) -> None:
        name = quote(device_name, safe=" ").replace(" ", "_").replace(".", "%2E")
        self.folder = Path(folder) / name
        self._max_rows = max_rows

    def append(self, measurements: Sequence[Measurement]) -> None:
        """A read-only or full disk costs a warning: these rows only save later timings."""
        try:
            self.add(checked_rows(rows_of(measurements), "timings"))
        except (OSError, InputError) as error:
            logger.warning("Timings were not stored in %s: %s", self.folder, error)

    def add(self, rows: pa.Table, taken_at_ns: int | None = None) -> None:
        """Raises OSError if the rows were not stored."""
        if not rows.num_rows:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        name = f"{taken_at_ns or time.time_ns():020}-{uuid4().hex}.parquet"
        write_rows(self.folder / name, rows, is_search_log=True)
        if len(self._files()) > MAX_FILES or rows.num_rows > self._max_rows:
            try:
                self._merge()
            except OSError as error:  # Such as when another process is merging them.
                logger.debug("The files of %s were not merged: %s", self.folder, error)

    def tables(self) -> list[Table]:
        rows = self._newest_rows(self._readable())
        if not rows.num_rows:
            return []
        return [replace(table_from_rows(rows, str(self.folder)), is_search_log=True)]

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("*.parquet"))

    def _readable(self) -> dict[Path, pa.Table]:
        found = {}
        for path in self._files():
            try:
                found[path] = read_rows(path)
            except TableOutOfReachError as error:
                if path.exists():  # Otherwise another process has just merged it.
                    logger.warning("Stored timings were skipped: %s", error)
            except InputError as error:
                logger.warning("Stored timings were set aside: %s", error)
                with suppress(OSError):
                    path.rename(path.with_suffix(".damaged"))
        return found

    def _newest_rows(self, files: Mapping[Path, pa.Table]) -> pa.Table:
        parts = [pa.Table.from_batches([], _ENCODED), *map(_encoded, files.values())]
        rows = pa.concat_tables(parts, promote_options="default")
        return rows.slice(max(0, rows.num_rows - self._max_rows))

    def _merge(self) -> None:
        """A file that cannot be read stays, as it may be another release's or another user's."""
        from filelock import FileLock  # It imports asyncio, which readers need not wait for.

        with FileLock(self.folder / "merge.lock", timeout=0):
            if files := self._readable():
                *older, last = files
                # Taking the last file's name keeps the rows in order of age.
                write_rows(last, self._newest_rows(files), is_search_log=True)
                for path in older:
                    path.unlink()


def add_new_rows(folder: Path, tables: Iterable[tuple[Table, int | None]]) -> int:
    """Store the rows that are not there yet, of tables with the times they were taken at.

    Returns how many. Raises OSError.
    """
    held: dict[str, set[Hashable]] = {}
    added = 0
    for table, taken_at_ns in tables:
        device_of_row = np.array([each.device_name for each in table.conditions])
        device_of_row = device_of_row[table.conditions_of_row]
        identities = _identities(table)
        for name in dict.fromkeys(each.device_name for each in table.conditions):
            store = TimingStore(folder, name)
            if name not in held:
                held[name] = {row for each in store.tables() for row in _identities(each)}
            rows = np.flatnonzero(device_of_row == name).tolist()
            new = np.array([row for row in rows if identities[row] not in held[name]], np.int64)
            store.add(table.rows.take(arrow_of(new)), taken_at_ns)
            held[name].update(identities)
            added += len(new)
    return added


def _encoded(rows: pa.Table) -> pa.Table:
    columns = [it.dictionary_encode() if it.type == pa.string() else it for it in rows.columns]
    return pa.Table.from_arrays(columns, schema=pa.schema(map(_ENCODED.field, rows.column_names)))


def _identities(table: Table) -> list[Hashable]:
    # Hashing each once is several times quicker than hashing them for every row.
    conditions, candidates = list(map(hash, table.conditions)), list(map(hash, table.candidates))
    rows = (table.conditions_of_row, table.candidate_of_row, table.latency_us)
    return [
        (conditions[i], candidates[j], latency_us)
        for i, j, latency_us in zip(*(each.tolist() for each in rows), strict=True)
    ]
