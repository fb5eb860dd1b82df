"""Reads a CSV as people and spreadsheets save one."""

import csv
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from pathlib import Path

from autotune_model.files.text import lines_of, read_text
from autotune_model.tactics.errors import InputError

MAX_BYTES = 32 << 20
MAX_ROWS = 1_000_000
MAX_COLUMNS = 1000
MAX_OTHER_LINES = 10_000  # Comments and totals, in a file that is at its limit.
MAX_LINES_ABOVE_HEADER = 50
DELIMITERS = ",;\t|"

_TOTAL = re.compile(r"(sub|grand )?totals?:?|sum:?", re.IGNORECASE)
_END_OF_FILE = "\n" * 8  # Blank lines, unless a quote is open.

# A whole number, perhaps with a fraction of zeros. "4.000" could be four thousand instead.
_WHOLE = re.compile(r"(?![+-]?[1-9]\d{0,2}[.,]000$)([+-]?\d{1,18})(?:[.,]0*)?")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[\s_'\u2019](?=\d{3}(?!\d))")
_COMMA_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.0*)?")
_SCIENTIFIC = re.compile(r"[+-]?\d([.,]\d{1,20})?[eE]\+?\d{1,2}")


@dataclass(frozen=True, slots=True)
class Row:
    """A bad row raises InputError only when it is read, so the other rows can still be used."""

    place: str  # The file and line, for messages.
    cells: Mapping[str, str]
    delimiter: str
    fault: str = ""

    def text(self, column: str, default: str | None = None) -> str:
        """The cell without its padding. An empty one is an error unless there is a default."""
        if self.fault:
            raise InputError(f"{self.place}: {self.fault}")
        value = self.cells.get(column) or default
        if value is None:
            raise InputError(f"{self.place}: {column} is empty")
        return value

    def integer(self, column: str, default: int | None = None) -> int:
        text = self.text(column, None if default is None else str(default))
        value = _whole_number(text, self.delimiter)
        if value is None:
            raise InputError(
                f"{self.place}: {column} is {text[:40]!r}; "
                "write a whole number in at most 18 plain digits"
            )
        return value


def read_rows(
    path: Path, required: Collection[str], optional: Collection[str] = (), max_rows: int = MAX_ROWS
) -> list[Row]:
    """The rows below the first line that names every required column.

    Column names are given in snake case, and match whatever their case and spacing in the file.
    Blank rows, ``#`` comments, totals and repeats of the header are skipped.
    """
    text = read_text(path, max_bytes=MAX_BYTES) + _END_OF_FILE
    all_lines = lines_of(path, text)
    too_long = InputError(f"{path} has more than the limit of {max_rows:,} rows")
    # Parsing up to the limit would take seconds. A spreadsheet may add a million empty rows.
    if sum(bool(line.strip(DELIMITERS)) for line in all_lines) > max_rows + MAX_OTHER_LINES:
        raise too_long
    lines = (f"{line}\n" for line in all_lines)
    try:
        header_line, delimiter, header = _find_header(path, lines, required)
        for column in (*required, *optional):
            if header.count(column) > 1:
                raise InputError(f"{path}, line {header_line}: two columns are named {column}")
        rows = list(islice(_rows(path, lines, header_line, delimiter, header), max_rows + 1))
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file: {error}") from error
    if len(rows) > max_rows:
        raise too_long
    if not rows:
        raise InputError(f"{path} has no rows below its header")
    return rows


def _find_header(
    path: Path, lines: Iterator[str], required: Collection[str]
) -> tuple[int, str, list[str]]:
    fewest_missing = list(required)
    for number, line in enumerate(islice(lines, MAX_LINES_ABOVE_HEADER + 1), start=1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if len(cells) > MAX_COLUMNS:
                raise InputError(f"{path} has more than the limit of {MAX_COLUMNS:,} columns")
            header = [_column_name(cell) for cell in cells]
            missing = [column for column in required if column not in header]
            if not missing:
                return number, delimiter, header
            fewest_missing = min(fewest_missing, missing, key=len)
    raise InputError(f"{path} has no column named {' or '.join(fewest_missing)}")


def _rows(
    path: Path, lines: Iterator[str], header_line: int, delimiter: str, header: list[str]
) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    next_line = header_line + 1
    for raw_cells in reader:
        line, next_line = next_line, header_line + reader.line_num + 1
        if not any(raw_cells):
            continue
        place = f"{path}, line {line}"
        # An open quote swallows every row below it, and so the end of the file.
        if raw_cells and raw_cells[-1].endswith(_END_OF_FILE):
            raise InputError(f"{place}: a quote is never closed")
        cells = [cell.strip() for cell in raw_cells]
        if not _is_data(header, cells):
            continue
        fault = ""
        if any(cells[len(header) :]):
            fault = f"{len(cells)} cells, but the header has {len(header)}"
        yield Row(place, dict(zip(header, cells, strict=False)), delimiter, fault)


def _is_data(header: list[str], cells: list[str]) -> bool:
    first = next((cell for cell in cells if cell), "")
    # A full row that starts with "#N/A" or "#1" is no comment.
    is_comment = first.startswith(("# ", "```")) or (first[:1] == "#" and len(cells) < len(header))
    return bool(first) and not (is_comment or _TOTAL.fullmatch(first) or _repeats(header, cells))


def _repeats(header: list[str], cells: list[str]) -> bool:
    return len(cells) >= len(header) and all(
        name == _column_name(cell) for name, cell in zip(header, cells, strict=False)
    )


def _column_name(cell: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", cell.lower()))


def _whole_number(text: str, delimiter: str) -> int | None:
    """None if the text is no whole number, or could be read as two different ones."""
    if text.isdecimal() and len(text) <= 18:
        return int(text)
    text = _SPACED_THOUSANDS.sub("", text)
    # Where commas separate the cells, they are not the decimal mark.
    if delimiter == "," and _COMMA_THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
    if whole := _WHOLE.fullmatch(text):
        return int(whole[1])
    if _SCIENTIFIC.fullmatch(text):
        value = Decimal(text.replace(",", "."))
        # A spreadsheet shows 28672 as 2.87E+04: the digits that it dropped are lost.
        if value == int(value) and int(value.as_tuple().exponent) <= 0:
            return int(value)
    return None
