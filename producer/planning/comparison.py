"""Resolving the runs and arms that `diff` and --baseline compare."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from evalfleet.errors import UsageError
from evalfleet.producer.dispatch.following import get_results
from evalfleet.producer.planning.rows_recheck import mark_outdated_verdicts
from evalfleet.records.plan import Plan
from evalfleet.records.results import Results
from evalfleet.reports.analysis.comparable import read_comparable
from evalfleet.reports.analysis.diff import ArmPair, compare_arms, pair_arms
from evalfleet.reports.analysis.gate import check_comparable, filter_gated, get_gated_indices
from evalfleet.reports.formats.document import format_names
from evalfleet.runs.arms import find_arm_indices
from evalfleet.runs.lookup import find_run
from evalfleet.store import Store, layout
from evalfleet.workers.aggregate import compute_results


def resolve_results(source: str | os.PathLike[str], get_store: Callable[[], Store]) -> Results:
    """`source` is a run's name, a file, or a directory that `pull` wrote. Only a run's name opens the store."""
    if not (name := os.fspath(source)).strip():
        raise UsageError(
            "the run to compare (BASE, NEW or --baseline) is empty; give a run, a results.json or a verdicts.jsonl"
        )
    if name != "latest" and os.path.isfile(pulled := Path(name, layout.RESULTS)):
        return read_comparable(pulled)
    if name != "latest" and (os.path.isfile(name) or "/" in name or "." in name):
        return read_comparable(Path(name).expanduser())
    store = get_store()
    # Nothing would be a regression against a calibration's `noop` arm.
    return load_comparable(store, find_run(store, name, skip_calibrations=True))


def load_comparable(store: Store, plan: Plan) -> Results:
    return mark_outdated_verdicts(store, plan, get_results(store, plan))


def choose_arm_pairs(
    base: Results, new: Results, base_arm: str | int | None, new_arm: str | int | None
) -> list[ArmPair]:
    if base_arm is None and new_arm is None:
        if pairs := pair_arms(base, new):
            return pairs
    else:
        base_index, new_index = _find_arm(base, base_arm, "--base-arm"), _find_arm(new, new_arm, "--new-arm")
        if base_index is not None and new_index is not None:
            return [(base_index, new_index)]
    raise UsageError(f"{_describe_ambiguity(base, new)}; choose with --base-arm and --new-arm, by name or number")


def upload_baseline(store: Store, plan: Plan, base: Results, *, allow_mismatch: bool) -> str:
    """Store `base` as a blob, so that any machine can gate `plan` on it, and return its digest."""
    if base.state == "running":
        raise UsageError(f"--baseline: run {base.run} is still running; wait for it, or name an earlier run")
    planned, _ = compute_results(store, plan)
    pairs = pair_arms(base, planned)
    # An arm with no counterpart would always pass the gate.
    if not set(get_gated_indices(planned.arms)) <= {new_index for _, new_index in pairs}:
        raise UsageError(
            f"--baseline: {_describe_ambiguity(base, planned)}; run the baseline's arms, "
            "or leave out --baseline and use `evalfleet diff --base-arm --new-arm` afterwards"
        )
    comparisons = [compare_arms(base, planned, pair) for pair in pairs]
    if not allow_mismatch:
        check_comparable(base.run, comparisons)
    for comparison in filter_gated(comparisons):
        removed = set(comparison.removed)
        if not any(case.graded and case.id not in removed for case in comparison.base_arm.cases):
            raise UsageError(f"--baseline: {base.run} has no verdict on any case of this run; name another baseline")
    data = base.encode()
    store.put(layout.get_blob_key(digest := hashlib.sha256(data).hexdigest()), data)
    return digest


def _describe_ambiguity(base: Results, new: Results) -> str:
    base_arms, new_arms = (
        format_names([f"{number} '{arm.label}'" for number, arm in enumerate(results.arms, 1)], 20)
        for results in (base, new)
    )
    return f"it is ambiguous which arms to compare: the base has {base_arms}, and the new run has {new_arms}"


def _find_arm(results: Results, name: str | int | None, flag: str) -> int | None:
    """Return the index of the arm, or None if `name` is ambiguous."""
    if name is None:
        return 0 if len(results.arms) == 1 else None
    matches = find_arm_indices(results.arms, name, flag)
    return matches[0] if len(matches) == 1 else None
