"""The operations that read trials while they run."""

import os
from collections.abc import Iterator

from evalfleet.errors import UsageError, format_unknown_name_error
from evalfleet.producer.api.run import Run, get_run_name, get_store_url, load_run
from evalfleet.records.plan import Plan, Trial
from evalfleet.reports.views.trial_view import find_trial_or_rerun
from evalfleet.runs import live
from evalfleet.runs.logs import LogChunk, LogReader
from evalfleet.runs.lookup import load_progress
from evalfleet.runs.progress import get_run_state
from evalfleet.store import layout

type _Location = str | os.PathLike[str] | None

LOG_FILES = (*layout.LIVE_FILES, layout.STDERR, layout.CLI_LOG, layout.MODEL_CALLS, layout.NETWORK_LOG)


def list_running_trials(run: str | Run = "latest", *, store: _Location = None) -> list[live.RunningTrial]:
    """Return the trials that have been running for at least 2 s, oldest first."""
    loaded = load_stored_run(run, store)
    is_running = get_run_state(load_progress(loaded.store, loaded.id)) == "running"
    return live.list_running_trials(loaded.store, loaded.id) if is_running else []


def iter_logs(
    run: str | Run, trial: str, *, follow: bool = False, file: str = layout.TRANSCRIPT, store: _Location = None
) -> Iterator[LogChunk]:
    """Yield a trial's masked transcript so far. With `follow`, wait for more until the trial's agent has ended."""
    if file not in LOG_FILES:
        raise UsageError(f"--file: {format_unknown_name_error('log', file, LOG_FILES)}")
    loaded = load_stored_run(run, store)
    reader = LogReader(loaded.store, loaded.id, find_task_trial(loaded, trial)[1].id, file)
    return reader.follow() if follow else reader.read_available()


def find_task_trial(run: Run, name: str) -> tuple[Plan, Trial]:
    if run.plan.rows:
        raise UsageError(f"run {run.id} is a run of rows, which have no transcript or workspace; use `evalfleet show`")
    return find_trial_or_rerun(run.store, run.plan, name)


def load_stored_run(run: str | Run, store: _Location) -> Run:
    if isinstance(run, Run) and store is None:
        return run
    return load_run(get_run_name(run), store=get_store_url(store, run), broker="")
