"""The columns of a perf table, and the checks that a file must pass.

pyarrow's own conversions from and to Python and numpy import pandas wherever it is installed,
which would double the time and memory of loading. So values travel as buffers and as JSON.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import lru_cache
from typing import Any, NoReturn, get_args

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import json as arrow_json

from autotune_model.cost_models.arrays import Ints, numbered
from autotune_model.tactics.candidate import Candidate, TimingMode
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.geometry import Geometry
from autotune_model.tactics.kernel_launch import KernelLaunch, Signature
from autotune_model.tactics.measurement import Measurement
from autotune_model.tactics.problem import Problem

FORMAT_KEY = b"autotune_model.perf_table"
FORMAT_VERSION = b"1"
MAX_DIMENSION = 2**31 - 1

PROBLEM_COLUMNS = ("m", "n", "k", "dtype", "output_dtype", "op", "groups")  # In Problem's order.
GEOMETRY_COLUMNS = tuple(field.name for field in fields(Geometry))
FLAG_COLUMNS = frozenset(f.name for f in fields(Geometry) if bool in get_args(f.type))
REQUIRED_COLUMNS = ("device", "dtype", "m", "n", "k", "backend", "sub_tactic", "latency_us")
# What a missing column, or a null in it, stands for.
DEFAULTS: dict[str, Any] = {
    "op": "gemm",
    "output_dtype": "bfloat16",
    "groups": 1,
    "form": "",
    "sizes": "",
    "parameters": "",
    "kernels": "",
    "timing_mode": "graph_cold",
    "family": "",
    "version": "",
    "compile_s": 0.0,
}
SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in ("device", "op", "dtype", "output_dtype", "form")),
        *((name, pa.int64()) for name in ("m", "n", "k", "groups")),
        ("sizes", pa.string()),
        *((name, pa.string()) for name in ("backend", "sub_tactic", "family", "version")),
        *((name, pa.int32()) for name in GEOMETRY_COLUMNS),
        *((name, pa.string()) for name in ("parameters", "kernels", "timing_mode")),
        ("latency_us", pa.float64()),
        ("samples_us", pa.list_(pa.float64())),
        ("compile_key", pa.string()),
        ("compile_s", pa.float64()),
    ],
    metadata={FORMAT_KEY: FORMAT_VERSION},
)

KERNEL_FIELDS = tuple(field.name for field in fields(KernelLaunch) if field.compare)
_JSON_COLUMNS = {
    "sizes": "a JSON object of whole numbers",
    "parameters": "a JSON object of plain values",
    "kernels": "a JSON list of kernels, each with a name",
}
_MAY_BE_ZERO = FLAG_COLUMNS | {"n", "k", "list_position", "swizzle", "stages", "compile_s"}


def rows_of(measurements: Sequence[Measurement]) -> pa.Table:
    if not measurements:
        return pa.Table.from_batches([], SCHEMA)
    # Problems and candidates recur, so each is described once.
    conditions, conditions_of_row = numbered(
        (each.device_name, each.timing_mode, each.problem) for each in measurements
    )
    candidates, candidate_of_row = numbered(
        (each.candidate, repr(each.candidate.sub_tactic)) for each in measurements
    )
    parts = (
        _typed([_condition_values(*each) for each in conditions]).take(arrow_of(conditions_of_row)),
        _typed([_candidate_values(*each) for each in candidates]).take(arrow_of(candidate_of_row)),
        _typed([_timing_values(each) for each in measurements]),
    )
    columns = {name: part[name] for part in parts for name in part.column_names}
    return pa.table(columns, SCHEMA)


def arrow_from_dicts(
    rows: Sequence[Mapping[str, object]], schema: pa.Schema | None = None
) -> pa.Table:
    """Raises ValueError for a number that is not finite."""
    lines = "\n".join(json.dumps(row, allow_nan=False) for row in rows)
    options = arrow_json.ParseOptions(explicit_schema=schema)
    return arrow_json.read_json(pa.BufferReader(lines.encode()), parse_options=options)


def numpy_of(column: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    """Of a column of numbers with no nulls."""
    if not len(column):
        return np.zeros(0)
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    kind = "f" if pa.types.is_floating(array.type) else "i"
    values = np.frombuffer(array.buffers()[1], f"{kind}{array.type.bit_width // 8}")
    return values[array.offset : array.offset + len(array)]


def arrow_of(values: Ints) -> pa.Array:
    return pa.Array.from_buffers(pa.int64(), len(values), [None, pa.py_buffer(values)])


def _typed(rows: Sequence[Mapping[str, object]]) -> pa.Table:
    try:
        return arrow_from_dicts(rows, pa.schema(map(SCHEMA.field, rows[0])))
    except ValueError as error:
        raise InputError(f"a measurement does not fit a perf table: {error}") from None


def _condition_values(device_name: str, mode: TimingMode, problem: Problem) -> dict[str, object]:
    return {
        "device": device_name,
        "timing_mode": mode,
        "form": ",".join(problem.form),
        "sizes": json.dumps(dict(problem.sizes)) if problem.sizes else None,
        **{name: getattr(problem, name) for name in PROBLEM_COLUMNS},
    }


def _candidate_values(candidate: Candidate, sub_tactic_text: str) -> dict[str, object]:
    geometry = {name: getattr(candidate.geometry, name) for name in GEOMETRY_COLUMNS}
    return {
        "backend": candidate.backend,
        "sub_tactic": sub_tactic_text,
        "family": candidate.family,
        "version": candidate.version,
        "compile_key": candidate.compile_key,
        "parameters": json.dumps(dict(candidate.parameters)) if candidate.parameters else None,
        "kernels": _signature_text(candidate.kernels) if candidate.kernels else None,
        **{name: None if value is None else int(value) for name, value in geometry.items()},
    }


def _signature_text(kernels: Signature) -> str:
    return json.dumps([{name: getattr(each, name) for name in KERNEL_FIELDS} for each in kernels])


def named_values(text: str) -> tuple[tuple[str, Any], ...]:
    """Of the ``sizes`` or ``parameters`` column."""
    return tuple((name, _hashable(value)) for name, value in json.loads(text or "{}").items())


@lru_cache(maxsize=1024)
def signature(text: str) -> Signature:
    """Of the ``kernels`` column."""
    return tuple(
        KernelLaunch(**{name: _hashable(kernel[name]) for name in KERNEL_FIELDS if name in kernel})
        for kernel in json.loads(text or "[]")
    )


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def _is_sound_json(name: str, text: str) -> bool:
    try:
        if name == "kernels":
            kernels = signature(text)
            return all(
                isinstance(each.name, str)
                and _are_counts([*each.block, *each.cluster, each.shared_bytes, each.registers])
                for each in kernels
            )
        values = named_values(text)
        hash(values)
    except (ValueError, TypeError, AttributeError, RecursionError):
        return False
    return name == "parameters" or _are_counts([size for _, size in values])


def _are_counts(values: Sequence[object]) -> bool:
    return all(isinstance(value, int) and 0 <= value < 2**63 for value in values)


def _timing_values(measurement: Measurement) -> dict[str, object]:
    samples_us = [float(sample) for sample in measurement.samples_us]
    if not all(map(math.isfinite, (measurement.latency_us, measurement.compile_s, *samples_us))):
        raise InputError("a measurement's latency_us, samples or compile_s is not finite")
    return {
        "latency_us": float(measurement.latency_us),
        "samples_us": samples_us,
        "compile_s": measurement.compile_s,
    }


def checked_rows(rows: pa.Table, source: str) -> pa.Table:
    """The known columns of ``rows`` in the schema's types. Raises InputError on a bad value."""
    missing = [name for name in REQUIRED_COLUMNS if name not in rows.column_names]
    if missing:
        raise InputError(f"{source}: missing column {', '.join(missing)}")
    columns = {}
    for field in SCHEMA:
        if rows.column_names.count(field.name) > 1:
            raise InputError(f"{source}: column {field.name} appears twice")
        if field.name in rows.column_names:
            columns[field.name] = _converted(rows[field.name], field, source)
            _check_values(columns[field.name], field.name, source)
    return pa.table(columns)


