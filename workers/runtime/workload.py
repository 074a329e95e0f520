"""The protocol through which the dispatchers and the aggregator run both trials and rows."""

from collections.abc import Callable, Collection, Iterable, Iterator, MutableSequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from evalfleet.compressed_sequence import CompressedSequence
from evalfleet.errors import StoppedError
from evalfleet.records.plan import Plan
from evalfleet.records.results import Outcome, OutcomeCounts, Results, RunState
from evalfleet.store import Store
from evalfleet.workers.runtime.run_limits import SharedState
lazy from evalfleet.workers.runtime.machine import Machine

# When the first trials all fail alike, the rest would too.
_MAX_INITIAL_FAILURES = 3


class MachineUnavailableError(StoppedError):
    """This machine cannot run the job now, and records nothing. Another machine may be able to."""


@dataclass
class JobResult:
    counts: OutcomeCounts
    outcomes: list[Outcome] = field(default_factory=list)
    """Copies of the committed outcomes, so that the aggregator need not read them back."""
    halt_reason: str | None = None
    """A reason to start no more of this run's jobs."""


@dataclass
class Backlog:
    """A plan's unfinished jobs, and the outcomes of its finished ones."""

    jobs: MutableSequence[int]
    counts: OutcomeCounts = field(default_factory=OutcomeCounts)
    outcomes: CompressedSequence[Outcome] = field(default_factory=lambda: CompressedSequence(Outcome))


@dataclass
class JobControl:
    """A dispatcher's controls over a running job."""

    check_stop: Callable[[], None]
    """Raises `StoppedError` when the job must stop."""
    create_throttle: Callable[[Plan], Any] | None = None
    """Creates a rows job's `Throttle`, if other processes share its limits."""
    initial_cost: float = 0
    """The run's cost in US dollars when the job started."""
    shared_state: SharedState | None = None
    """Set if slots on other machines share the run's limits."""


class Workload(Protocol):
    """Implemented by the modules trials/jobs.py (a job is a trial) and rows/jobs.py (a job is a batch of rows)."""

    def count_jobs(self, plan: Plan) -> int: ...

    def get_requirements(self, plan: Plan, job: int) -> tuple[str, ...]: ...

    def get_label(self, plan: Plan, job: int) -> str: ...

    def run_job(self, machine: Machine, plan: Plan, job: int, control: JobControl) -> JobResult:
        """Idempotent, and safe to run concurrently. Raise `StoppedError`, or `StoreError` if nothing was recorded."""

    def abandon_job(self, machine: Machine, plan: Plan, job: int, message: str) -> JobResult: ...

    def load_backlog(self, store: Store, plan: Plan) -> Backlog: ...

    def load_outcomes(self, store: Store, plan: Plan, known: Iterable[Outcome]) -> Collection[Outcome]:
        """Return the stored outcomes in plan order. Those in `known` need not be read again."""

    def compute_results(
        self, store: Store, plan: Plan, known: Iterable[Outcome], incomplete_state: RunState, reason: str
    ) -> tuple[Results, Collection[Outcome]]: ...

    def iter_result_files(self, store: Store, plan: Plan) -> Iterator[tuple[str, Path]]:
        """Yield the files to store beside results.json. Each is valid until the next is yielded."""


def get_halt_reason(plan: Plan, counts: OutcomeCounts) -> str | None:
    """Return the reason to start no more jobs of `plan`, given its outcomes so far, or None."""
    if plan.max_cost is not None and counts.cost >= plan.max_cost:
        return describe_spent_budget(plan)
    if plan.max_cost is not None and counts.unpriced >= _MAX_INITIAL_FAILURES and not counts.cost:
        return "Stopped: the cost of these trials is unknown, so --max-cost cannot be kept."
    return None


def describe_spent_budget(plan: Plan) -> str:
    return f"Stopped at --max-cost {plan.max_cost:g}; `evalfleet resume` with a higher one continues."
