"""The cost of attempts that left no evidence: those that ended in an error, were cancelled or were killed."""

import threading
from collections import defaultdict
from collections.abc import Container, Iterable
from contextlib import suppress

from evalfleet.errors import CorruptDataError, StoreError
from evalfleet.records.base import load_record
from evalfleet.records.decisions import RerunLog
from evalfleet.records.evidence import TrialError
from evalfleet.records.model_calls import AttemptCost
from evalfleet.records.plan import Plan
from evalfleet.runs.baseline import load_rerun_log
from evalfleet.runs.lookup import iter_aggregated_outcomes
from evalfleet.runs.outcomes import read_outcomes
from evalfleet.store import Store, layout

# An attempt that ends sooner stores its cost only with its evidence.
_CHECKPOINT_INTERVAL_SECONDS = 1.0


class CostCheckpoint:
    """Stores a running attempt's cost, so that it is counted even if the worker is killed."""

    def __init__(self, store: Store, run: str, trial: str, attempt: str) -> None:
        self._store, self._key = store, layout.get_trial_key(run, trial, f"{attempt}/{layout.ATTEMPT_COST}")
        self._lock, self._cost, self._stored_cost = threading.Lock(), 0.0, 0.0
        self._timer: threading.Timer | None = None

    def set_cost(self, cost: float) -> None:
        self._cost = cost
        if self._timer is None:
            self._timer = threading.Timer(_CHECKPOINT_INTERVAL_SECONDS, self.store_cost)
            self._timer.daemon = True
            self._timer.start()

    def cancel(self) -> None:
        if timer := self._timer:
            timer.cancel()

    def store_cost(self) -> None:
        with self._lock, suppress(StoreError):  # the trial's own writes report a failing store
            self._timer = None
            if (cost := self._cost) != self._stored_cost:
                self._store.put(self._key, AttemptCost(cost=cost).encode())
                self._stored_cost = cost


def sum_attempt_costs(store: Store, keys: Iterable[str]) -> float:
    """Return the cost of the attempts that `keys` belong to."""
    costs: dict[str, float] = defaultdict(float)
    for key in keys:
        attempt, _, name = key.rpartition("/")
        with suppress(CorruptDataError):
            if name == layout.ATTEMPT_COST and (checkpoint := load_record(store, key, AttemptCost)):
                costs[attempt] = max(costs[attempt], checkpoint.cost)
            elif name == layout.ERROR and (error := load_record(store, key, TrialError)) and error.agent:
                costs[attempt] = max(costs[attempt], error.agent.cost or 0)
    return sum(costs.values())


def sum_unfinished_costs(store: Store, run: str, finished_trials: Container[str]) -> float:
    """Return the cost of the trials that have started but have no outcome."""
    log, keys = load_rerun_log(store, run) or RerunLog(), store.keys(layout.get_run_key(run, "trials/"))
    reruns = {rerun.trial for confirmation in log.confirmations for rerun in confirmation.reruns}
    unfinished = (key for key in keys if (trial := key.split("/")[3]) not in finished_trials and trial not in reruns)
    return sum_attempt_costs(store, unfinished)


def load_run_cost(store: Store, plan: Plan) -> float:
    outcomes = read_outcomes(store, plan, iter_aggregated_outcomes(store, plan.run))
    unfinished_cost = sum_unfinished_costs(store, plan.run, {outcome.trial for outcome in outcomes})
    rerun_cost = (load_rerun_log(store, plan.run) or RerunLog()).rerun_cost
    return sum((outcome.cost or 0) + (outcome.judge_cost or 0) for outcome in outcomes) + unfinished_cost + rerun_cost
