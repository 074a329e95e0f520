"""Closing a fleet run: writing its summary and removing it from Redis."""

from contextlib import suppress

from evalfleet.compressed_sequence import CompressedSequence
from evalfleet.errors import StoreError
from evalfleet.records.plan import Plan
from evalfleet.records.results import Outcome, Results
from evalfleet.reports.analysis.early_stopping import DECIDED_REASON
from evalfleet.runs.lookup import load_progress
from evalfleet.runs.progress import close_progress, is_resumed_locally
from evalfleet.store import Store
from evalfleet.workers.aggregate import aggregate_run
from evalfleet.workers.fleet.messages import MessagePublisher
from evalfleet.workers.fleet.records import ActiveRun
from evalfleet.workers.jobs import plan_rerun_jobs
from evalfleet.workers.runtime.workload import Backlog


def close_run(store: Store, plan: Plan, messages: MessagePublisher, active: ActiveRun) -> Results | None:
    """Return None if the run has rerun jobs, which are then enqueued as its next round."""
    reason, is_cancelled = messages.registry.get_halt_state(plan.run)
    if reason in ("", DECIDED_REASON) and not is_cancelled and _enqueue_reruns(store, plan, messages, active):
        return None
    outcomes = messages.registry.iter_outcomes(plan.run)
    try:
        results = aggregate_run(store, plan, outcomes, "cancelled" if is_cancelled else "incomplete", reason)
    except StoreError as error:
        if not reason:
            raise
        raise type(error)(f"{reason} The summary cannot be written: {error}") from error
    messages.unregister_run(active)
    return results


def _enqueue_reruns(store: Store, plan: Plan, messages: MessagePublisher, active: ActiveRun) -> bool:
    if not (jobs := plan_rerun_jobs(store, plan, messages.registry.iter_outcomes(plan.run))):
        return False
    outcomes = CompressedSequence(Outcome, messages.registry.iter_outcomes(plan.run))
    messages.enqueue_run(store, plan, Backlog(jobs, messages.registry.get_counts(plan.run), outcomes))
    messages.delete_chord(active)
    return True


def unregister_if_taken_over(store: Store, messages: MessagePublisher, active: ActiveRun) -> bool:
    """Unregister the run and return True if a local resume took it over. A summary would mark that as ended."""
    if is_taken_over := is_resumed_locally(load_progress(store, active.run)):
        messages.unregister_run(active)
    return is_taken_over


def abandon_run(store: Store, messages: MessagePublisher, active: ActiveRun) -> None:
    """Close a run whose summary cannot be written, so that no command waits for it indefinitely."""
    with suppress(StoreError):
        if progress := load_progress(store, active.run):
            close_progress(store, active.run, progress, "incomplete", messages.registry.get_counts(active.run))
    messages.unregister_run(active)
