"""Reads one parquet file, in aiconfigurator's layout or in ours, as latencies of operators."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from autotune_model.cost_models.arrays import Bools
from autotune_model.cost_models.database.answers import CorruptTableError
from autotune_model.cost_models.database.operators import (
    GATED,
    GEMM,
    MOE,
    NONGATED,
    OPERATORS,
    Operator,
)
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
# The collector logs two kernels under each of these dtypes, and aiconfigurator tells them apart.
_KERNEL_DTYPES = {
    ("w4a8_mxfp4_mxfp8", "sglang_mxfp4_flashinfer_trtllm_moe"): "w4a8_mxfp4_mxfp8_trtllm",
    ("w4a16_mxfp4", "sglang_flashinfer_cutlass_moe"): "w4a16_mxfp4_cutlass",
}
# Only TensorRT-LLM's rows say that experts have no gate. These are the shapes that they say it of,
# all Nemotron 3's: hidden size, intermediate size, topk and experts.
NONGATED_SHAPES = (
    (2688, 1856, 6, 128),
    (1024, 2688, 22, 512),
    (4096, 2688, 22, 512),
    (2048, 5120, 22, 512),
    (8192, 5120, 22, 512),
)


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
    rows = read_columns(path, sizes, labels)
    rows = rows.rename_columns(["dtype" if name == dtype else name for name in rows.column_names])
    return _with_matrices(_with_kernel_dtypes(rows)) if operator is MOE else rows


def read_columns(path: Path, sizes: Sequence[str], labels: Sequence[str]) -> pa.Table:
    """These and the latency, with every value checked."""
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
    return rows


def _with_kernel_dtypes(rows: pa.Table) -> pa.Table:
    dtypes = rows["dtype"]
    for (dtype, kernel), renamed in _KERNEL_DTYPES.items():
        mask = has_labels(rows, {"dtype": dtype, "kernel_source": kernel})
        dtypes = pc.if_else(mask, text_scalar(renamed), dtypes)
    return rows.set_column(rows.column_names.index("dtype"), "dtype", dtypes)


def _with_matrices(rows: pa.Table) -> pa.Table:
    def kernel_has(text: str) -> Bools:
        return numpy_of(pc.match_substring(rows["kernel_source"], text).cast(pa.int8())) > 0

    shapes = np.array([numpy_of(rows[name]) for name in MOE.columns[1:5]])
    is_listed = (shapes[:, None] == np.array(NONGATED_SHAPES).T[..., None]).all(axis=0).any(axis=0)
    is_nongated = kernel_has("nongated") | (is_listed & ~kernel_has("moe_torch_flow"))
    return rows.append_column("matrices", arrow_of(np.where(is_nongated, NONGATED, GATED)))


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
    return rows.filter(has_labels(rows, labels))


def has_labels(rows: pa.Table, labels: dict[str, str]) -> pa.ChunkedArray:
    return reduce(
        pc.and_, (pc.equal(rows[name], text_scalar(text)) for name, text in labels.items())
    )


def text_scalar(text: str) -> pa.Scalar:
    return arrow_from_dicts([{"text": text}], pa.schema({"text": pa.string()}))["text"][0]


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            if file.metadata.num_rows > MAX_ROWS:
                raise CorruptTableError(f"{path}: more than the limit of {MAX_ROWS:,} rows")
            yield file
    except (OSError, pa.ArrowException) as error:
        raise CorruptTableError(f"{path}: not a readable table: {error}") from None
