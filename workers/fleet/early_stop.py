"""Halting a fleet run once --early-stop has decided it."""

from evalfleet.records.plan import Plan
from evalfleet.reports.analysis.early_stopping import DECIDED_REASON
from evalfleet.store import Store
from evalfleet.workers.decisions.early_stop import create_monitor
from evalfleet.workers.fleet.registry import JobRegistry


class DecisionWatcher:
    """One slot's monitor of one round. Redis lists every outcome of the round, including those before a resume."""

    def __init__(self, store: Store, registry: JobRegistry, plan: Plan) -> None:
        self._registry, self._run = registry, plan.run
        self._monitor, self._outcome_count = create_monitor(store, plan), 0

    def halt_if_decided(self) -> None:
        if self._monitor is None:
            return
        for outcome in self._registry.iter_outcomes(self._run, self._outcome_count):
            self._monitor.add_outcome(outcome)
            self._outcome_count += 1
        if self._monitor.is_decided:
            self._registry.halt_run(self._run, DECIDED_REASON)
