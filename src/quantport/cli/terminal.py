"""What the command shows while it works. All of it goes to standard error."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn


def note(text: str) -> None:
    Console(stderr=True).out(text, highlight=False)


@contextmanager
def working(text: str) -> Iterator[None]:
    """A spinner and a clock on a terminal; one plain line in a log."""
    console = Console(stderr=True)
    if not console.is_interactive:
        note(text)
        yield
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True) as progress:
        progress.add_task(text, total=None)
        yield
