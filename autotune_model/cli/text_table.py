"""Aligned columns for the terminal."""

from collections.abc import Iterable, Sequence


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Numbers align right, floats get two decimals, and None shows as a dash."""
    values = list(rows)
    lines = [list(header), *([format_cell(value) for value in row] for row in values)]
    columns = range(len(header))
    widths = [max(len(line[column]) for line in lines) for column in columns]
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
