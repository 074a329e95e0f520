"""A run's heartbeat (progress.json) and stop request (stop.json)."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress

lazy import psutil

from evalfleet.errors import UsageError
from evalfleet.records.base import Record, decode_record, get_utc_now
from evalfleet.records.plan import Plan
from evalfleet.records.results import OutcomeCounts, Progress, RunState
from evalfleet.store import Store, layout

type _Condition = Callable[[Progress], bool]

CANCELLED_REASON = "Cancelled; `evalfleet resume` continues it."
# A local run writes every second. A fleet run may wait for workers indefinitely.
_HEARTBEAT_TIMEOUT_SECONDS = 10
# Shorter than the heartbeat age that a resume has already waited for.
_CONCURRENT_RESUME_SECONDS = 2


def start_progress(store: Store, plan: Plan, counts: OutcomeCounts, *, fleet: bool) -> None:
    store.delete(layout.get_run_key(plan.run, layout.STOP))
    progress = Progress(trials=plan.trial_count, tally=counts, done_at_start=counts.done, fleet=fleet)
    progress.process = None if fleet else _identify_live_process(os.getpid())
    key = layout.get_run_key(plan.run, layout.PROGRESS)

    def update_record(stored: bytes | None) -> bytes:
        """Reject the second of two concurrent resumes, unless both are on a fleet, where leases exclude duplicates."""
        other = decode_record(Progress, stored, key) if stored else progress
        is_competing = other.started != progress.started and other.state == "running" and not (fleet and other.fleet)
        if is_competing and (abs(get_heartbeat_age(other)) < _CONCURRENT_RESUME_SECONDS or is_running_locally(other)):
            raise UsageError(f"run {plan.run} was just resumed by another process; wait for it, or cancel it first")
        return progress.encode()

    store.update(key, update_record)


def report_progress(store: Store, run: str, counts: OutcomeCounts) -> None:
    _update_progress(store, run, None, lambda progress: progress.state == "running", tally=counts)


def close_progress(store: Store, run: str, observed: Progress, state: RunState, counts: OutcomeCounts) -> None:
    """Set the final `state`, unless a resume has restarted the run since `observed` was read."""
    _update_progress(store, run, observed, lambda stored: stored.started == observed.started, state=state, tally=counts)


def _update_progress(store: Store, run: str, default: Progress | None, condition: _Condition, **fields: object) -> None:
    key = layout.get_run_key(run, layout.PROGRESS)

    def update_record(stored: bytes | None) -> bytes | None:
        progress = decode_record(Progress, stored, key) if stored else default
        if progress is None or not condition(progress):
            return None
        return progress.model_copy(update=fields | {"updated": get_utc_now()}).encode()

    store.update(key, update_record)


def is_stop_requested(store: Store, run: str) -> bool:
    return store.exists(layout.get_run_key(run, layout.STOP))


def is_resumed_locally(progress: Progress | None) -> bool:
    """Return whether a local resume has taken over the run, so that the fleet must not run its trials too."""
    return progress is not None and not progress.fleet


def request_stop(store: Store, run: str) -> None:
    store.put(layout.get_run_key(run, layout.STOP), Record().encode())


def get_run_state(progress: Progress | None) -> RunState:
    """Return the run's state. A local run with an expired heartbeat is incomplete, unless its process is alive."""
    if progress is None:
        return "incomplete"
    expired = (
        progress.state == "running" and not progress.fleet and get_heartbeat_age(progress) > _HEARTBEAT_TIMEOUT_SECONDS
    )
    return "incomplete" if expired and not is_running_locally(progress) else progress.state


def get_heartbeat_age(progress: Progress) -> float:
    return (get_utc_now() - progress.updated).total_seconds()


def is_running_locally(progress: Progress) -> bool:
    """Return whether the run's process is alive on this machine, even if it is suspended."""
    return progress.process is not None and progress.process == _identify_live_process(progress.process[1])


def _identify_live_process(pid: int) -> tuple[str, int, float] | None:
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return socket.gethostname(), pid, process.create_time()
    return None
