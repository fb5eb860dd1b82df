"""Perf tables: timings of tactics, kept as parquet. A sweep is a table that holds every tactic."""

import ast
from base64 import b64decode
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from autotune_model.cost_models import table_schema as schema
from autotune_model.cost_models.arrays import Floats, Ints
from autotune_model.files.atomic import replacing
from autotune_model.tactics.candidate import Candidate, SubTactic, TimingMode
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.geometry import Geometry
from autotune_model.tactics.known_devices import known_device
from autotune_model.tactics.measurement import Measurement
from autotune_model.tactics.problem import Problem

MAX_FILE_BYTES = 2**30
MAX_ROWS = 10_000_000
MAX_LITERAL_CHARS = 1 << 16
SEARCH_LOG_KEY = b"autotune_model.search_log"
SHIPPED_FOLDER = Path(__file__).parent / "data"

_CONDITION_COLUMNS = ("device", "timing_mode", "form", "sizes", *schema.PROBLEM_COLUMNS)
_CANDIDATE_COLUMNS = (
    *("backend", "sub_tactic", "family", "version", "compile_key", "parameters", "kernels"),
)

_Columns = dict[str, list[Any]]


class TableOutOfReachError(InputError):
    """The file may be sound, but this process or this release cannot read it."""


class Conditions(NamedTuple):
    """The conditions under which timings can be compared."""

    device_name: str
    timing_mode: TimingMode
    problem: Problem


@dataclass(frozen=True, eq=False)
class Table:
    """Checked rows. Conditions and candidates are listed once each, as they first appear."""

    rows: pa.Table
    conditions: Sequence[Conditions]
    candidates: Sequence[Candidate]
    sub_tactic_texts: Sequence[str]  # Of each candidate, as the file spells it.
    conditions_of_row: Ints
    candidate_of_row: Ints
    is_search_log: bool = False  # Its rows are the few that searches chose to time.

    def __len__(self) -> int:
        return len(self.conditions_of_row)

    @cached_property
    def latency_us(self) -> Floats:
        return schema.numpy_of(self.rows["latency_us"])

    def select(self, keep: Sequence[bool]) -> "Table":
        """The rows of the conditions for which ``keep`` is true."""
        kept = np.flatnonzero(np.asarray(keep, dtype=bool)[self.conditions_of_row])
        return _indexed(self.rows.take(schema.arrow_of(kept)))

    def measurement(self, row: int) -> Measurement:
        conditions = self.conditions[self.conditions_of_row[row]]
        return Measurement(
            conditions.device_name,
            conditions.problem,
            self.candidates[self.candidate_of_row[row]],
            float(self.latency_us[row]),
            tuple(self._optional("samples_us", row) or ()),
            conditions.timing_mode,
            self._optional("compile_s", row) or 0.0,
        )

    def __iter__(self) -> Iterator[Measurement]:
        return map(self.measurement, range(len(self)))

    def _optional(self, name: str, row: int) -> Any:
        return self.rows[name][row].as_py() if name in self.rows.schema.names else None


def table_of(measurements: Sequence[Measurement]) -> Table:
    return table_from_rows(schema.rows_of(measurements), "measurements")


def table_from_rows(rows: pa.Table, source: str) -> Table:
    return _indexed(schema.checked_rows(rows, source))


def read_table(path: Path | str, content: bytes | None = None) -> Table:
    """Raises InputError, naming the file and the cause, for anything but a sound table."""
    table = _indexed(read_rows(path, content))
    pa.default_memory_pool().release_unused()  # Decoding takes several times the table's size.
    return table


def read_rows(path: Path | str, content: bytes | None = None) -> pa.Table:
    """With ``content``, the path only names it in errors."""
    try:
        if content is None and Path(path).stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        source = path if content is None else pa.BufferReader(content)
        with pq.ParquetFile(source) as file:
            metadata, names = file.metadata, file.schema_arrow.names
        _check_footer(path, metadata, names)
        known = [name for name in schema.SCHEMA.names if name in names]
        text = [name for name in known if schema.SCHEMA.field(name).type == pa.string()]
        with pq.ParquetFile(source, read_dictionary=text, page_checksum_verification=True) as file:
            rows = file.read(known, use_threads=False)
        rows.validate(full=True)
        if known and rows.num_rows != metadata.num_rows:
            raise ValueError("some of its rows are missing")
    except InputError:
        raise
    except (OSError, ValueError, pa.ArrowException) as error:
        is_unreachable = isinstance(error, MemoryError) or getattr(error, "errno", None)
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        kind = TableOutOfReachError if is_unreachable else InputError
        raise kind(f"{path}: not a readable parquet file: {reason}") from None
    return schema.checked_rows(rows, str(path)).replace_schema_metadata(metadata.metadata)


def _check_footer(path: Path | str, footer: pq.FileMetaData, names: Sequence[str]) -> None:
    notes = footer.metadata or {}
    if notes.get(schema.FORMAT_KEY, schema.FORMAT_VERSION) != schema.FORMAT_VERSION:
        message = f"{path}: written in a newer table format; upgrade autotune-model"
        raise TableOutOfReachError(message)
    if footer.num_rows > MAX_ROWS:
        raise InputError(f"{path}: more than the limit of {MAX_ROWS:,} rows")
    groups = map(footer.row_group, range(footer.num_row_groups))
    if sum(group.total_byte_size for group in groups) > MAX_FILE_BYTES:
        raise InputError(f"{path}: unpacks to more than the limit of {MAX_FILE_BYTES >> 20} MiB")
    # Checksums do not cover the footer, where a column with a damaged name would read as absent.
    copy = notes.get(b"ARROW:schema") if schema.FORMAT_KEY in notes else None
    if copy and pa.ipc.read_schema(pa.py_buffer(b64decode(copy))).names != names:
        raise ValueError("the names of its columns are damaged")


