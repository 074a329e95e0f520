"""Find out whether a change made a coding agent or a prompt better or worse. docs/api.md describes these names."""

import logging

from evalfleet.version import __version__
lazy from evalfleet.errors import StoreError, UsageError
lazy from evalfleet.producer.api.authoring import CommitResult, add_tasks
lazy from evalfleet.producer.api.cleanup import collect_garbage, delete_runs
lazy from evalfleet.producer.api.comparison import RunComparison, compare_runs
lazy from evalfleet.producer.api.debugging import iter_logs, list_running_trials
lazy from evalfleet.producer.api.operations import (
    calibrate_suite,
    cancel_run,
    regrade_run,
    resume_run,
    run_rows,
    run_suite,
)
lazy from evalfleet.producer.api.run import Run, RunInterrupted, load_run
lazy from evalfleet.producer.api.shell import run_shell
lazy from evalfleet.producer.dispatch.status import RunStatus
lazy from evalfleet.records.results import Results

__all__ = [
    "CommitResult",
    "Results",
    "Run",
    "RunComparison",
    "RunInterrupted",
    "RunStatus",
    "StoreError",
    "UsageError",
    "__version__",
    "add_tasks",
    "calibrate_suite",
    "cancel_run",
    "collect_garbage",
    "compare_runs",
    "delete_runs",
    "iter_logs",
    "list_running_trials",
    "load_run",
    "regrade_run",
    "resume_run",
    "run_rows",
    "run_shell",
    "run_suite",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
