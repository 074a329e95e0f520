"""The aggregate job: derive a run's results and reports from its grades. Safe to repeat at any time."""

import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from evalfleet.errors import CorruptDataError
from evalfleet.filesystem.scratch import get_scratch_root
from evalfleet.records.base import load_record
from evalfleet.records.plan import Plan
from evalfleet.records.results import OUTCOME_ADAPTER, Outcome, OutcomeCounts, Progress, Results, RunState
from evalfleet.reports.formats.document import Block
from evalfleet.reports.stored_reports import render_report_files
from evalfleet.reports.views.diff_report import build_verdict_changes
from evalfleet.runs.baseline import load_rerun_log
from evalfleet.runs.lookup import load_progress
from evalfleet.runs.progress import close_progress
from evalfleet.store import Store, layout
from evalfleet.workers.jobs import get_workload, load_outcomes
lazy from evalfleet.workers.decisions.early_stop import create_monitor

_MAX_PUBLISH_ATTEMPTS = 5


def compute_results(
    store: Store,
    plan: Plan,
    known_outcomes: Iterable[Outcome] = (),
    incomplete_state: RunState = "running",
    reason: str = "",
) -> tuple[Results, Collection[Outcome]]:
    """Compute the results from the outcomes that are stored now, without writing anything."""
    results, outcomes = get_workload(plan).compute_results(store, plan, known_outcomes, incomplete_state, reason)
    if plan.early_stop and (monitor := create_monitor(store, plan, outcomes)):
        monitor.update_results(results)
    if log := load_rerun_log(store, plan.run):
        results.confirmations = log.confirmations
        if results.cost is not None:
            results.cost += log.rerun_cost
    if incomplete_state == "running" and (log or plan.gate.baseline or plan.early_stop):
        results.state = "running"  # reruns, or trials that started before the decision, may still finish
    return results, outcomes


def aggregate_run(
    store: Store,
    plan: Plan,
    known_outcomes: Iterable[Outcome] = (),
    incomplete_state: RunState = "incomplete",
    reason: str = "",
) -> Results:
    """Write the results and reports. `incomplete_state` and `reason` apply if some trial has no outcome."""
    progress = load_progress(store, plan.run) or Progress(trials=plan.trial_count)
    for _ in range(_MAX_PUBLISH_ATTEMPTS):
        results, outcomes = compute_results(store, plan, known_outcomes, incomplete_state, reason)
        # If a newer aggregation finishes first, this one may have overwritten its reports, and so repeats.
        if _publish_results(store, plan, results, outcomes):
            counts = OutcomeCounts(cost=sum(item.cost or 0 for group in results.confirmations for item in group.reruns))
            for outcome in outcomes:
                counts.add_outcome(outcome)
            close_progress(store, plan.run, progress, results.state, counts)
            break
        known_outcomes = outcomes
    return results


def describe_regrade_changes(store: Store, plan: Plan, outcomes: Iterable[Outcome]) -> Iterator[Block]:
    """Yield the verdicts that a regrade changed, or nothing if the original run is missing or corrupt."""
    with suppress(CorruptDataError):
        if plan.regrade_of and (original := load_record(store, layout.get_run_key(plan.regrade_of, layout.PLAN), Plan)):
            yield from build_verdict_changes(original.run, load_outcomes(store, original), outcomes)


def _publish_results(store: Store, plan: Plan, results: Results, outcomes: Collection[Outcome]) -> bool:
    key = layout.get_run_key(plan.run, layout.RESULTS)

    def is_superseded(stored: bytes | None) -> bool:
        if stored is None:
            return False
        try:
            passed, failed, errors = Results.decode_counts(stored)
        except CorruptDataError:
            return False
        # These counts order two results, because a grade is never revoked.
        return (passed + failed, errors) > (results.passed + results.failed, results.errors)

    if is_superseded(store.get(key)):
        return False
    lines = (OUTCOME_ADAPTER.dump_json(outcome, exclude_none=True) + b"\n" for outcome in outcomes)
    _put_chunks(store, layout.get_run_key(plan.run, layout.TRIALS), lines)
    for name, path in get_workload(plan).iter_result_files(store, plan):
        store.put(layout.get_run_key(plan.run, name), path)
    for name, chunks in render_report_files(
        store, plan, results, outcomes, describe_regrade_changes(store, plan, outcomes)
    ):
        _put_chunks(store, layout.get_run_key(plan.run, name), chunks)
    store.update(key, lambda stored: None if is_superseded(stored) else results.encode())
    return not is_superseded(store.get(key))


def _put_chunks(store: Store, key: str, chunks: Iterable[bytes]) -> None:
    with tempfile.NamedTemporaryFile(dir=get_scratch_root(None)) as file:
        file.writelines(chunks)
        file.flush()
        store.put(key, Path(file.name))
