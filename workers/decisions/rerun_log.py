"""Maintaining a run's reruns.json: which comparisons it confirms, and which reruns they need next."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from evalfleet.errors import CorruptDataError, UsageError
from evalfleet.records.base import decode_record
from evalfleet.records.decisions import BaseSource, Confirmation, Rerun, RerunLog, Side
from evalfleet.records.plan import Plan
from evalfleet.records.results import Results
from evalfleet.reports.analysis.confirmation import Assessment, compute_default_budget
from evalfleet.reports.analysis.diff import ArmPair, Comparison
from evalfleet.runs.lookup import load_plan
from evalfleet.store import Store, layout


class RerunRequest(NamedTuple):
    confirmation: int
    """An index into `RerunLog.confirmations`."""
    case: str
    side: Side
    number: int


def update_rerun_log(store: Store, run: str, modify: Callable[[RerunLog], object]) -> RerunLog:
    """Apply `modify` atomically, and return the new log. It is called again if another writer came first."""
    key, log = layout.get_run_key(run, layout.RERUNS), RerunLog()

    def update_record(stored: bytes | None) -> bytes:
        nonlocal log
        modify(log := decode_record(RerunLog, stored, key) if stored else RerunLog())
        return log.encode()

    store.update(key, update_record)
    return log


def open_confirmations(
    store: Store,
    plan: Plan,
    base: Results,
    comparisons: Sequence[tuple[ArmPair, Comparison]],
    *,
    planned_cost: float,
    max_reruns: int | None,
    renew_budget: bool,
) -> RerunLog:
    """Add a confirmation for each of `comparisons`, or update the suspects of the one that it already has."""
    base_plan = find_plan(store, base.run)
    if base_plan and base_plan.created != base.created:  # the results came from a file of another store
        base_plan = None

    def add_confirmations(log: RerunLog) -> None:
        log.planned_cost = planned_cost
        existing = {(item.base, item.base_arm, item.new_arm): item for item in log.confirmations}
        for pair, comparison in comparisons:
            budget = compute_default_budget(plan.trial_count // len(plan.arms)) if max_reruns is None else max_reruns
            if confirmation := existing.get((base.run, *pair)):
                confirmation.changes = comparison.observed
                if renew_budget:
                    confirmation.budget = len(confirmation.reruns) + budget
                continue
            log.confirmations.append(
                Confirmation(
                    base=base.run,
                    base_arm=pair[0],
                    new_arm=pair[1],
                    base_source=_classify_base(base_plan, plan, pair),
                    changes=comparison.observed,
                    budget=budget,
                )
            )

    return update_rerun_log(store, plan.run, add_confirmations)


def find_plan(store: Store, run: str) -> Plan | None:
    with suppress(UsageError, CorruptDataError):
        return load_plan(store, run) if run.strip(".") else None
    return None


def _classify_base(base: Plan | None, new: Plan, pair: ArmPair) -> BaseSource:
    if base is None or bool(base.rows) != bool(new.rows):
        return "unavailable"
    if base.rows is None:
        return "stored"
    base_subject, new_subject = base.subjects[pair[0]], new.subjects[pair[1]]
    if base_subject.kind == "model":
        return "stored"
    if base_subject.kind == "cmd" and not base_subject.cwd:  # it was uploaded, and needs a fleet's sandbox
        return "stored" if new_subject.kind == "cmd" and not new_subject.cwd else "unavailable"
    # A local program or a server is rerun as it is now, which is pointless if the new run used the same one.
    is_distinct = (base_subject.argv, base_subject.url) != (new_subject.argv, new_subject.url)
    return "live" if is_distinct and base_subject.cwd == new_subject.cwd else "unavailable"


def retry_errors(log: RerunLog) -> None:
    for confirmation in log.confirmations:
        confirmation.retry_index = len(confirmation.reruns)


def append_reruns(store: Store, run: str, confirmation: int, reruns: Iterable[Rerun]) -> RerunLog:
    """Add `reruns`. For each case, side and number, the first is kept, so a duplicate job adds nothing."""
    added = list(reruns)

    def append_missing(log: RerunLog) -> None:
        stored = log.confirmations[confirmation].reruns
        keys = {(rerun.case, rerun.side, rerun.number) for rerun in stored}
        for rerun in added:
            if (key := (rerun.case, rerun.side, rerun.number)) not in keys:
                keys.add(key)
                stored.append(rerun)

    return update_rerun_log(store, run, append_missing)


def list_requests(log: RerunLog, plan: Plan) -> list[RerunRequest]:
    """Return the next rerun of each case that needs one, except in confirmations that have spent their budget."""
    if plan.max_cost is not None and log.planned_cost + log.rerun_cost >= plan.max_cost:
        return []
    return [
        RerunRequest(index, *request)
        for index, confirmation in enumerate(log.confirmations)
        if len(confirmation.reruns) < confirmation.budget
        for request in Assessment.from_confirmation(confirmation).list_next_reruns()
    ]
