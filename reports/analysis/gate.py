"""Evaluation of a run or a comparison against its gate: the exit code and the reasons for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from evalfleet.errors import UsageError
from evalfleet.records.plan import Gate
from evalfleet.records.results import ArmResult, Results
from evalfleet.reports.analysis.confirmation import Assessment
from evalfleet.reports.analysis.diff import Comparison
from evalfleet.reports.analysis.diff import get_gated_indices as get_gated_indices
from evalfleet.reports.formats.document import Banner, Block, BulletList, format_names, truncate_text
from evalfleet.reports.formats.numbers import format_points
from evalfleet.text import pluralize

EXIT_PASSED, EXIT_FAILED, EXIT_USAGE_ERROR, EXIT_INCOMPLETE = range(4)
SCORE_FLOORS = ("score", "mean_score")
"""The names that --floor accepts for an arm's mean score."""
# Floating-point error can put a mean slightly below a threshold that it equals.
_TOLERANCE = 1e-9
_MAX_REASON_LENGTH = 500


@dataclass
class GateResult:
    satisfied: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    """Descriptions of missing results that could change the exit code."""
    suspicions: list[str] = field(default_factory=list)
    """Descriptions of unconfirmed regressions. They matter only if nothing else fails the gate."""

    @property
    def reasons(self) -> list[str]:
        return self.gaps + (self.failures or self.suspicions)

    @property
    def exit_code(self) -> int:
        if self.failures and not self.gaps:
            return EXIT_FAILED
        return EXIT_INCOMPLETE if self.reasons else EXIT_PASSED

    def to_blocks(self) -> list[Block]:
        if self.exit_code == EXIT_PASSED:
            return [Banner(f"Gate passed: {truncate_text('; '.join(dict.fromkeys(self.satisfied)))}.", is_success=True)]
        title = "Incomplete (exit 3):" if self.exit_code == EXIT_INCOMPLETE else "Gate failed (exit 1):"
        reasons = [truncate_text(reason, _MAX_REASON_LENGTH) for reason in self.reasons]
        return [Banner(f"{title} {reasons[0]}.")] if len(reasons) == 1 else [Banner(title), BulletList(reasons)]


def find_gaps(results: Results, arms: Sequence[ArmResult]) -> list[str]:
    # The decision of an early stop excludes errors, and `resume` does not retry them.
    errors = 0 if results.stopped_early else sum(arm.errors for arm in arms)
    gaps = [f"{pluralize(errors, 'trial')} ended in an error"] if errors else []
    if results.state != "finished":
        gaps.append(f"the run is {'still running' if results.state == 'running' else results.state}")
    return gaps


def evaluate_gate(gate: Gate, results: Results) -> GateResult:
    """Evaluate `results` against `gate`, excluding its baseline, which `evaluate_comparisons` handles."""
    result = GateResult(gaps=find_gaps(results, results.arms))
    floors = [*gate.floors.items(), *([] if gate.fail_under is None else [("pass@1", gate.fail_under)])]
    arms = [results.arms[index] for index in get_gated_indices(results.arms)]
    for arm in arms:
        rates = {"pass@1": arm.pass_at_1, f"pass@{arm.k}": arm.pass_at_k, f"pass^{arm.k}": arm.pass_all_k}
        rates |= dict.fromkeys(SCORE_FLOORS, arm.mean_score)
        for name, floor in floors:
            value = (rates | arm.metrics).get(name)
            if value is None:
                result.failures.append(f"{arm.label}: {name} is unknown, and must be at least {floor:g}")
            elif value < floor - _TOLERANCE:
                formatted = f"{value:.4g}" if float(f"{value:.4g}") < floor else str(value)
                result.failures.append(f"{arm.label}: {name} is {formatted}, under {floor:g}")
            else:
                result.satisfied.append(f"{name} is at least {floor:g}")
        if floors or gate.baseline:
            continue
        if arm.failed:
            result.failures.append(
                f"{arm.label}: {arm.failed:,} of {pluralize(arm.passed + arm.failed, 'trial')} failed"
            )
        else:
            result.satisfied.append(
                "no trial failed" + ("" if len(arms) == len(results.arms) else " in an unablated arm")
            )
    return result


