"""Results go to stdout and progress to stderr, in one style."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def say(text: str = "", *, stderr: bool = False) -> None:
    _console(stderr).print(text)


def show_table(
    title: str, headers: Sequence[str], rows: Iterable[Sequence[str]], text: Sequence[int] = (0,)
) -> None:
    """The columns numbered in `text` are set to the left, and the others as numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for number, header in enumerate(headers):
        table.add_column(header, justify="left" if number in text else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    _console().print(title, style="bold")
    _console().print(table)
    say()


def _console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)
