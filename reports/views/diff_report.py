"""The report of a comparison, for `diff`, --baseline and `regrade`."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from evalfleet.compressed_sequence import SequentialLookup
from evalfleet.records.base import FORMAT
from evalfleet.records.decisions import Confirmation
from evalfleet.records.results import CaseResult, Outcome, Results
from evalfleet.reports.analysis.diff import CASE_LISTS, Comparison
from evalfleet.reports.analysis.gate import GateResult, filter_gated, find_mismatches
from evalfleet.reports.formats.document import (
    MAX_ROWS,
    Block,
    BulletList,
    Heading,
    Table,
    build_truncated_table,
    format_names,
    truncate_text,
)
from evalfleet.reports.formats.numbers import (
    format_case_counts,
    format_dollars,
    format_number,
    format_percent,
    format_points,
)
from evalfleet.text import pluralize

_MAX_CHANGED_VERDICTS = 50


def build_verdict_changes(old_run: str, old: Iterable[Outcome], new: Iterable[Outcome]) -> Iterator[Block]:
    old_statuses = SequentialLookup((outcome.trial, outcome.status) for outcome in old)
    paired = ((old_statuses.pop(outcome.trial) or "not graded", outcome) for outcome in new)
    changed = ([item.trial, status, item.status, item.detail] for status, item in paired if status != item.status)
    rows = list(islice(changed, _MAX_CHANGED_VERDICTS))
    total = len(rows) + sum(1 for _ in changed)
    yield Heading(f"{pluralize(total, 'verdict') if rows else 'No verdicts'} changed since run {old_run}")
    if rows:
        hint = "`evalfleet diff --allow-mismatch` compares every case"
        yield from build_truncated_table(["Trial", "Was", "Now", "Why"], rows, total, hint, _MAX_CHANGED_VERDICTS)


def build_diff_report(base: Results, new: Results, comparisons: Sequence[Comparison]) -> Iterator[Block]:
    gated = {id(diff) for diff in filter_gated(comparisons)}
    for diff in comparisons:
        if len(base.arms) > 1 or len(new.arms) > 1:
            labels = " to ".join(dict.fromkeys((diff.base_arm.label, diff.new_arm.label)))
            yield Heading(f"Arm {truncate_text(labels)}{'' if id(diff) in gated else ' (ablated, so not gated)'}", 3)
        yield from _report_comparison(diff)
    paired = {id(arm) for diff in comparisons for arm in (diff.base_arm, diff.new_arm)}
    for side, results in ("base", base), ("new run", new):
        if unpaired := [arm.label for arm in results.arms if id(arm) not in paired]:
            yield f"Arms of the {side} that were not compared: {format_names(unpaired)}."


def build_measure_table(diff: Comparison) -> Table:
    change = diff.change
    rows = [
        [
            "pass rate",
            format_percent(diff.base_rate),
            format_percent(diff.new_rate),
            format_points(change.difference, change.interval),
        ]
    ]
    if (score := diff.score_change) and score.interval:
        limits = f"{score.difference:+.3f} ({score.interval[0]:+.3f} to {score.interval[1]:+.3f})"
        rows.append(["mean score", f"{diff.base_score:.3f}", f"{diff.new_score:.3f}", limits])
    has_same_cases = not (diff.added or diff.removed or diff.errored or diff.not_run)
    for name, after in diff.new_arm.metrics.items():
        if has_same_cases and (before := diff.base_arm.metrics.get(name)) is not None and after is not None:
            rows.append([name, format_number(before), format_number(after), f"{after - before:+.4f}"])
    return Table(["Measure", "Base", "New", "Change (95% interval)"], rows)


def _report_comparison(diff: Comparison) -> Iterator[Block]:
    change = diff.change
    yield build_measure_table(diff)
    yield f"Paired over the {pluralize(change.cases, 'case')} that both graded. {change.reading}"
    counts = [pluralize(len(diff.regressions), "regression"), f"{len(diff.new_passes):,} newly passing"]
    counts += [f"{len(ids):,} {name.replace('_', ' ')}" for name in CASE_LISTS[2:] if (ids := getattr(diff, name))]
    yield f"Cases: {', '.join(counts)}."
    if diff.confirmation:
        yield from report_reruns(diff.confirmation)
    if reasons := find_mismatches(diff):
        yield f"Compared despite a mismatch: {', and '.join(reasons)}."
    if diff.unverified_count:
        cases = pluralize(diff.unverified_count, "case")
        yield f"Not checked: whether the inputs or graders of {cases} changed (no digests)."
    if diff.differences:
        yield Heading("What else differs", 3)
        changed = ([name, before or "none", after or "none"] for name, (before, after) in diff.differences.items())
        yield from build_truncated_table(["What", "Base", "New"], changed, len(diff.differences), "see --json")
    yield from _report_case_lists(diff)


def report_reruns(confirmation: Confirmation) -> Iterator[Block]:
    cost = sum(rerun.cost or 0 for rerun in confirmation.reruns)
    counts = f"{len(confirmation.reruns):,} of a budget of {confirmation.budget:,}"
    yield f"Reruns, which are in no rate: {counts}{f', for {format_dollars(cost)}' if cost else ''}."
    if confirmation.base_source == "unavailable":
        yield "The base cannot be rerun from this store, so only the new side was."
    errors = {rerun.side: rerun.detail for rerun in confirmation.reruns if rerun.status == "error"}
    for side, message in errors.items():
        yield f"A rerun of the {side} side ended in an error: {truncate_text(message)}"


def format_case(diff: Comparison, case: CaseResult) -> str:
    has_score = diff.score_change and case.mean_score is not None
    return format_case_counts(case) + (f", score {case.mean_score:.2f}" if has_score else "")


def format_reruns(confirmation: Confirmation, case: str) -> str:
    statuses = {
        side: [item.status for item in confirmation.reruns if (item.case, item.side) == (case, side)]
        for side in ("base", "new")
    }
    return ", ".join(
        f"{side} passed {found.count('pass')} of {len(found)}" for side, found in statuses.items() if found
    )


def _report_case_lists(diff: Comparison) -> Iterator[Block]:
    collapse = ", or the score collapsed" if diff.score_change else ""
    for title, ids in (
        (f"Regressions: every trial passed, now none does{collapse}", diff.regressions),
        ("Unconfirmed: suspected regressions that chance could explain", diff.unconfirmed),
        ("Cleared: suspected regressions that reruns showed to be noise", diff.cleared),
        ("New passes: no trial passed, now all do", diff.new_passes),
        ("Flappy: both passes and failures in one run", diff.flappy),
        ("Errored: errors count as neither pass nor fail", diff.errored),
    ):
        if ids:
            shown, arms = dict.fromkeys(ids[:MAX_ROWS]), (diff.base_arm, diff.new_arm)
            old, new = ({case.id: case for case in arm.cases if case.id in shown} for arm in arms)
            yield Heading(title, 3)
            columns = ["Case", "Base", "New"]
            rows = [
                [case, format_case(diff, old[case]) if case in old else "absent", format_case(diff, new[case])]
                for case in shown
            ]
            if diff.confirmation and ids[0] in diff.observed.suspects:
                columns.append("Reruns")
                rows = [[*row, format_reruns(diff.confirmation, row[0])] for row in rows]
            yield from build_truncated_table(columns, rows, len(ids), "`evalfleet diff --json` lists every case")
    others = {"Added": diff.added, "Removed": diff.removed, "Not run": diff.not_run}
    if lines := [f"{name}: {format_names(ids, MAX_ROWS)}" for name, ids in others.items() if ids]:
        yield Heading("Not compared", 3)
        yield BulletList(lines)


def build_diff_document(
    base: Results, new: Results, comparisons: Sequence[Comparison], gate: GateResult
) -> dict[str, object]:
    """Build the output of `diff --json`. The top-level case lists are the union over the gated pairs."""
    gated = filter_gated(comparisons)
    lists = {name: list(dict.fromkeys(case for diff in gated for case in getattr(diff, name))) for name in CASE_LISTS}
    pairs = [
        {
            "base_arm": diff.base_arm.label,
            "new_arm": diff.new_arm.label,
            "gated": any(diff is other for other in gated),
            "base_rate": diff.base_rate,
            "new_rate": diff.new_rate,
            **vars(diff.change),
            "significant_drop": diff.is_drop,
            "base_score": diff.base_score,
            "new_score": diff.new_score,
            "score": vars(diff.score_change) if diff.score_change else None,
            "reruns": len(diff.confirmation.reruns) if diff.confirmation else 0,
            "differences": {name: {"base": before, "new": after} for name, (before, after) in diff.differences.items()},
            **{name: getattr(diff, name) for name in (*CASE_LISTS, "changed_inputs", "changed_graders")},
        }
        for diff in comparisons
    ]
    gate_fields = {"exit_code": gate.exit_code, "reasons": gate.reasons}
    return {"format": FORMAT, "base": base.run, "new": new.run, **gate_fields, **lists, "pairs": pairs}
