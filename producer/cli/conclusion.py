"""Running an operation to its end: progress, signals, the report and the exit code."""

import os
import signal
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import typer

from evalfleet.producer.cli.output import print_json, print_status, print_warning, suppress_broken_pipe
lazy from evalfleet.producer.api.run import Run, RunInterrupted
lazy from evalfleet.producer.cli.preview import print_preview
lazy from evalfleet.producer.cli.progress import display_progress
lazy from evalfleet.producer.cli.terminal import print_blocks
lazy from evalfleet.reports.analysis.gate import EXIT_INCOMPLETE
lazy from evalfleet.reports.formats.document import Block
lazy from evalfleet.reports.formats.markdown import render_markdown
lazy from evalfleet.store import layout

# GitHub drops a step's whole summary if it is larger.
_MAX_SUMMARY_BYTES = 1 << 20
_TRUNCATION_NOTICE = b"The rest is left out: GitHub caps a step summary at 1 MiB.\n\n"


def run_and_exit(operation: Callable[..., Run], *, as_json: bool, **options: Any) -> NoReturn:
    install_interrupt_handlers()
    try:
        with display_progress() as on_progress:
            run = operation(**options, on_progress=on_progress)
    except RunInterrupted as interruption:
        if (run := interruption.run).broker:
            _print_continuing_run(run, as_json, "The run goes on")
            raise typer.Exit(EXIT_INCOMPLETE) from None
    if options.get("dry_run"):
        print_preview(run, as_json)
        raise typer.Exit
    if not options["detach"]:
        report_and_exit(run, as_json)
    _print_continuing_run(run, as_json, "Enqueued")
    if not as_json:
        print(run.id)
    raise typer.Exit


def install_interrupt_handlers() -> None:
    _install_signal_handlers(_interrupt)


def _install_signal_handlers(handler: Callable[[int, object], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _interrupt(number: int, frame: object) -> None:
    """The first signal lets the run store its results. A second exits at once."""
    _install_signal_handlers(lambda *_: os._exit(EXIT_INCOMPLETE))
    raise KeyboardInterrupt


def _print_continuing_run(run: Run, as_json: bool, prefix: str) -> None:
    print_status(
        f"{prefix}; `evalfleet status {run.id} --wait` follows it from anywhere, and `evalfleet cancel` stops it."
    )
    if as_json:
        print_json({"run": run.id, "state": "running", "trials": run.plan.trial_count})


def report_and_exit(run: Run, as_json: bool) -> NoReturn:
    report = run.render_report()
    append_step_summary(report.page)
    print_status(f"Stored in {run.store.url}/{layout.get_run_key(run.id, '')}")
    with suppress_broken_pipe(sys.stderr if as_json else sys.stdout):
        print_blocks(report.terminal, stderr=as_json)
    if as_json:
        with suppress_broken_pipe(sys.stdout):
            sys.stdout.buffer.write(run.results.encode())
    raise typer.Exit(report.exit_code)


def append_step_summary(blocks: Iterable[Block]) -> None:
    """Add a report to the page of a GitHub Actions job, if this is one."""
    if not (path := os.environ.get("GITHUB_STEP_SUMMARY")):
        return
    try:
        with open(path, "ab") as file:
            size = os.fstat(file.fileno()).st_size
            size += file.write(b"\n") if 0 < size < _MAX_SUMMARY_BYTES else 0
            for block in blocks:
                data = f"{render_markdown([block])}\n".encode()
                if size + len(data) + len(_TRUNCATION_NOTICE) > _MAX_SUMMARY_BYTES:
                    file.write(_TRUNCATION_NOTICE if size + len(_TRUNCATION_NOTICE) <= _MAX_SUMMARY_BYTES else b"")
                    break
                size += file.write(data)
    except OSError as error:  # the run's exit code matters more than its summary
        print_warning(f"cannot append to GITHUB_STEP_SUMMARY: {error}")
