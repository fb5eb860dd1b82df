"""Reads one parquet file, in aiconfigurator's layout or in ours, as latencies of operators."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from autotune_model.cost_models.database.answers import CorruptTableError
from autotune_model.cost_models.database.operators import GEMM, MOE, OPERATORS, Operator
from autotune_model.cost_models.table_schema import (
    MAX_DIMENSION,
    arrow_from_dicts,
    arrow_of,
    numpy_of,
)
from autotune_model.cost_models.tables import MAX_ROWS, Table, read_table
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.known_devices import known_device
from autotune_model.tactics.problem import Problem

logger = logging.getLogger(__name__)

OUR_BACKEND = "autotune-model"
OUR_VERSION = "1"

# Rows are a pa.Table of the operator's columns, these, and "latency" in milliseconds.
LABELS = ("dtype", "kernel_source", "distribution")
_IDENTITY = ("device", "framework", "version")


class TableKey(NamedTuple):
    card: str
    backend: str  # The serving framework, as in aiconfigurator.
    version: str
    op: str


def card_name(system: str) -> str:
    """One name for all the spellings of a card."""
    device = known_device(system)
    return system.lower() if device is None else device.name


def operator_sizes(problem: Problem) -> tuple[Operator, tuple[int, ...]]:
    """A grouped GEMM is a mixture of experts with one matrix each, and one expert a token."""
    if problem.op == "grouped_gemm":
        return MOE, (problem.m, problem.k, problem.n, 1, problem.groups, 1, 1, 1)
    return GEMM, (problem.m, problem.n, problem.k)


def read_published(path: Path, operator: Operator, extra: tuple[str, ...] = ()) -> pa.Table:
    dtype = f"{operator.name}_dtype"
    sizes = [name for name in operator.columns if name != "matrices"]
    labels = [dtype, "kernel_source", *(["distribution"] if operator is MOE else []), *extra]
    types = dict.fromkeys(sizes, pa.int64()) | dict.fromkeys(labels, pa.string())
    types["latency"] = pa.float64()
    with _opened(path) as file:
        if missing := [name for name in types if name not in file.schema_arrow.names]:
            raise CorruptTableError(f"{path}: missing column {', '.join(missing)}")
        rows = file.read(list(types), use_threads=False).cast(pa.schema(types))
    for name in types:
        column = rows[name]
        is_sound = numpy_of(column.is_valid().cast(pa.int8())) > 0
        if name not in labels and is_sound.all():
            values = numpy_of(column)
            is_sound = (values >= (1 if name in sizes else 0)) & (values <= MAX_DIMENSION)
        if not is_sound.all():
            row = int(is_sound.argmin())
            raise CorruptTableError(f"{path}, row {row + 1}: {name} is {column[row].as_py()}")
    if operator is MOE:
        is_nongated = pc.match_substring(rows["kernel_source"], "nongated")
        rows = rows.append_column("matrices", arrow_of(3 - numpy_of(is_nongated.cast(pa.int64()))))
    return rows.rename_columns(["dtype" if name == dtype else name for name in rows.column_names])


def read_any(path: Path) -> Iterator[tuple[TableKey, pa.Table]]:
    """A file outside a systems folder. Its rows say which card and backend they are of."""
    with _opened(path) as file:
        names = file.schema_arrow.names
    operator = next((op for op in OPERATORS.values() if f"{op.name}_dtype" in names), None)
    if operator is None:
        try:
            parts = list(fastest_tactics(read_table(path)))
        except InputError as error:
            raise CorruptTableError(str(error)) from None
        if not parts:
            logger.warning("%s is not used: it has no plain GEMM timed as graph_cold", path)
        yield from parts
        return
    rows = read_published(path, operator, _IDENTITY)
    for identity in rows.group_by(_IDENTITY, use_threads=False).aggregate([]).to_pylist():
        device, framework, version = (identity[name] for name in _IDENTITY)
        key = TableKey(card_name(device), framework.lower(), version, operator.name)
        yield key, rows_where(rows, identity)


def fastest_tactics(table: Table) -> Iterator[tuple[TableKey, pa.Table]]:
    """An operator's latency is its fastest tactic's, timed as it is served, in its plain form."""
    pairs = table.conditions_of_row * len(table.candidates) + table.candidate_of_row
    first_rows = np.sort(np.unique(pairs, return_index=True)[1])
    by_speed = first_rows[np.argsort(table.latency_us[first_rows], kind="stable")]
    fastest = by_speed[np.unique(table.conditions_of_row[by_speed], return_index=True)[1]]
    found: dict[TableKey, list[dict[str, object]]] = {}
    for (device_name, timing_mode, problem), row in zip(table.conditions, fastest, strict=True):
        is_batched = problem.op == "gemm" and problem.groups > 1
        if timing_mode != "graph_cold" or problem.form or is_batched:
            continue
        operator, sizes = operator_sizes(problem)
        backend = table.candidates[table.candidate_of_row[row]].backend
        labels = (problem.dtype, f"{problem.dtype}_{backend}", "balanced")
        values = (*sizes, *labels, table.latency_us[row] / 1000)
        key = TableKey(card_name(device_name), OUR_BACKEND, OUR_VERSION, operator.name)
        names = (*operator.columns, *LABELS, "latency")
        found.setdefault(key, []).append(dict(zip(names, values, strict=True)))
    return ((key, arrow_from_dicts(rows)) for key, rows in found.items())


def rows_where(rows: pa.Table, labels: dict[str, str]) -> pa.Table:
    wanted = arrow_from_dicts([labels], pa.schema(dict.fromkeys(labels, pa.string())))
    for name in labels:
        rows = rows.filter(pc.equal(rows[name], wanted[name][0]))
    return rows


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path) as file:
            if file.metadata.num_rows > MAX_ROWS:
                raise CorruptTableError(f"{path}: more than the limit of {MAX_ROWS:,} rows")
            yield file
    except (OSError, pa.ArrowException) as error:
        raise CorruptTableError(f"{path}: not a readable table: {error}") from None
