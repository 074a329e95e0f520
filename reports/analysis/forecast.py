"""Estimates for a run that has not started: its cost and time from earlier runs, and its statistical power."""

import random
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from math import ceil, fsum, sqrt

from evalfleet.errors import CorruptDataError
from evalfleet.records.base import load_record
from evalfleet.records.plan import Arm, Plan
from evalfleet.records.results import Outcome
from evalfleet.reports.analysis.statistics import compute_paired_difference
from evalfleet.runs.arms import SCRIPTED_AGENTS
from evalfleet.runs.lookup import iter_aggregated_outcomes, list_run_ids
from evalfleet.store import Store, layout

POWER = 0.8
_MAX_SCANNED_RUNS, _MAX_RUNS_PER_ARM = 200, 3
_SIMULATION_COUNT, _MAX_SIMULATED_CASES = 100, 300


class _CaseMeans:
    """The mean of one quantity for each case."""

    def __init__(self) -> None:
        self._totals: dict[str, list[float]] = defaultdict(lambda: [0, 0])

    def add(self, case: str, value: float | None) -> None:
        if value is not None:
            totals = self._totals[case]
            totals[0] += value
            totals[1] += 1

    def estimate_sum(self, cases: list[str]) -> float | None:
        """Return the sum of the means of `cases`. A case that has no value gets the mean of those that do."""
        means = {case: total / count for case, (total, count) in self._totals.items()}
        default = fsum(means.values()) / len(means) if means else None
        return None if default is None else fsum(means.get(case, default) for case in cases)


@dataclass
class ArmForecast:
    trials: int
    cost: float | None = None
    seconds: float | None = None
    """The sum over its trials, without setup and grading."""
    runs: list[str] = field(default_factory=list)
    """The earlier runs that the estimates come from."""


def forecast_arms(store: Store, plan: Plan) -> list[ArmForecast]:
    """Estimate each arm from the newest runs of the same suite or inputs that had its agent and model."""
    forecasts = [ArmForecast(plan.trial_count // len(plan.arms)) for _ in plan.arms]
    costs, seconds = [_CaseMeans() for _ in plan.arms], [_CaseMeans() for _ in plan.arms]
    for earlier in _iter_earlier_plans(store, plan):
        targets = defaultdict(list)
        for index, arm in enumerate(plan.arms):
            if len(forecasts[index].runs) < _MAX_RUNS_PER_ARM:
                for earlier_index in _find_similar_arms(plan, arm, earlier):
                    targets[earlier_index].append(index)
        for outcome in _iter_graded_outcomes(store, earlier) if targets else ():
            case = "" if plan.rows else outcome.case  # rows are too many to keep a mean for each
            for index in targets[outcome.arm]:
                costs[index].add(case, outcome.cost)
                seconds[index].add(case, outcome.seconds)
                if earlier.run not in forecasts[index].runs:
                    forecasts[index].runs.append(earlier.run)
        if all(len(forecast.runs) == _MAX_RUNS_PER_ARM for forecast in forecasts):
            break
    cases = [task.name for task in plan.tasks] or [""]
    for arm, forecast, *means in zip(plan.arms, forecasts, costs, seconds, strict=True):
        sums = (quantity.estimate_sum(cases) for quantity in means)
        forecast.cost, forecast.seconds = (total and total * forecast.trials / len(cases) for total in sums)
        if arm.agent.partition(":")[0] in SCRIPTED_AGENTS or (arm.agent == "outputs" and not plan.called_models):
            forecast.cost = 0
    return forecasts


def _iter_earlier_plans(store: Store, plan: Plan) -> Iterator[Plan]:
    for run in list_run_ids(store)[:_MAX_SCANNED_RUNS]:
        with suppress(CorruptDataError):
            earlier = load_record(store, layout.get_run_key(run, layout.PLAN), Plan)
            if earlier and (earlier.kind, earlier.name, earlier.regrade_of) == (plan.kind, plan.name, None):
                yield earlier


def _iter_graded_outcomes(store: Store, plan: Plan) -> Iterator[Outcome]:
    with suppress(CorruptDataError):
        yield from (outcome for outcome in iter_aggregated_outcomes(store, plan.run) if outcome.status != "error")


def _find_similar_arms(plan: Plan, arm: Arm, earlier: Plan) -> list[int]:
    """Return the arms of `earlier` with the subject of `arm`, narrowed to its label if one has that too."""
    subject = _identify_subject(plan, arm)
    indices = [index for index, other in enumerate(earlier.arms) if _identify_subject(earlier, other) == subject]
    return [index for index in indices if earlier.arms[index].label == arm.label] or indices


def _identify_subject(plan: Plan, arm: Arm) -> Hashable:
    if plan.rows:
        subject = arm.subject or plan.rows.subject
        return arm.agent, arm.model, tuple(subject.argv or ()), subject.url, plan.rows.verifier.model
    argv = plan.get_options(arm).agent_cmd if arm.agent == "command" else None
    return arm.agent, arm.model, tuple(argv or ())


def compute_detectable_difference(case_count: int, repeats: int, alpha: float) -> float | None:
    """Return the smallest difference in pass rate that is decided with probability `POWER`, or None if none is.

    It simulates the real test on cases that all shift equally about a pass rate of 50%, where noise is greatest.
    Above `_MAX_SIMULATED_CASES`, the result is scaled by the square root of the number of cases.
    """
    simulated_count = min(case_count, _MAX_SIMULATED_CASES)

    def is_detected(difference: float) -> bool:
        rng, detected_count = random.Random(0), 0
        for _ in range(_SIMULATION_COUNT):
            base, new = (
                [(repeats, rng.binomialvariate(repeats, rate)) for _ in range(simulated_count)]
                for rate in ((1 + difference) / 2, (1 - difference) / 2)
            )
            detected_count += compute_paired_difference(base, new, alpha).is_drop
        return detected_count >= POWER * _SIMULATION_COUNT

    if not is_detected(1):
        return None
    low, high = 0.0, 1.0
    while high - low > high / 20:
        middle = (low + high) / 2
        low, high = (low, middle) if is_detected(middle) else (middle, high)
    return ceil(high * sqrt(simulated_count / case_count) * 1000) / 1000
