"""A run's progress, as callbacks and `evalfleet status` report it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from evalfleet.records.plan import Plan
from evalfleet.records.results import OutcomeCounts, RunState, estimate_remaining_seconds

type ProgressCallback = Callable[[RunStatus], object]


@dataclass(frozen=True, kw_only=True)
class RunStatus:
    run: str
    kind: str
    state: RunState = "running"
    trials: int
    passed: int
    failed: int
    errors: int
    cost: float
    """In US dollars, without the `unpriced` trials."""
    unpriced: int
    seconds_left: float | None
    warnings: tuple[str, ...] = ()

    @property
    def done(self) -> int:
        return self.passed + self.failed + self.errors

    @classmethod
    def from_counts(cls, plan: Plan, counts: OutcomeCounts, seconds_left: float | None) -> Self:
        fields = counts.model_dump(include={"passed", "failed", "errors", "cost", "unpriced"})
        return cls(run=plan.run, kind=plan.kind, trials=plan.trial_count, seconds_left=seconds_left, **fields)


def create_reporter(plan: Plan, on_progress: ProgressCallback | None) -> Callable[[OutcomeCounts], None]:
    """Return a function that passes each new count to `on_progress`, with an estimate of the remaining time."""
    start_time, initial_count = time.monotonic(), None

    def report(counts: OutcomeCounts) -> None:
        nonlocal initial_count
        initial_count = counts.done if initial_count is None else initial_count
        if on_progress:
            elapsed, remaining = time.monotonic() - start_time, plan.trial_count - counts.done
            on_progress(
                RunStatus.from_counts(
                    plan, counts, estimate_remaining_seconds(elapsed, counts.done - initial_count, remaining)
                )
            )

    return report
