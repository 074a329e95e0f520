"""What --dry-run shows: the plan of a run, with its expected cost, time and sensitivity."""

from collections.abc import Iterator
from math import fsum

from evalfleet.base_models import Model
from evalfleet.durations import format_duration
from evalfleet.records.plan import Arm, Plan
from evalfleet.records.task import FULL
from evalfleet.reports.analysis.forecast import POWER, compute_detectable_difference, forecast_arms
from evalfleet.reports.analysis.rows_summary import describe_subject
from evalfleet.reports.analysis.statistics import ALPHA
from evalfleet.reports.analysis.summary import describe_options
from evalfleet.reports.formats.document import Block, BulletList, Heading, Table, format_names, truncate_text
from evalfleet.reports.formats.numbers import UNKNOWN, format_dollars
from evalfleet.runs.arms import list_control_indices
from evalfleet.store import Store
from evalfleet.text import pluralize


class ArmPreview(Model):
    label: str
    agent: str
    model: str | None
    ablation: str
    control: str | None
    """The label of the arm that it is compared with."""
    options: dict[str, str]
    trials: int
    cost: float | None
    seconds: float | None
    """The sum over its trials, without setup and grading."""
    based_on: list[str]
    """The earlier runs that `cost` and `seconds` come from."""


class RunPreview(Model):
    """An estimate is None if the store has no run to base it on."""

    name: str
    kind: str
    cases: int
    repeats: int
    trials: int
    arms: list[ArmPreview]
    cost: float | None
    max_cost: float | None
    concurrency: int | None
    seconds: float | None
    """The arms' `seconds` divided by `concurrency`."""
    detectable_difference: float | None
    """The smallest difference in pass rate that is decided 80% of the time. None if no difference would be."""


def build_preview(store: Store, plan: Plan, concurrency: int | None) -> RunPreview:
    controls = list_control_indices(plan.arms)
    arms = [
        ArmPreview(
            label=arm.label,
            agent=arm.agent,
            model=arm.model,
            ablation=arm.ablation,
            control=None if control is None else plan.arms[control].label,
            options=_describe_settings(plan, arm),
            trials=forecast.trials,
            cost=forecast.cost,
            seconds=forecast.seconds,
            based_on=forecast.runs,
        )
        for arm, control, forecast in zip(plan.arms, controls, forecast_arms(store, plan), strict=True)
    ]
    case_count, seconds = plan.rows.cases if plan.rows else len(plan.tasks), _sum_known([arm.seconds for arm in arms])
    concurrency = concurrency and min(concurrency, plan.trial_count)
    return RunPreview(
        name=plan.name,
        kind=plan.kind,
        cases=case_count,
        repeats=plan.repeats,
        trials=plan.trial_count,
        arms=arms,
        cost=_sum_known([arm.cost for arm in arms]),
        max_cost=plan.max_cost,
        concurrency=concurrency,
        seconds=seconds / concurrency if seconds is not None and concurrency else None,
        detectable_difference=compute_detectable_difference(case_count, plan.repeats, ALPHA / max(1, len(arms) - 1)),
    )


def _describe_settings(plan: Plan, arm: Arm) -> dict[str, str]:
    subject = describe_subject(arm.subject or plan.rows.subject, set()) if plan.rows else {}
    return subject | describe_options(plan.get_options(arm))


def _sum_known(values: list[float | None]) -> float | None:
    return None if None in values else fsum(value or 0 for value in values)


def build_preview_report(preview: RunPreview) -> list[Block]:
    cases = pluralize(preview.cases, "row" if preview.kind == "rows" else "task")
    size = f"{cases}, {pluralize(len(preview.arms), 'arm')}, {pluralize(preview.repeats, 'trial')} of each"
    rows = [
        [arm.label, arm.control or "", f"{arm.trials:,}", format_dollars(arm.cost), _format_seconds(arm.seconds)]
        for arm in preview.arms
    ]
    settings = [truncate_text(f"{arm.label}: {_describe_arm(arm)}", 600) for arm in preview.arms]
    return [
        Heading(f"{truncate_text(preview.name)}: dry run", 1),
        f"{pluralize(preview.trials, 'trial')}: {size}. Nothing was run or stored.",
        Table(["Arm", "Control", "Trials", "Expected cost", "Sum of trial times"], rows),
        BulletList(settings),
        Heading("Estimates"),
        BulletList(list(_describe_estimates(preview))),
    ]


def _describe_arm(arm: ArmPreview) -> str:
    settings = {
        "agent": arm.agent,
        "model": arm.model,
        "ablation": None if arm.ablation == FULL else arm.ablation,
        **arm.options,
    }
    return "; ".join(f"{name} {value}" for name, value in settings.items() if value)


def _format_seconds(seconds: float | None) -> str:
    return UNKNOWN if seconds is None else format_duration(round(seconds, 3))


def _describe_estimates(preview: RunPreview) -> Iterator[str]:
    if preview.cost is None:
        labels = format_names([arm.label for arm in preview.arms if arm.cost is None])
        yield f"Cost: {UNKNOWN}, because no earlier run in the store has a cost for {labels}."
    else:
        is_over = preview.max_cost is not None and preview.cost > preview.max_cost
        warning = f" --max-cost would stop the run at {format_dollars(preview.max_cost)}." if is_over else ""
        yield f"Cost: about {format_dollars(preview.cost)}.{warning}"
    if preview.seconds is not None:
        duration = _format_seconds(preview.seconds)
        yield f"Time: about {duration}, running {preview.concurrency:,} at a time, plus setup and grading."
    elif labels := format_names([arm.label for arm in preview.arms if arm.seconds is None]):
        yield f"Time: {UNKNOWN}, because no earlier run in the store has a time for {labels}."
    else:
        yield f"Time: {UNKNOWN}, because the fleet has no workers now."
    if runs := sorted({run for arm in preview.arms for run in arm.based_on}, reverse=True):
        yield f"Based on {format_names(runs)}."
    reference = "an arm's control" if len(preview.arms) > 1 else "another run of this size"
    if preview.detectable_difference is None:
        yield f"Smallest detectable difference from {reference}: none, not even 100 points. Add cases or trials."
    else:
        yield (
            f"Smallest detectable difference from {reference}: about {preview.detectable_difference * 100:.3g} points "
            f"of pass@1, found {POWER:.0%} of the time. Less noisy cases show smaller ones."
        )
