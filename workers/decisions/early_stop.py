"""The --early-stop monitor of a stored run."""

from collections.abc import Iterable

from evalfleet.records.plan import Plan
from evalfleet.records.results import Outcome
from evalfleet.reports.analysis.early_stopping import EarlyStopMonitor
from evalfleet.runs.baseline import load_baseline
from evalfleet.store import Store
lazy from evalfleet.rows.batch import load_batch
lazy from evalfleet.rows.details import StoredRowTrial
lazy from evalfleet.rows.journal import Journal


def create_monitor(store: Store, plan: Plan, outcomes: Iterable[Outcome] = ()) -> EarlyStopMonitor | None:
    """Return a monitor that has received `outcomes`, or None if `plan` does not stop early."""
    if plan.early_stop is None:
        return None
    batches = (load_batch(store, digest) for digest in (plan.rows.batches if plan.rows else ()))
    row_ids = (row.id for batch in batches for row in batch.rows)
    monitor = EarlyStopMonitor(plan, plan.early_stop, load_baseline(store, plan), row_ids)
    for outcome in outcomes:
        monitor.add_outcome(outcome)
    return monitor


def load_batch_outcomes(store: Store, plan: Plan, index: int) -> list[Outcome | None]:
    """Return the outcome of each trial of one batch of rows, or None if it has none yet."""
    batch, outcomes = load_batch(store, plan.rows_plan.batches[index]), []
    with Journal(store, plan.run, index) as journal:
        for position, trial in enumerate(batch.trials):
            stored = StoredRowTrial(
                index, batch.rows[trial.row], trial.repeat, None, journal.grades.get(position), trial.arm
            )
            outcomes.append(stored.to_outcome(plan.rows_plan.verifier.name))
    return outcomes
