"""The rerun job of a rows run. There is one, so that its calls share the run's concurrency and rate limits."""

from collections.abc import Callable
from functools import partial

from evalfleet.records.decisions import Rerun, RerunLog
from evalfleet.records.plan import Plan
from evalfleet.records.results import OutcomeCounts
from evalfleet.rows.batch import Batch, Row, RowTrial, load_batch, put_batch
from evalfleet.rows.details import StoredRowTrial
from evalfleet.rows.journal import Journal
from evalfleet.runs.baseline import load_rerun_log
from evalfleet.store import Store
from evalfleet.workers.decisions.rerun_log import (
    RerunRequest,
    append_reruns,
    find_plan,
    list_requests,
    update_rerun_log,
)
from evalfleet.workers.runtime.workload import JobControl, JobResult, get_halt_reason
lazy from evalfleet.workers.rows.runner import RowsRunner
lazy from evalfleet.workers.runtime.machine import Machine

# With a small budget, fewer cases are rerun at a time, so that some are decided before it is spent.
_RERUNS_PER_CASE = 8
_MAX_BATCH_ROWS = 200


def list_jobs(plan: Plan, log: RerunLog) -> list[int]:
    return [0] if list_requests(log, plan) else []


def run_job(machine: Machine, plan: Plan, job: int, control: JobControl, failure: str | None = None) -> JobResult:
    """With `failure`, record that message as the error of each rerun instead of running it."""
    counts = OutcomeCounts()
    halt_reason = RowRerunner(machine.store, plan, control, counts.add_counts, machine).run(failure)
    return JobResult(counts, halt_reason=halt_reason)


class RowRerunner:
    def __init__(
        self,
        store: Store,
        plan: Plan,
        control: JobControl,
        on_progress: Callable[[OutcomeCounts], None],
        machine: Machine | None,
    ) -> None:
        """`on_progress` receives cost as it is incurred. `machine` is None locally."""
        self._store, self._control, self._on_progress, self._machine = store, control, on_progress, machine
        self._plan = plan.replace(regrade_of=None)
        self._rows: dict[str, dict[str, Row]] = {}

    def run(self, failure: str | None = None) -> str | None:
        """Rerun rows until none needs it. Return the reason to halt the run, if any."""
        log = load_rerun_log(self._store, self._plan.run) or RerunLog()
        while requests := self._choose_batch(log):
            self._control.check_stop()
            confirmation, side = log.confirmations[requests[0].confirmation], requests[0].side
            source = self._plan if side == "new" else find_plan(self._store, confirmation.base)
            if failure or source is None:
                reruns = _create_errors(requests, failure or f"run {confirmation.base} is no longer in the store")
            else:
                reruns, halt_reason = self._run_batch(log, source, requests)
                spent = OutcomeCounts(cost=log.planned_cost + log.rerun_cost + sum(item.cost or 0 for item in reruns))
                if halt_reason and side == "base" and not get_halt_reason(self._plan, spent):
                    reruns += _create_errors(requests, halt_reason)  # for those that have no result
                elif halt_reason:
                    append_reruns(self._store, self._plan.run, requests[0].confirmation, reruns)
                    return halt_reason
            log = append_reruns(self._store, self._plan.run, requests[0].confirmation, reruns)
        return None

    def _choose_batch(self, log: RerunLog) -> list[RerunRequest]:
        if not (requests := list_requests(log, self._plan)):
            return []
        first, confirmation = requests[0], log.confirmations[requests[0].confirmation]
        size = min(_MAX_BATCH_ROWS, max(1, (confirmation.budget - len(confirmation.reruns)) // _RERUNS_PER_CASE))
        return [item for item in requests[:size] if (item.confirmation, item.side) == (first.confirmation, first.side)]

    def _load_rows(self, source: Plan, log: RerunLog) -> dict[str, Row]:
        if source.run not in self._rows:
            cases = {case for item in log.confirmations for case in (*item.changes.suspects, *item.changes.probes)}
            batches = (load_batch(self._store, digest) for digest in source.rows_plan.batches)
            self._rows[source.run] = {row.id: row for batch in batches for row in batch.rows if row.id in cases}
        return self._rows[source.run]

    def _run_batch(self, log: RerunLog, source: Plan, requests: list[RerunRequest]) -> tuple[list[Rerun], str | None]:
        """Run `requests` with the subject and verifier of `source`. What their journal already has is read back."""
        rows = self._load_rows(source, log)
        if missing := [request for request in requests if request.case not in rows]:
            return _create_errors(missing, f"run {source.run} has no such row"), None
        # A repeat's number seeds its sampling, so these continue after the planned ones.
        confirmation = log.confirmations[requests[0].confirmation]
        arm = confirmation.new_arm if requests[0].side == "new" else confirmation.base_arm
        trials = [RowTrial(index, source.repeats + request.number, arm=arm) for index, request in enumerate(requests)]
        batch = Batch(rows=[rows[request.case] for request in requests], trials=trials)
        digest = put_batch(self._store, batch, run=self._plan.run)
        name = f"{requests[0].confirmation}:{requests[0].side}:{digest}"
        log = update_rerun_log(self._store, self._plan.run, partial(_add_batch, name))
        index = len(self._plan.rows_plan.batches) + log.batches.index(name)
        limits = {"in_flight": self._plan.rows_plan.in_flight, "per_minute": self._plan.rows_plan.per_minute}
        plan = source.replace(
            run=self._plan.run,
            regrade_of=None,
            max_cost=self._plan.max_cost,
            rows=source.rows_plan.replace(batches=[digest] * (index + 1), **limits),
        )
        control = JobControl(self._control.check_stop, self._control.create_throttle, log.planned_cost + log.rerun_cost)
        halt_reason = RowsRunner(self._store, plan, control, self._report_cost, self._machine).run([index])
        reruns = []
        with Journal(self._store, plan.run, index) as journal:
            for position, request in enumerate(requests):
                output, grade = journal.read_output(position), journal.grades.get(position)
                if outcome := StoredRowTrial(index, rows[request.case], 0, output, grade).to_outcome(""):
                    reruns.append(
                        Rerun(*request[1:], outcome.status, outcome.score, outcome.cost, None, outcome.detail)
                    )
        return reruns, halt_reason

    def _report_cost(self, counts: OutcomeCounts) -> None:
        self._on_progress(OutcomeCounts(cost=counts.cost))


def _add_batch(name: str, log: RerunLog) -> None:
    if name not in log.batches:
        log.batches.append(name)


def _create_errors(requests: list[RerunRequest], message: str) -> list[Rerun]:
    return [Rerun(request.case, request.side, request.number, "error", detail=message) for request in requests]
