"""Displaying a run's progress: a live bar on a terminal, plain lines in a pipe."""

import gc
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from evalfleet.durations import format_duration
from evalfleet.producer.cli.output import print_status
from evalfleet.producer.dispatch.status import ProgressCallback, RunStatus
from evalfleet.text import pluralize

_LINE_INTERVAL_SECONDS = 5.0


def format_progress(status: RunStatus) -> str:
    # In a calibration most trials are expected to fail, so those counts would mislead.
    verdicts = "" if status.kind == "calibration" else f"{status.passed:,} passed, {status.failed:,} failed, "
    cost = f", {'at least ' if status.unpriced else ''}${status.cost:.2f} so far" if status.cost else ""
    remaining = f", about {format_duration(max(round(status.seconds_left), 1))} left" if status.seconds_left else ""
    return f"{status.done:,}/{status.trials:,} done: {verdicts}{pluralize(status.errors, 'error')}{cost}{remaining}"


@contextmanager
def display_progress() -> Iterator[ProgressCallback]:
    printed_time, printed_count = 0.0, 0

    @cache
    def start_display() -> Progress | None:
        """Called at the first update, since the bar starts a thread and a local run forks its slots before that."""
        gc.freeze()  # start-up is over: its objects stay, and a long run's garbage should be collected sooner
        gc.set_threshold(50_000)
        if not sys.stderr.isatty():
            return None
        columns = SpinnerColumn(), BarColumn(20), TextColumn("{task.description}", markup=False)
        bar = stack.enter_context(
            Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4)
        )
        bar.add_task("starting")
        return bar

    def update(status: RunStatus) -> None:
        nonlocal printed_time, printed_count
        is_due = time.monotonic() - printed_time > _LINE_INTERVAL_SECONDS or status.done == status.trials
        if bar := start_display():
            bar.update(bar.task_ids[0], total=status.trials, completed=status.done, description=format_progress(status))
        elif status.done != printed_count and is_due:
            printed_time, printed_count = time.monotonic(), status.done
            print_status(format_progress(status))

    with ExitStack() as stack:
        yield update