def _converted(column: pa.ChunkedArray, field: pa.Field, source: str) -> pa.ChunkedArray:
    # Text stays dictionary-encoded, which keeps a million rows small.
    is_encoded_text = pa.types.is_dictionary(column.type) and column.type.value_type == field.type
    if column.type == field.type or is_encoded_text:
        return column
    try:
        return column.cast(field.type)
    except pa.ArrowException as error:
        raise InputError(f"{source}: column {field.name} must be {field.type}: {error}") from None


def _check_values(column: pa.ChunkedArray, name: str, source: str) -> None:
    def refuse(found: object, expected: str) -> NoReturn:
        row = next(i for i, each in enumerate(column.to_pylist()) if repr(each) == repr(found))
        raise InputError(f"{source}: row {row + 1}: {name} must be {expected}, not {found!r}")

    if name in REQUIRED_COLUMNS and column.null_count:
        refuse(None, "given")
    if name == "timing_mode":
        for found in set(column.unique().to_pylist()) - {None, *get_args(TimingMode)}:
            refuse(found, " or ".join(get_args(TimingMode)))
    if name in _JSON_COLUMNS:
        for found in filter(None, column.unique().to_pylist()):
            if not _is_sound_json(name, found):
                refuse(found, _JSON_COLUMNS[name])
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        values = numpy_of(column.drop_null())
        may_be_zero = name in _MAY_BE_ZERO
        is_sound = (values >= 0 if may_be_zero else values > 0) & (values <= MAX_DIMENSION)
        if not is_sound.all():
            least = "from 0" if may_be_zero else "above 0 and"
            refuse(values[is_sound.argmin()].item(), f"{least} up to {MAX_DIMENSION:,}")
