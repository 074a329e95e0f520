"""Reading and waiting for a run that other processes are working on."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from evalfleet.errors import UsageError, mask_passwords
from evalfleet.producer.dispatch.activity import ActivityFollower
from evalfleet.producer.dispatch.status import ProgressCallback, RunStatus, create_reporter
from evalfleet.records.base import get_utc_now
from evalfleet.records.plan import Plan
from evalfleet.records.results import Progress, Results
from evalfleet.runs.lookup import load_progress, load_results
from evalfleet.runs.progress import get_heartbeat_age, get_run_state, is_resumed_locally, is_running_locally
from evalfleet.store import Store
from evalfleet.workers.aggregate import aggregate_run, compute_results
from evalfleet.workers.runtime.spool import Spool
lazy from evalfleet.workers.fleet.broker import BrokerUnusableError
lazy from evalfleet.workers.fleet.closing import close_run, unregister_if_taken_over
lazy from evalfleet.workers.fleet.messages import BROKER_ERRORS, MessagePublisher
lazy from evalfleet.workers.fleet.records import ActiveRun
lazy from evalfleet.workers.fleet.registry import JobRegistry
lazy from evalfleet.workers.fleet.routing import describe_blockers, describe_excluded_workers

logger = logging.getLogger(__name__)
_GRACE_SECONDS, _PROBE_INTERVAL_SECONDS = 3.0, 2.0
_LOST_MESSAGE = "Redis no longer knows this run; `evalfleet resume` rebuilds it from the store."


def get_results(store: Store, plan: Plan, *, is_lost: bool = False) -> Results:
    """Return the stored results of a run that has ended, else those of its grades so far."""
    progress = load_progress(store, plan.run)
    if results := _load_final_results(store, plan.run, progress):
        return results
    state = "incomplete" if is_lost else get_run_state(progress)
    reason = (
        _LOST_MESSAGE
        if is_lost
        else ""
        if state == "running"
        else "Its process is gone; `evalfleet resume` continues it."
    )
    return compute_results(store, plan, incomplete_state=state, reason=reason)[0]


def _load_final_results(store: Store, run: str, progress: Progress | None) -> Results | None:
    """Return results.json, unless it predates the run's last resume."""
    if progress is None or progress.state == "running" or (results := load_results(store, run)) is None:
        return None
    counts = results.passed, results.failed, results.errors
    return results if counts == (progress.tally.passed, progress.tally.failed, progress.tally.errors) else None


def _finalize_results(store: Store, plan: Plan, progress: Progress | None) -> Results:
    if progress is None or progress.state == "running":
        return get_results(store, plan)
    # If the workers could not write the summary, this either writes it or raises the cause.
    return _load_final_results(store, plan.run, progress) or aggregate_run(store, plan, incomplete_state=progress.state)


def get_status(store: Store, plan: Plan, registry: JobRegistry | None) -> RunStatus:
    progress = load_progress(store, plan.run) or Progress(state="incomplete", trials=plan.trial_count)
    warnings: list[str] = []
    if registry and progress.fleet and progress.state == "running":
        if active := registry.get_active_run(plan.run):
            progress.tally, progress.updated = registry.get_counts(plan.run), get_utc_now()
            warnings = list_run_problems(registry, active)
            # A halted run normally ends with its summary, which cannot be written now.
            is_halted = registry.get_halt_state(plan.run)[0] and not registry.get_lease_holders(plan.run)
            if is_halted and any(worker.store_error for worker in registry.list_workers()):
                progress.state = "incomplete"
        elif (progress := load_progress(store, plan.run) or progress).state == "running":
            progress.state, warnings = "incomplete", [_LOST_MESSAGE]
    if location := Spool(store).describe_run(plan.run):
        warnings.append(
            f"the store did not accept some of this run's results. {location}; `evalfleet resume` commits it"
        )
    status = RunStatus.from_counts(plan, progress.tally, progress.remaining_seconds)
    return replace(status, state=get_run_state(progress), warnings=tuple(warnings))


def check_not_running(store: Store, plan: Plan, *, fleet: bool) -> None:
    """Raise `UsageError` if resuming could pay for a trial twice. Only a fleet has leases to prevent that."""
    progress = load_progress(store, plan.run)
    if progress is None or progress.state != "running":
        return
    if fleet and progress.fleet:
        time.sleep(1.5)  # if Redis has just restarted empty, running trials need this long to reclaim their leases
    elif is_running_locally(progress) or _has_heartbeat(store, plan.run, progress):
        location = "on a fleet; give its --broker" if progress.fleet else "in another process; wait for it"
        raise UsageError(f"run {plan.run} is still running {location}, or cancel it first")


def _has_heartbeat(store: Store, run: str, previous: Progress) -> bool:
    """A process that works on a run writes its progress every second."""
    time.sleep(max(0, min(2.5, 3 - get_heartbeat_age(previous))))
    latest = load_progress(store, run)
    return latest is not None and latest.updated != previous.updated and latest.state == "running"


