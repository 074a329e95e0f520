"""What each ablation of a run removed: the difference between a task's full base and its ablated base."""

from collections.abc import Iterator
from dataclasses import replace

from evalfleet.records.base import load_record
from evalfleet.records.evidence import BaseSnapshot, Evidence
from evalfleet.records.plan import Plan, Trial
from evalfleet.records.task import FULL
from evalfleet.reports.views.trial_view import get_base_files
from evalfleet.store import Store, layout
lazy from evalfleet.reports.views.workspace_diff import FileChange, iter_base_changes


def describe_ablations(plan: Plan) -> dict[str, object]:
    return {arm.ablation: plan.ablations.get(arm.ablation) for arm in plan.arms if arm.ablation != FULL}


def iter_ablated_files(store: Store, plan: Plan) -> Iterator[dict[str, object]]:
    """Yield each changed file of each task and ablation, or one item with no `file` if nothing changed."""
    reported: set[tuple[str, str]] = set()
    for trial in map(plan.get_trial, range(plan.trial_count)):
        key = task, ablation = trial.task.name, plan.arms[trial.arm].ablation
        if ablation == FULL or key in reported or not (bases := _load_bases(store, plan, trial)):
            continue
        reported.add(key)
        change = None
        for change in _iter_changes(store, *bases):
            yield {"task": task, "ablation": ablation, "file": change}
        if change is None:
            yield {"task": task, "ablation": ablation, "file": None, "is_unchanged": bases[1].not_ablated}


def _load_bases(store: Store, plan: Plan, trial: Trial) -> tuple[BaseSnapshot, BaseSnapshot] | None:
    """Return the full base and the ablated base of `trial`, or None if it has no evidence."""
    evidence = load_record(store, layout.get_trial_key(plan.run, trial.id, layout.EVIDENCE), Evidence)
    if evidence is None:
        return None
    # A regrade builds no bases, so they are in the run that executed the agent.
    key = layout.get_run_key(evidence.run, f"bases/{trial.id.partition('.')[0]}.json")
    if (full := load_record(store, key, BaseSnapshot)) is None:
        raise FileNotFoundError(f"{key} is missing")
    return full, evidence.base


def _iter_changes(store: Store, full: BaseSnapshot, ablated: BaseSnapshot) -> Iterator[FileChange]:
    for prefix, before, after in (("", full.workspace, ablated.workspace), ("~/", full.home, ablated.home)):
        if before and after and before != after:
            for change in iter_base_changes(get_base_files(store, before), get_base_files(store, after)):
                yield replace(change, path=prefix + change.path)
