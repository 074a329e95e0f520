"""The documents of the comparison view: the result of `compare_arms`, with the trials of each changed case."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product

from evalfleet.compressed_sequence import SequentialLookup, iter_sorted
from evalfleet.errors import UsageError
from evalfleet.records.results import CaseResult, Outcome, Results
from evalfleet.reports.analysis.diff import ArmPair, Comparison, classify_change, compare_arms, join_cases, pair_arms
from evalfleet.reports.analysis.gate import filter_gated
from evalfleet.reports.dashboard.run_documents import TrialMark, build_mark, parse_setting
from evalfleet.reports.views.diff_report import build_measure_table, format_case, format_reruns, report_reruns
from evalfleet.reports.views.evaluation import build_diff_gate, build_pair_conclusion
from evalfleet.reports.views.run_list import build_card
from evalfleet.runs.outcomes import group_by_case

_RunData = tuple[Results, Iterable[Outcome]]
PAIRED = "paired"
"""The arm selector for corresponding arms. Any other selector is a pair of indices, such as `0-1`."""
_LEADING_KINDS = ("regressions", "unconfirmed", "undecided")
# The lists that `classify_change` cannot derive from a case's counts.
_ASSESSED_KINDS = ("regressions", "unconfirmed", "cleared", "changed_inputs", "changed_graders")
_KINDS = (
    *_LEADING_KINDS,
    *("cleared", "new_passes", "changed_inputs", "changed_graders", "flappy", "errored", "not_run", "added", "removed"),
)
_MAX_MARKS_PER_CASE = 20
_CHANGE_DIGITS = 9


@dataclass(slots=True)
class ChangedCase:
    id: str
    arms: ArmPair
    kinds: list[str]
    rate_change: float | None
    score_change: float | None
    summaries: list[str]
    """The counts and the score on each side."""
    reruns: str
    marks: list[list[TrialMark]]


def _select_pairs(base: Results, new: Results, arms: str) -> list[ArmPair]:
    all_pairs = {f"{pair[0]}-{pair[1]}": pair for pair in product(range(len(base.arms)), range(len(new.arms)))}
    if arms != PAIRED and arms not in all_pairs:
        raise UsageError(f"these runs have no arms '{arms}'")
    return pair_arms(base, new) if arms == PAIRED else [all_pairs[arms]]


def build_comparison_summary(base: Results, new: Results, arms: str) -> dict[str, object]:
    pairs = _select_pairs(base, new, arms)
    comparisons = [compare_arms(base, new, pair) for pair in pairs]
    gated = {id(comparison) for comparison in filter_gated(comparisons)}
    is_same_run = base.run == new.run
    return {
        "base": build_card(base),
        "new": build_card(new),
        "gate": build_diff_gate(base, new, comparisons) if pairs else None,
        "effect_count": len(new.effects) if is_same_run else 0,
        "pairs": [
            {
                "arms": pair,
                "is_gated": id(comparison) in gated,
                "conclusion": build_pair_conclusion(comparison, "" if is_same_run else "the base"),
                **_summarize_comparison(comparison),
            }
            for pair, comparison in zip(pairs, comparisons, strict=True)
        ],
    }


def _summarize_comparison(comparison: Comparison) -> dict[str, object]:
    return {
        "cases": comparison.change.cases,
        "measures": build_measure_table(comparison),
        "counts": {name: len(getattr(comparison, name)) for name in _KINDS},
        "reruns": list(report_reruns(comparison.confirmation)) if comparison.confirmation else [],
        "unverified_count": comparison.unverified_count,
        "differences": {name: list(map(parse_setting, values)) for name, values in comparison.differences.items()},
    }


def list_changed_cases(base: _RunData, new: _RunData, arms: str) -> Iterator[ChangedCase]:
    """Return possible regressions, then decreases and then increases by size, then cases with the same result."""
    cases = (case for pair in _select_pairs(base[0], new[0], arms) for case in _iter_changed_cases(base, new, pair))
    return iter_sorted(ChangedCase, cases, _get_sort_key)


def _iter_changed_cases(base: _RunData, new: _RunData, pair: ArmPair) -> Iterator[ChangedCase]:
    comparison = compare_arms(base[0], new[0], pair)
    assessed = {kind: set(getattr(comparison, kind)) for kind in _ASSESSED_KINDS}
    sides = SequentialLookup(_iter_marks(*base, pair[0])), SequentialLookup(_iter_marks(*new, pair[1]))
    for case, before, after in join_cases(comparison.base_arm, comparison.new_arm):
        marks = [(result and side.pop(case)) or [] for side, result in zip(sides, (before, after), strict=True)]
        kinds = [kind for kind in classify_change(before, after) if kind not in assessed]
        kinds += [kind for kind, cases in assessed.items() if case in cases]
        score_change = None
        if comparison.score_change and before and after:
            score_change = _compute_change(before.mean_score, after.mean_score)
        if kinds or score_change:
            is_rerun = comparison.confirmation and case in comparison.observed.suspects
            yield ChangedCase(
                id=case,
                arms=pair,
                kinds=sorted(kinds, key=_KINDS.index),
                rate_change=_compute_change(_get_rate(before), _get_rate(after)),
                score_change=score_change,
                summaries=[format_case(comparison, result) if result else "absent" for result in (before, after)],
                reruns=format_reruns(comparison.confirmation, case) if is_rerun and comparison.confirmation else "",
                marks=marks,
            )


def _get_rate(case: CaseResult | None) -> float | None:
    return case.passed / case.graded if case and case.graded else None


def _compute_change(before: float | None, after: float | None) -> float | None:
    return None if before is None or after is None else round(after - before, _CHANGE_DIGITS)


def _get_sort_key(case: ChangedCase) -> tuple[int, bool, bool, float, int]:
    change = case.rate_change or case.score_change or 0
    kind_index = _KINDS.index(case.kinds[0]) if case.kinds else len(_KINDS)
    return min(kind_index, len(_LEADING_KINDS)), not change, change > 0, -abs(change), kind_index


def _iter_marks(results: Results, outcomes: Iterable[Outcome], arm: int) -> Iterator[tuple[str, list[TrialMark]]]:
    cases, arm_outcomes = (case.id for case in results.arms[arm].cases), (item for item in outcomes if item.arm == arm)
    for case, group in group_by_case(results.kind, cases, arm_outcomes):
        marks = [build_mark(outcome) for outcome in group]
        if len(marks) > _MAX_MARKS_PER_CASE:
            marks.sort(key=lambda item: item[1] == "pass")
        yield case, marks[:_MAX_MARKS_PER_CASE]