def list_fleet_warnings(registry: JobRegistry, active: ActiveRun) -> list[str]:
    """Return the reasons why no worker takes some of the run's jobs."""
    workers = registry.list_workers()
    if not workers and (note := registry.get_scaling_note(active.run)):
        return [note]
    return describe_blockers(
        active, workers, [queue for queue in active.queues if registry.count_queued_jobs(active.run, queue)]
    )


def list_run_problems(registry: JobRegistry, active: ActiveRun) -> list[str]:
    """Return the fleet warnings, with the run's halt reason and each excluded worker."""
    excluded = describe_excluded_workers(active, registry.list_workers())
    problems = [registry.get_halt_state(active.run)[0], *list_fleet_warnings(registry, active), *excluded]
    return list(dict.fromkeys(filter(None, problems)))


def follow_store(store: Store, plan: Plan, on_progress: ProgressCallback | None) -> Results:
    report, has_warned = create_reporter(plan, on_progress), False
    activity = ActivityFollower(store, plan)
    while (progress := load_progress(store, plan.run)) and get_run_state(progress) == "running":
        activity.log_new_lines()
        report(progress.tally)
        if progress.fleet and not has_warned and get_heartbeat_age(progress) > 15:
            has_warned = True
            logger.warning("no worker is reporting on this run; with --broker, `status` says why. Waiting.")
        time.sleep(0.25)
    return _finalize_results(store, plan, progress)


def follow_fleet(
    store: Store,
    plan: Plan,
    registry: JobRegistry,
    enqueue_again: Callable[[], object] | None,
    on_progress: ProgressCallback | None = None,
) -> Results:
    """Wait for the results, or for a permanent Redis error. `enqueue_again` is called if Redis loses the run."""
    try:
        return _poll_fleet(store, plan, registry, enqueue_again, on_progress) or follow_store(store, plan, on_progress)
    except BrokerUnusableError as error:
        if results := _load_final_results(store, plan.run, load_progress(store, plan.run)):
            return results
        logger.error("%s", mask_passwords(str(error)))
        reason = f"The broker is unusable: {error.reason}. Workers continue the run once that is fixed."
        return compute_results(store, plan, incomplete_state="incomplete", reason=reason)[0]


def _poll_fleet(
    store: Store,
    plan: Plan,
    registry: JobRegistry,
    enqueue_again: Callable[[], object] | None,
    on_progress: ProgressCallback | None,
) -> Results | None:
    """Return None if a local resume has taken the run over."""
    report, logged_warnings = create_reporter(plan, on_progress), set[str]()
    activity = ActivityFollower(store, plan)
    last_checked, last_registered = 0.0, time.monotonic()
    last_busy, next_probe = last_registered, last_registered + _PROBE_INTERVAL_SECONDS

    def log_new_warnings(warnings: set[str]) -> None:
        nonlocal logged_warnings
        for warning in sorted(warnings - logged_warnings):
            logger.warning("%s. Waiting.", warning)
        logged_warnings = warnings

    while True:
        time.sleep(0.05)
        activity.log_new_lines()
        with suppress(*BROKER_ERRORS):
            if time.monotonic() >= next_probe:  # reads alone succeed on a full server or a replica
                next_probe = time.monotonic() + _PROBE_INTERVAL_SECONDS
                registry.check_usable()
            active, current_time = registry.get_active_run(plan.run), time.monotonic()
            if active is None:
                if is_resumed_locally(progress := load_progress(store, plan.run)):
                    return None
                if get_run_state(progress) != "running":
                    if progress:
                        report(progress.tally)
                    return _finalize_results(store, plan, progress)
                # A resume briefly removes the run from Redis, and lease holders need time to reclaim their leases.
                if current_time - last_registered > _GRACE_SECONDS:
                    if enqueue_again is None:
                        return get_results(store, plan, is_lost=True)
                    logger.warning("Redis lost this run; rebuilding it from the store.")
                    enqueue_again()
                continue
            last_registered = current_time
            if (counts := registry.get_counts(plan.run)).done or not last_checked:
                report(counts)
            if current_time - last_checked < 1:
                continue
            last_checked = current_time
            if registry.get_lease_holders(plan.run) or (
                registry.count_unfinished_jobs(plan.run) and not registry.get_halt_state(plan.run)[0]
            ):
                last_busy = current_time
                log_new_warnings(set(list_fleet_warnings(registry, active)))
                if logged_warnings and is_resumed_locally(load_progress(store, plan.run)):
                    return None
            elif current_time - last_busy > _GRACE_SECONDS:  # only the summary remains, and no worker has claimed it
                messages = MessagePublisher(registry)
                if unregister_if_taken_over(store, messages, active):
                    return None
                if results := close_run(store, plan, messages, active):
                    return results
                last_busy = time.monotonic()
            continue
        last_registered = time.monotonic()
        log_new_warnings(logged_warnings | {"Redis does not answer"})
