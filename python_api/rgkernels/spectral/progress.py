"""A progress bar for an analysis."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rgkernels.spectral.side_effects import python_random_kept


@contextmanager
def progress_bar(total: int, shown: bool = True) -> Iterator[Callable[[], None]]:
    """Yields a function that counts one matrix. The bar is only for terminals and notebooks."""
    with python_random_kept():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    console.file = console.file  # stays on the terminal while WeightWatcher's output is swallowed
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not (shown and (console.is_terminal or console.is_jupyter)),
    ) as bar:
        yield partial(bar.advance, bar.add_task("Analyzing", total=total))
