"""The result of a task's grader or a row's verifier."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from evalfleet.records.base import Signals

_MAX_LISTED_FAILURES = 50


class NoVerdictError(Exception):
    """An output could not be graded. The trial is an error, not a fail."""


@dataclass
class Verdict:
    passed: bool
    detail: str = ""
    """What failed and where. Summaries show only the first line."""
    signals: Signals = field(default_factory=dict)
    score: float | None = None
    """Partial credit from 0 to 1. None if the grader only passes or fails."""

    @classmethod
    def from_failures(cls, failures: Sequence[str], pass_detail: str) -> Verdict:
        """Return a fail that lists `failures` one per line, or a pass with `pass_detail` if there are none."""
        if not failures:
            return cls(True, pass_detail)
        lines = [failure[:500] for failure in failures[:_MAX_LISTED_FAILURES]]
        omitted_count = len(failures) - len(lines)
        return cls(False, "\n".join(lines) + (f"\nand {omitted_count:,} more" if omitted_count else ""))
