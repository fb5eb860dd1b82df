"""Aligned columns for the terminal."""

from collections.abc import Iterable, Sequence

MAX_PADDED_WIDTH = 120  # A longer cell sticks out, rather than widen every row.


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Numbers align right, floats get two decimals, and None shows as a dash."""
    values = list(rows)
    lines = [list(header), *([format_cell(value) for value in row] for row in values)]
    columns = range(len(header))
    widths = [
        max(width for line in lines if (width := len(line[column])) <= MAX_PADDED_WIDTH)
        for column in columns
    ]
    justify = [
        str.rjust if any(isinstance(row[column], int | float) for row in values) else str.ljust
        for column in columns
    ]
    return "\n".join(
        "  ".join(justify[column](line[column], widths[column]) for column in columns).rstrip()
        for line in lines
    )


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if isinstance(value, float) else printable(str(value))
