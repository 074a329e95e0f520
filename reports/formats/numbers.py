"""Number formatting shared by all reports. An unknown value is never formatted as zero."""

from evalfleet.records.results import ArmResult, CaseResult, Outcome, Range
from evalfleet.text import pluralize

UNKNOWN = "unknown"
ENDING_DESCRIPTIONS: dict[str | None, str] = {
    "exit_code": "exited with an error",
    "timeout": "timed out",
    "max_turns": "ran out of turns",
    "max_tokens": "ran out of tokens",
    "context_overflow": "overflowed its context",
    "refusal": "refused",
    "limit": "passed a size limit",
    "max_cost": "spent its budget",
}
"""A description of each abnormal agent termination."""


def format_percent(rate: float | None) -> str:
    """Format `rate` as a percentage that rounds to 0% or 100% only if it is exactly that."""
    if rate is None:
        return UNKNOWN
    return f"{min(max(rate, 0.001), 0.999) if 1e-9 < rate < 1 - 1e-9 else rate:.1%}"


def format_range(limits: Range) -> str:
    low, high = limits
    if high - low < 0.1:
        return f"{format_percent(low).removesuffix('%')}-{format_percent(high)}"
    return f"{low * 100:.0f}-{high * 100:.0f}%"


def format_rate(arm: ArmResult, name: str) -> str:
    """Format `pass_at_1`, `pass_at_k` or `pass_all_k` with its interval, or with its bounds if it is unknown."""
    limits = arm.bounds.get(name) or arm.intervals.get(name)
    return format_percent(getattr(arm, name)) + (f" ({format_range(limits)})" if limits else "")


def format_points(difference: float | None, interval: Range | None) -> str:
    if difference is None:
        return UNKNOWN
    limits = f" ({interval[0] * 100:+.1f} to {interval[1] * 100:+.1f})" if interval else ""
    return f"{difference * 100:+.1f} points{limits}"


def format_dollars(cost: float | None) -> str:
    if cost is None:
        return UNKNOWN
    if 0 < cost < 0.0001:
        return "under $0.0001"
    return f"${cost:,.{4 if 0 < cost < 0.1 else 2}f}"


def format_total_cost(cost: float | None, known_cost: float) -> str:
    """Format `cost`, or if it is None the lower bound `known_cost`, the sum over the trials that have a cost."""
    return f"at least {format_dollars(known_cost)}" if cost is None and known_cost else format_dollars(cost)


def format_number(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def format_case_counts(case: CaseResult) -> str:
    parts = [f"{case.passed}/{case.graded} passed"] if case.graded else []
    parts += [pluralize(case.errors, "error")] if case.errors else []
    return ", ".join(parts) or "not run"


def prefix_ending(outcome: Outcome, reason: str) -> str:
    """Prefix `reason` with the agent's abnormal termination, if any, which is the likelier cause of a failure."""
    is_abnormal = outcome.status == "fail" and outcome.ending in ENDING_DESCRIPTIONS
    return f"the agent {ENDING_DESCRIPTIONS[outcome.ending]}; {reason}" if is_abnormal else reason
