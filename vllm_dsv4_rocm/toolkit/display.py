"""Tables, progress and verdicts: styled on a terminal, and plain text in a pipe or a file.

Results go to stdout and progress to stderr. No text is read as rich's markup.
"""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TextIO

from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

_PIPE_WIDTH = 10_000
"""So that each row of a table stays on one line, for grep."""
_STYLES = {
    **dict.fromkeys(("ok", "passed", "yes"), "green"),
    **dict.fromkeys(("MISSED", "failed", "no"), "bold red"),
}


def console(file: TextIO | None = None) -> Console:
    """For stdout, unless another stream is given."""
    file = file or sys.stdout
    width = None if file.isatty() else _PIPE_WIDTH
    return Console(file=file, width=width, markup=False, emoji=False, highlight=False)


def _emit(out: Console, content: RenderableType, file: TextIO, soft_wrap: bool = False) -> None:
    """Through `print`, since a running bar can keep clear only of what passes that way."""
    with out.capture() as drawn:
        out.print(content, soft_wrap=soft_wrap)
    print(*(line.rstrip() for line in drawn.get().splitlines()), sep="\n", file=file, flush=True)


def say(line: str, style: str | None = None, file: TextIO | None = None) -> None:
    """A line that is never broken, so that a command in it can be copied."""
    _emit(console(file), Text(line, style or ""), file or sys.stdout, soft_wrap=True)


def note(line: str) -> None:
    """A line on stderr."""
    say(line, file=sys.stderr)


def warn(message: str) -> None:
    say(f"dsv4-rocm: warning: {message}", "yellow", sys.stderr)


def table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[int] = ()
) -> None:
    """Print a table. `right` has the indices of the columns that hold numbers."""
    out = console()
    columns = (
        Column(header, justify="right" if index in right else "left", overflow="fold")
        for index, header in enumerate(headers)
    )
    lines = box.SIMPLE_HEAD if out.is_terminal else None
    grid = Table(*columns, box=lines, show_edge=False, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text(str(cell), _STYLES.get(str(cell), "")) for cell in row))
    _emit(out, grid, sys.stdout)


def markdown(text: str) -> None:
    """Drawn on a terminal. A pipe gets the source, whose tables are already aligned."""
    from rich.markdown import Markdown  # It takes a tenth of a second.

    out = console()
    if out.is_terminal:
        out.print(Markdown(text))
    else:
        print(text)


def verdict(is_good: bool, finding: str, next_step: str) -> None:
    """A command's last two lines."""
    say(f"Verdict: {finding}", "bold green" if is_good else "bold red")
    say(f"Next: {next_step}")


@contextlib.contextmanager
def progress(
    what: str, total: int | None = None, announce: bool = True, animate: bool = True
) -> Iterator[Callable[[], None]]:
    """Show that work goes on. Call what it yields after each of the `total` steps.

    A terminal gets a bar below whatever else is printed. A pipe gets `what` as one line, or
    nothing without `announce`. Without `animate`, the bar is drawn only at each step.
    """
    out = console(sys.stderr)
    if not out.is_interactive:
        if announce:
            note(what)
        yield lambda: None
        return
    count = [BarColumn(), TextColumn("{task.completed}/{task.total}")] if total else []
    with Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        *count,
        TimeElapsedColumn(),
        console=out,
        transient=True,
        auto_refresh=animate,
        # Otherwise rich would send a piped stdout to the terminal.
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task(what, total=total)
        yield lambda: bar.update(task, advance=1, refresh=True)