def filter_gated(comparisons: Sequence[Comparison]) -> list[Comparison]:
    return [comparisons[index] for index in get_gated_indices([comparison.new_arm for comparison in comparisons])]


def find_mismatches(comparison: Comparison) -> list[str]:
    changed = {"input": comparison.changed_inputs, "graders": comparison.changed_graders}
    reasons = [
        f"the {part} of {pluralize(len(ids), 'case')} changed ({format_names(ids)})"
        for part, ids in changed.items()
        if ids
    ]
    return reasons if comparison.shared_count else ["they have no case in common"]


def check_comparable(base: str, comparisons: Sequence[Comparison]) -> None:
    for comparison in comparisons:
        if reasons := find_mismatches(comparison):
            fix = "Make a new baseline"
            if comparison.changed_graders and not comparison.changed_inputs:
                fix = "Grade both alike with `evalfleet regrade`"
            raise UsageError(
                f"cannot compare with {base}: {', and '.join(reasons)}. {fix}, or compare anyway with --allow-mismatch"
            )


def evaluate_comparisons(comparisons: Sequence[Comparison], result: GateResult) -> GateResult:
    """Add the outcome of `comparisons` to `result`, which must already list the gaps of the new run."""
    result.satisfied.append("no regression and no significant drop")
    for diff in filter_gated(comparisons):
        prefix = f"{diff.new_arm.label}: " if len(comparisons) > 1 else ""
        if diff.regressions:
            result.failures.append(
                f"{prefix}{pluralize(len(diff.regressions), 'regression')} ({format_names(diff.regressions)})"
            )
        if diff.change.is_drop:
            drop = format_points(diff.change.difference, diff.change.interval)
            result.failures.append(f"{prefix}the pass rate dropped significantly: {drop}")
        if diff.score_change and diff.score_change.is_drop:
            result.failures.append(
                f"{prefix}the mean score dropped significantly, from {diff.base_score:.3f} to {diff.new_score:.3f}"
            )
        if diff.unconfirmed:
            suspects = (
                f"{pluralize(len(diff.unconfirmed), 'unconfirmed regression')} ({format_names(diff.unconfirmed)})"
            )
            result.suspicions.append(f"{prefix}chance could explain {suspects}; {_suggest_confirmation(diff)}")
        if diff.is_sequential and result.failures:
            continue  # the run stopped on this failure, so the cases that it left out cannot change it
        if diff.undecided:
            result.gaps.append(
                f"{prefix}the base has no verdict on {pluralize(len(diff.undecided), 'case')} failing now "
                f"({format_names(diff.undecided)}), so a regression cannot be ruled out"
            )
        elif diff.not_run and not result.gaps and not all(case.graded for case in diff.new_arm.cases):
            result.gaps.append(
                f"{prefix}{pluralize(len(diff.not_run), 'case')} never ran ({format_names(diff.not_run)})"
            )
        elif not diff.change.cases and not result.gaps:
            result.gaps.append(f"{prefix}no case was graded in both runs, so nothing was compared")
    return result


def _suggest_confirmation(diff: Comparison) -> str:
    if (confirmation := diff.confirmation) is None:
        return "`evalfleet diff --confirm` reruns those cases"
    reruns = pluralize(len(confirmation.reruns), "rerun")
    if not Assessment(
        confirmation.changes, confirmation.base_source, confirmation.reruns, len(confirmation.reruns)
    ).list_next_reruns():
        return f"{reruns} did not decide, as the base could not be reproduced. Compare with a base of more trials"
    if len(confirmation.reruns) >= confirmation.budget:
        return f"the budget of {reruns} is spent, and `evalfleet diff --confirm` adds another"
    return f"it is undecided after {reruns}, and `evalfleet diff --confirm` continues"
