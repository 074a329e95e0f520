"""The comparison of each arm of a run with its control, paired by case."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import fsum, isnan, nan
from statistics import fmean

from evalfleet.records.plan import Arm
from evalfleet.records.results import ArmResult, CaseResult, Decision, Difference, Effect, Range
from evalfleet.records.task import FULL
from evalfleet.reports.analysis.statistics import (
    ALPHA,
    ScoreTotals,
    compute_difference_interval,
    compute_paired_difference,
)
from evalfleet.runs.arms import list_control_indices
from evalfleet.text import pluralize


@dataclass
class CaseMeasurements:
    """What an `ArmResult` omits about its cases. The arrays are in case order, with NaN for an unknown mean."""

    costs: array[float] = field(default_factory=lambda: array("d"))
    seconds: array[float] = field(default_factory=lambda: array("d"))
    not_ablated: set[str] = field(default_factory=set)
    """The cases in which the arm's ablation matched no file."""

    def add_case(self, costs: Sequence[float | None], seconds: Sequence[float | None]) -> None:
        """Add the means of one case, given the values of its graded trials."""
        for means, values in ((self.costs, costs), (self.seconds, seconds)):
            known = [value for value in values if value is not None]
            means.append(fsum(known) / len(known) if known and len(known) == len(values) else nan)


def compute_effects(
    arms: Sequence[Arm], results: Sequence[ArmResult], measurements: Sequence[CaseMeasurements]
) -> list[Effect]:
    """Compare each arm that attempts every case with its control.

    The error rate is divided among the comparisons of pass rates and of scores (Bonferroni's correction).
    """
    sides = [_Side(index, *parts) for index, parts in enumerate(zip(arms, results, measurements, strict=True))]
    pairs = [
        _Pair(sides[control], side)
        for side, control in zip(sides, list_control_indices(arms), strict=True)
        if control is not None and side.arm.only is None and arms[control].only is None
    ]
    comparison_count = sum(1 + pair.has_partial_credit for pair in pairs)
    return [pair.compute_effect(ALPHA / comparison_count) for pair in pairs]


def get_decision(interval: Range | None, *, is_lower_better: bool = False) -> Decision:
    if interval is None or interval[0] <= 0 <= interval[1]:
        return "undecided"
    return "better" if (interval[1] < 0) == is_lower_better else "worse"


@dataclass
class _Side:
    index: int
    arm: Arm
    result: ArmResult
    measurements: CaseMeasurements


class _Pair:
    def __init__(self, control: _Side, treatment: _Side) -> None:
        self._control, self._treatment = self._sides = control, treatment
        self.has_partial_credit = control.result.has_partial_credit or treatment.result.has_partial_credit
        self._identical_cases = self._find_identical_cases()

    def _find_identical_cases(self) -> set[str]:
        """Return the cases in which the arms are the same, which would dilute the effect of an ablation."""
        first, second = (side.arm.replace(ablation=FULL, name=None, slug=None, control=None) for side in self._sides)
        if first != second or self._control.arm.ablation == self._treatment.arm.ablation:
            return set()
        return set.intersection(*(side.measurements.not_ablated for side in self._sides if side.arm.ablation != FULL))

    def _iter_cases(self, side: _Side) -> Iterator[CaseResult]:
        return (case for case in side.result.cases if case.id not in self._identical_cases)

    def compute_effect(self, alpha: float) -> Effect:
        base, new = (((case.graded, case.passed) for case in self._iter_cases(side)) for side in self._sides)
        change = compute_paired_difference(base, new, alpha)
        if len(self._identical_cases) == len(self._control.result.cases):
            change.reading = "Not measured: the ablation changes nothing in any task."
        elif self._identical_cases:
            change.reading += (
                f" Leaves out {pluralize(len(self._identical_cases), 'task')} in which it changes nothing."
            )
        control, treatment = self._control.measurements, self._treatment.measurements
        return Effect(
            arm=self._treatment.index,
            against=self._control.index,
            cases=change.cases,
            difference=change.difference,
            interval=change.interval,
            reading=change.reading,
            decision=get_decision(change.interval),
            score=self._compare_scores(alpha) if self.has_partial_credit else None,
            cost=self._compare_means(control.costs, treatment.costs, alpha),
            seconds=self._compare_means(control.seconds, treatment.seconds, alpha),
        )

    def _compare_scores(self, alpha: float) -> Difference | None:
        base, new = (list(map(get_score_totals, self._iter_cases(side))) for side in self._sides)
        change = compute_paired_difference(base, new, alpha, is_score=True)
        if change.difference is None:
            return None
        return Difference(
            cases=change.cases,
            control_mean=fmean(
                total / count for (count, total), after in zip(base, new, strict=True) if count and after[0]
            ),
            difference=change.difference,
            interval=change.interval,
            decision=get_decision(change.interval),
        )

    def _compare_means(self, base: Sequence[float], new: Sequence[float], alpha: float) -> Difference | None:
        control_values, differences = array("d"), array("d")
        for case, before, after in zip(self._control.result.cases, base, new, strict=True):
            if not isnan(after - before) and case.id not in self._identical_cases:
                control_values.append(before)
                differences.append(after - before)
        if not differences:
            return None
        interval = compute_difference_interval(differences, alpha)
        return Difference(
            cases=len(differences),
            control_mean=fmean(control_values),
            difference=fmean(differences),
            interval=interval,
            decision=get_decision(interval, is_lower_better=True),
        )


def get_score_totals(case: CaseResult) -> ScoreTotals:
    count = case.graded - case.unscored
    return count, case.passed if case.score is None and not case.unscored else count * (case.mean_score or 0)
