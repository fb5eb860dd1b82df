"""The timings of earlier warm-ups on one GPU, which let the next model tune sooner."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote
from uuid import uuid4

import pyarrow as pa
from filelock import FileLock, Timeout

from autotune_model.cost_models.table_schema import SCHEMA, rows_of
from autotune_model.cost_models.tables import (
    Table,
    read_rows,
    table_from_rows,
    write_rows,
    write_table,
)
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.measurement import Measurement

logger = logging.getLogger(__name__)

MAX_STORED_ROWS = 50_000
MAX_FILES = 16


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
        if not measurements:
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_table(self.folder / f"{time.time_ns():020}-{uuid4().hex}.parquet", measurements)
            if len(self._files()) > MAX_FILES or len(measurements) > self._max_rows:
                self._merge()
        except OSError as error:
            logger.warning("Timings were not stored in %s: %s", self.folder, error)

    def tables(self) -> list[Table]:
        rows = self._newest_rows(self._files())
        if not rows.num_rows:
            return []
        return [replace(table_from_rows(rows, str(self.folder)), is_search_log=True)]

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("*.parquet"))

    def _newest_rows(self, files: Sequence[Path]) -> pa.Table:
        parts = [rows_of([])]
        for path in files:
            try:
                rows = read_rows(path)
            except InputError as error:
                if path.exists():  # Otherwise another process has just merged it.
                    logger.warning("Stored timings were skipped: %s", error)
                continue
            parts.append(rows.cast(pa.schema(map(SCHEMA.field, rows.column_names))))
        rows = pa.concat_tables(parts, promote_options="default")
        return rows.slice(max(0, rows.num_rows - self._max_rows))

    def _merge(self) -> None:
        try:
            with FileLock(self.folder / "merge.lock", timeout=0):
                files = self._files()
                # Taking the last file's name keeps the rows in order of age.
                write_rows(files[-1], self._newest_rows(files))
                for path in files[:-1]:
                    path.unlink()
        except Timeout:
            logger.debug("Another process is merging %s", self.folder)