def write_table(path: Path | str, measurements: Sequence[Measurement]) -> None:
    write_rows(Path(path), schema.checked_rows(schema.rows_of(measurements), str(path)))


def write_rows(path: Path, rows: pa.Table, *, is_search_log: bool = False) -> None:
    notes = {**schema.SCHEMA.metadata, **({SEARCH_LOG_KEY: b"1"} if is_search_log else {})}
    stream = pa.BufferOutputStream()
    stamped = rows.replace_schema_metadata(notes)
    pq.write_table(stamped, stream, compression="zstd", write_page_checksum=True)
    # A server's start does not wait for the disk on account of a new log.
    with replacing(path, sync=not is_search_log or path.exists()) as file:
        file.write(stream.getvalue())


def shipped_tables(device_name: str | None = None) -> tuple[Table, ...]:
    """Files are named CARD.parquet or CARD-KIND.parquet.

    Given a device, other cards' tables are left unread where it has its own of that kind.
    """
    own_card = known_device(device_name) if device_name else None
    paths = sorted(SHIPPED_FOLDER.glob("*.parquet"))
    kinds = {path: path.stem.partition("-")[2] for path in paths}
    own = [path for path in paths if own_card and known_device(shipped_card(path)) == own_card]
    covered = {kinds[path] for path in own}
    return tuple(_shipped(path) for path in paths if path in own or kinds[path] not in covered)


def shipped_card(path: Path) -> str:
    return path.stem.partition("-")[0]


_shipped = cache(read_table)


def _indexed(rows: pa.Table) -> Table:
    conditions_of_row, conditions = _distinct(rows, _CONDITION_COLUMNS)
    described_by = (*_CANDIDATE_COLUMNS, *schema.GEOMETRY_COLUMNS)
    candidate_of_row, candidates = _distinct(rows, described_by)
    return Table(
        rows,
        _conditions(conditions),
        _candidates(candidates, "compile_key" in rows.column_names),
        candidates["sub_tactic"],
        conditions_of_row,
        candidate_of_row,
        SEARCH_LOG_KEY in (rows.schema.metadata or {}),
    )


def _distinct(rows: pa.Table, names: Sequence[str]) -> tuple[Ints, _Columns]:
    """The distinct combinations of these columns, and each row's number among them."""
    if not rows.num_rows:
        return np.zeros(0, dtype=np.int64), {name: [] for name in names}
    present = [name for name in names if name in rows.column_names]
    codes, combinations = np.zeros(rows.num_rows, dtype=np.int64), 1
    for name in present:
        column_codes, count = _numbered(rows[name].combine_chunks())
        if combinations * count >= 2**63:
            codes, combinations = _numbered(schema.arrow_of(codes))
        codes, combinations = codes * count + column_codes, combinations * count
    codes, _ = _numbered(schema.arrow_of(codes))
    first_rows = np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))
    firsts = rows.select(present).take(schema.arrow_of(first_rows))
    columns = {}
    for name in names:
        default = schema.DEFAULTS.get(name)
        values = firsts[name].to_pylist() if name in present else [None] * len(firsts)
        columns[name] = [default if value is None else value for value in values]
    return codes, columns


def _numbered(column: pa.Array) -> tuple[Ints, int]:
    if pa.types.is_dictionary(column.type):
        column = column.indices
    encoded = column.dictionary_encode(null_encoding="encode")
    return schema.numpy_of(encoded.indices).astype(np.int64), len(encoded.dictionary)


def _conditions(columns: _Columns) -> list[Conditions]:
    forms = [tuple(sorted(filter(None, text.split(",")))) for text in columns["form"]]
    sizes = map(schema.named_values, columns["sizes"])
    problems = map(Problem, *(columns[name] for name in schema.PROBLEM_COLUMNS), forms, sizes)
    return list(map(Conditions, columns["device"], columns["timing_mode"], problems))


def _candidates(columns: _Columns, has_compile_keys: bool) -> list[Candidate]:
    """Column by column, since cuBLASLt alone brings thousands."""
    backends, sub_tactics = columns["backend"], list(map(_parsed, columns["sub_tactic"]))
    positions, compile_keys = columns["list_position"], columns["compile_key"]
    for index, (backend, sub_tactic) in enumerate(zip(backends, sub_tactics, strict=True)):
        if backend == "cublaslt":
            if isinstance(sub_tactic, int) and positions[index] is None:
                positions[index] = sub_tactic
        elif not has_compile_keys:
            compile_keys[index] = f"{backend} {sub_tactic!r}"
    for name in schema.FLAG_COLUMNS:
        columns[name] = [None if value is None else bool(value) for value in columns[name]]
    geometries = map(Geometry, *(columns[name] for name in schema.GEOMETRY_COLUMNS))
    named = (backends, sub_tactics, geometries, columns["family"], columns["version"], compile_keys)
    parameters = map(schema.named_values, columns["parameters"])
    return list(map(Candidate, *named, parameters, map(schema.signature, columns["kernels"])))


@lru_cache(maxsize=4096)  # Many candidates differ only in their geometry.
def _parsed(text: str) -> SubTactic:
    """Text that is not a hashable literal still names a tactic."""
    if len(text) > MAX_LITERAL_CHARS:
        return text
    try:
        sub_tactic: SubTactic = ast.literal_eval(text)
        hash(sub_tactic)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text
    return sub_tactic
