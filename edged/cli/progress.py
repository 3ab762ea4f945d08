"""A build's progress, on stderr."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from edged.client.admin import Status
from edged.text import printable


@contextlib.contextmanager
def build_progress(name: str) -> Iterator[Callable[[Status], None]]:
    """Yields a function that shows a `BuildStatus`."""
    console = Console(stderr=True)
    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(printable(name), total=1)
        yield lambda build: bar.update(task, completed=build["fraction"], description=printable(build["detail"]))
