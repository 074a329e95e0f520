"""Aggregation of trial outcomes into results.json."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from math import fsum
from statistics import median
from typing import cast

from evalfleet.compressed_sequence import CompressedSequence
from evalfleet.durations import format_duration
from evalfleet.records.plan import Arm, Plan, RunOptions, list_arm_slugs
from evalfleet.records.results import ArmResult, CaseDigest, CaseResult, Outcome, Results, RunState
from evalfleet.records.task import FULL, Task, UploadedInclude
from evalfleet.reports.analysis.effects import CaseMeasurements, compute_effects
from evalfleet.reports.analysis.statistics import (
    TrialCounts,
    compute_mean_bounds,
    compute_rate_interval,
    estimate_pass_all_k,
    estimate_pass_at_k,
)
from evalfleet.reports.formats.document import format_names
from evalfleet.runs.outcomes import group_by_case
from evalfleet.suites.ablations import BUILT_IN_ABLATIONS
from evalfleet.text import pluralize

# Sentinel values that mean "never" and would bias a median.
_SENTINELS = {"calls_before_dev": -1}
# Bounds memory when every error message contains a unique id.
_MAX_DISTINCT_ERRORS = 10_000


class _ArmAccumulator:
    def __init__(self, arm: Arm, *, is_compared: bool) -> None:
        self._arm, self._case_filter = arm, set(arm.only or ())
        self._cases: CompressedSequence[CaseResult] = CompressedSequence(CaseResult)
        self._case = CaseResult("")
        self._counts: Counter[TrialCounts] = Counter()
        self._statuses: Counter[str] = Counter()
        self._failing_graders: Counter[str] = Counter()
        self._versions: set[str] = set()
        self._signals: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self._seconds, self.costs = array("d"), array("d")
        self._tokens: int | None = None
        self.has_unpriced = False
        self._mean_scores: Counter[float | None] = Counter()
        self._has_partial_credit = False
        self._is_compared, self.measurements = is_compared, CaseMeasurements()
        self._graded: list[Outcome] = []

    def add(self, outcome: Outcome) -> None:
        self._case.add_status(outcome.status)
        self._statuses[outcome.status] += 1
        if outcome.status != "error":
            self._graded.append(outcome)
            self._has_partial_credit |= outcome.score != (outcome.status == "pass")
        if outcome.not_ablated:
            self.measurements.not_ablated.add(outcome.case)
        for grader in outcome.failing:
            self._failing_graders[grader] += 1
        for name, value in outcome.signals.items():
            if isinstance(value, int | float) and outcome.status != "error" and value != _SENTINELS.get(name):
                self._signals[name].append(value)
        if outcome.version:
            self._versions.add(outcome.version)
        if outcome.seconds is not None:
            self._seconds.append(outcome.seconds)
        if outcome.tokens is not None:
            self._tokens = (self._tokens or 0) + outcome.tokens
        if outcome.cost is not None:
            self.costs.append(outcome.cost)
        elif outcome.status != "error":
            self.has_unpriced = True

    def finish_case(self, name: str) -> None:
        """Record the outcomes added since the previous call as the case `name`."""
        if not self._case_filter or name in self._case_filter:
            case, graded = self._case, self._graded
            scores = [outcome.score for outcome in graded if outcome.score is not None]
            case.id, case.unscored = name, case.graded - len(scores)
            if scores and (mean_score := fsum(scores) / len(scores)) != case.passed / case.graded:
                case.score = mean_score
            self._cases.append(case)
            self._counts[case.graded, case.passed] += 1
            self._mean_scores[case.mean_score] += 1
            if self._is_compared:
                self.measurements.add_case([trial.cost for trial in graded], [trial.seconds for trial in graded])
            self._case, self._graded = CaseResult(""), []

    def _iter_case_values(self, k: int) -> Iterator[tuple[str, list[float | None]]]:
        """Yield the name of each mean over cases, with every case's value."""
        for name, estimate in (
            ("pass_at_1", estimate_pass_at_k),
            ("pass_at_k", estimate_pass_at_k),
            ("pass_all_k", estimate_pass_all_k),
        ):
            rates: list[float | None] = []
            for counts, cases in self._counts.items():
                rates += [estimate(*counts, 1 if name == "pass_at_1" else k)] * cases
            yield name, rates
        yield "mean_score", list(self._mean_scores.elements())

    def build_result(self, k: int, slug: str) -> ArmResult:
        estimates, bounds, intervals = {}, {}, {}
        for name, rates in self._iter_case_values(k):
            if None in rates:
                bounds[name] = compute_mean_bounds(rates)
            else:
                estimates[name], intervals[name] = (
                    compute_mean_bounds(rates)[0],
                    compute_rate_interval(cast(list[float], rates)),
                )
        arm, passed, cost = self._arm, self._statuses["pass"], _sum_costs([self])
        return ArmResult(
            agent=arm.agent,
            model=arm.model,
            ablation=arm.ablation,
            label=arm.label,
            name=arm.name,
            slug=slug,
            tested=describe_options(arm.options) if arm.options else {},
            k=k,
            passed=passed,
            failed=self._statuses["fail"],
            errors=self._statuses["error"],
            pass_at_1=estimates.get("pass_at_1"),
            pass_at_k=estimates.get("pass_at_k"),
            pass_all_k=estimates.get("pass_all_k"),
            mean_score=estimates.get("mean_score"),
            has_partial_credit=self._has_partial_credit,
            bounds=bounds,
            intervals=intervals,
            failing_graders=dict(self._failing_graders.most_common()),
            signals={name: median(values) for name, values in self._signals.items()},
            versions=sorted(self._versions),
            tokens=self._tokens,
            cost=cost,
            cost_per_success=cost / passed if cost is not None and passed else None,
            median_seconds=median(self._seconds) if self._seconds else None,
            cases=self._cases,
        )


