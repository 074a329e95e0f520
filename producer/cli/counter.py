"""Displaying a count of finished items: a live bar on a terminal, plain lines in a pipe."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

lazy from rich.console import Console
lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn

from evalfleet.producer.cli.output import print_status

_LINE_INTERVAL_SECONDS = 2.0


@contextmanager
def display_counter(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function that receives the finished count and the total."""
    if sys.stderr.isatty():
        columns = SpinnerColumn(), BarColumn(20), MofNCompleteColumn(), label
        with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
            task = bar.add_task(label, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    printed_time = time.monotonic()

    def print_count(done: int, total: int) -> None:
        nonlocal printed_time
        if done == total or time.monotonic() - printed_time > _LINE_INTERVAL_SECONDS:
            printed_time = time.monotonic()
            print_status(f"{done:,}/{total:,} {label}")

    yield print_count
