"""The conclusion of each comparison of a run, as the terminal report and the dashboard show it."""

from collections.abc import Callable

from evalfleet.base_models import Model
from evalfleet.durations import format_duration
from evalfleet.records.results import Decision, Difference, Effect, Results
from evalfleet.reports.formats.numbers import format_dollars, format_points


class ConclusionView(Model):
    """One `Effect`, as text. A difference that was not measured is None."""

    arm: str
    control: str
    decision: Decision
    """By the pass rate, or by the score if only that is decided."""
    headline: str
    note: str
    """Why it is undecided, and which cases it leaves out. May be empty."""
    pass_rate: str
    score: str | None
    cost: str | None
    time: str | None


def build_conclusions(results: Results) -> list[ConclusionView]:
    labels = [arm.label for arm in results.arms]
    return [build_conclusion(effect, labels[effect.arm], labels[effect.against]) for effect in results.effects]


def build_conclusion(effect: Effect, arm: str, control: str) -> ConclusionView:
    score_decision = effect.score.decision if effect.score else "undecided"
    decision = score_decision if effect.decision == "undecided" else effect.decision
    if decision == "undecided":
        headline = f"{arm} against {control}: undecided."
    elif effect.decision == "undecided":
        headline = f"{arm} scores {decision} than {control}; its pass rate is undecided."
    elif score_decision not in (decision, "undecided"):
        headline = f"{arm} is {decision} than {control} by pass rate, but {score_decision} by score."
    else:
        headline = f"{arm} is {decision} than {control}."
    return ConclusionView(
        arm=arm,
        control=control,
        decision=decision,
        headline=headline,
        # The first sentence of a decided reading repeats the headline.
        note=effect.reading if decision == "undecided" else effect.reading.partition(". ")[2],
        pass_rate=format_points(effect.difference, effect.interval),
        score=_format_score_difference(effect.score) if effect.score else None,
        cost=_format_difference(effect.cost, format_dollars) if effect.cost else None,
        time=_format_difference(effect.seconds, _format_seconds) if effect.seconds else None,
    )


def _format_seconds(seconds: float) -> str:
    return format_duration(round(seconds, 3))


def _format_score_difference(score: Difference) -> str:
    limits = f" ({score.interval[0]:+.3f} to {score.interval[1]:+.3f})" if score.interval else ""
    return f"{score.difference:+.3f}{limits}"


def _format_difference(change: Difference, format_amount: Callable[[float], str]) -> str:
    if not change.difference:
        return "the same"
    amount = f"{format_amount(abs(change.difference))} {'more' if change.difference > 0 else 'less'}"
    notes = [f"{change.difference / change.control_mean:+.0%}"] if change.control_mean else []
    notes += ["undecided"] if change.decision == "undecided" else []
    return f"{amount} ({', '.join(notes)})" if notes else amount
