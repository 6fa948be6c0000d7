"""Plain-text tables and sentences."""

from collections.abc import Sequence
from io import StringIO
from textwrap import fill

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def printable(name: str) -> str:
    """A user's name with its control characters spelt out, so that it stays on its line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)


def paragraph(text: str) -> str:
    return fill(printable(text), 100, break_long_words=False, break_on_hyphens=False)


def table(rows: Sequence[Sequence[str]], alignment: str) -> str:
    """`alignment` has "<" or ">" for each column."""
    columns = (Column(justify="left" if side == "<" else "right") for side in alignment)
    grid = Table.grid(*columns, padding=(0, 2))
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    buffer = StringIO()
    Console(file=buffer, width=10_000, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