def _sum_costs(arms: Collection[_ArmAccumulator]) -> float | None:
    """Return the total cost, or None if any graded trial has no cost, so that a partial sum is never reported."""
    if any(arm.has_unpriced for arm in arms) or not any(arm.costs for arm in arms):
        return None
    return fsum(cost for arm in arms for cost in arm.costs)


def summarize_outcomes(
    plan: Plan, case_ids: Iterable[str], outcomes: Collection[Outcome], incomplete_state: RunState, reason: str = ""
) -> Results:
    """Aggregate `outcomes`. The state is `incomplete_state` if any trial has no outcome."""
    accumulators = [_ArmAccumulator(arm, is_compared=len(plan.arms) > 1) for arm in plan.arms]
    errors: Counter[str] = Counter()
    # Errors of non-gating graders change no trial's status, so no other count includes them.
    grader_errors: Counter[str] = Counter()
    first_errors: dict[str, str] = {}
    for case, group in group_by_case(plan.kind, case_ids, outcomes):
        for outcome in group:
            accumulators[outcome.arm].add(outcome)
            for grader_id, message in (outcome.grader_errors or {}).items():
                grader_errors[grader_id] += 1
                first_errors.setdefault(grader_id, f"{outcome.trial}: {message}")
            if outcome.status == "error" and (outcome.detail in errors or len(errors) < _MAX_DISTINCT_ERRORS):
                errors[outcome.detail] += 1
        for arm in accumulators:
            arm.finish_case(case)
    arms = [arm.build_result(plan.k, slug) for arm, slug in zip(accumulators, list_arm_slugs(plan.arms), strict=True)]
    measurements = [arm.measurements for arm in accumulators]
    is_complete = len(outcomes) == plan.trial_count
    grader_flags = (
        f"The non-gating grader {name} had an error in {pluralize(count, 'trial')}, first in {first_errors[name]}"
        for name, count in grader_errors.most_common()
    )
    return Results(
        run=plan.run,
        name=plan.name,
        kind=plan.kind,
        state="finished" if is_complete else incomplete_state,
        reason="" if is_complete else reason,
        created=plan.created,
        regrade_of=plan.regrade_of,
        trials=plan.trial_count,
        passed=sum(arm.passed for arm in arms),
        failed=sum(arm.failed for arm in arms),
        errors=sum(arm.errors for arm in arms),
        cost=_sum_costs(accumulators),
        arms=arms,
        effects=[] if plan.kind == "calibration" else compute_effects(plan.arms, arms, measurements),
        red_flags=[*_format_unchanged_flags(plan.arms, measurements), *grader_flags],
        error_messages=dict(errors.most_common(10)),
        input_digests=CompressedSequence(CaseDigest, ((task.name, task.digests["input"]) for task in plan.tasks)),
        grader_digests={task.name: task.digests["graders"] for task in plan.tasks},
        tested=_describe_configuration(plan),
        task_settings={task.name: _describe_settings(task) for task in plan.tasks},
    )


def _format_unchanged_flags(arms: Sequence[Arm], measurements: Sequence[CaseMeasurements]) -> list[str]:
    unchanged: dict[str, set[str]] = defaultdict(set)
    for arm, measured in zip(arms, measurements, strict=True):
        unchanged[arm.ablation] |= measured.not_ablated
    return [
        f"The ablation {ablation} changes nothing in {format_names(sorted(cases))}, so it is not tested there."
        for ablation, cases in unchanged.items()
        if cases
    ]


def _describe_configuration(plan: Plan) -> dict[str, str]:
    tested = _describe_includes(item for task in plan.tasks for item in task.shipped)
    for name, ablation in plan.ablations.items():
        if name != FULL and ablation != BUILT_IN_ABLATIONS.get(name):
            edits = [f"remove {path}" for path in ablation.remove] + [f"replace {path}" for path in ablation.replace]
            tested[f"ablation {name}"] = ", ".join(edits)
    if plan.source.git_sha:
        tested["git commit"] = plan.source.git_sha[:12] + (" with changes" if plan.source.git_dirty else "")
    return tested | describe_options(plan.options)


def describe_options(options: RunOptions) -> dict[str, str]:
    settings = options.model_dump(exclude_defaults=True, exclude={"shipped"})
    return _describe_includes(options.shipped) | {
        name.replace("_", " "): str(value) for name, value in settings.items()
    }


def _describe_includes(includes: Iterable[UploadedInclude]) -> dict[str, str]:
    return {f"include {item.name}": item.digest[:12] for item in includes}


def _describe_settings(task: Task) -> dict[str, str]:
    """Return the settings that affect an agent's result but are not part of the task's input digest."""
    settings = {
        "instructions": task.digests["instructions"][:12],
        "timeout": format_duration(task.timeout) if task.timeout else "",
        **{name: ", ".join(sorted(getattr(task, name))) for name in ("shims", "allow_hosts", "keep_home")},
    }
    return {name: value for name, value in settings.items() if value}
