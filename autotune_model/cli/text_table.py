"""Aligned columns for the terminal."""

from collections.abc import Iterable, Sequence

MAX_PADDED_WIDTH = 120  # A longer cell sticks out, rather than widen every row.


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Numbers align right, floats get two decimals, and None shows as a dash."""
    values = list(zip(*rows, strict=True)) or [()] * len(header)
    columns = map(_column, header, values)
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))


def _column(title: str, values: Sequence[object]) -> list[str]:
    cells = [title, *map(format_cell, values)]
    width = max(width for width in set(map(len, cells)) if width <= MAX_PADDED_WIDTH)
    is_numeric = any(issubclass(kind, int | float) for kind in set(map(type, values)))
    return [cell.rjust(width) if is_numeric else cell.ljust(width) for cell in cells]


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if isinstance(value, float) else printable(str(value))
