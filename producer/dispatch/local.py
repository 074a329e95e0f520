"""The local dispatcher: running a plan's jobs on this machine until they finish or are stopped."""

import logging
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from itertools import takewhile

from evalfleet.errors import CorruptDataError, StoppedError, StoreError
from evalfleet.producer.dispatch.activity import ActivityFollower
from evalfleet.producer.dispatch.status import ProgressCallback, create_reporter
from evalfleet.records.plan import Plan
from evalfleet.records.results import OutcomeCounts, Results, RunState
from evalfleet.runs.progress import CANCELLED_REASON, is_stop_requested, report_progress
from evalfleet.store import Store
from evalfleet.workers.aggregate import aggregate_run
from evalfleet.workers.jobs import is_rerun_job, plan_rerun_jobs
from evalfleet.workers.runtime.spool import Spool
from evalfleet.workers.runtime.workload import Backlog, JobControl, JobResult, get_halt_reason
lazy from evalfleet.workers.decisions.early_stop import create_monitor, load_batch_outcomes
lazy from evalfleet.workers.decisions.row_reruns import RowRerunner
lazy from evalfleet.workers.rows.runner import RowsRunner

logger = logging.getLogger(__name__)
_REPORT_INTERVAL_SECONDS, _HEARTBEAT_INTERVAL_SECONDS = 0.1, 1
# After an outage, each heartbeat would block for the whole retry timeout again.
_HEARTBEAT_BACKOFF_SECONDS = 5


class LocalRun(ABC):
    def __init__(self, store: Store, plan: Plan, backlog: Backlog, on_progress: ProgressCallback | None = None) -> None:
        self._store, self._plan, self._backlog, self._spool = store, plan, backlog, Spool(store)
        self._report = create_reporter(plan, on_progress)
        self._activity = ActivityFollower(store, plan)
        self._is_stopping = False
        self._unfinished_state: RunState = "incomplete"
        self._halt_reason = get_halt_reason(plan, backlog.counts) or ""
        self._monitor = create_monitor(store, plan, backlog.outcomes) if plan.early_stop else None
        self._next_report, self._next_heartbeat = 0.0, time.monotonic() + _HEARTBEAT_INTERVAL_SECONDS

    def finish(self) -> Results:
        """Run the jobs and store the results. After `KeyboardInterrupt` or a callback's error, store them and raise."""
        try:
            self._dispatch_jobs()
            while self._plan_reruns():
                self._dispatch_jobs()
            self._report(self._backlog.counts)
            return self._store_results()
        except StoreError:
            raise
        except BaseException:
            self._stop("incomplete", "Interrupted; `evalfleet resume` continues it.")
            self._store_results()
            raise

    @abstractmethod
    def _dispatch_jobs(self) -> None:
        """Return, or raise, only when no job is running."""

    def _plan_reruns(self) -> bool:
        """Replace the backlog's jobs with the rerun jobs that are due. Return whether there are any."""
        if self._halt_reason:
            return False
        self._backlog.jobs = plan_rerun_jobs(self._store, self._plan, self._backlog.outcomes)
        if self._backlog.jobs:
            logger.info("Rerunning suspected regressions, to tell them from chance.")
        return bool(self._backlog.jobs)

    def _store_results(self) -> Results:
        try:
            self._spool.commit_run(self._plan.run)
            return aggregate_run(
                self._store, self._plan, self._backlog.outcomes, self._unfinished_state, self._halt_reason
            )
        except CorruptDataError:
            raise
        except StoreError as error:
            location = self._spool.describe_run(self._plan.run)
            hint = "When the store accepts writes, `evalfleet resume` on this machine continues the run."
            raise StoreError(
                ". ".join(filter(None, [f"run {self._plan.run} stopped: {error}", location, hint]))
            ) from error

    def _iter_jobs(self) -> Iterator[int]:
        return takewhile(self._may_start, self._backlog.jobs)

    def _may_start(self, job: int) -> bool:
        is_decided = self._monitor and self._monitor.is_decided and not is_rerun_job(self._plan, job)
        return not (self._halt_reason or is_decided)

    def _record_result(self, result: JobResult) -> None:
        self._backlog.counts.add_counts(result.counts)
        self._backlog.outcomes.extend(result.outcomes)
        if self._monitor:
            for outcome in result.outcomes:
                self._monitor.add_outcome(outcome)
        self._halt_reason = (
            self._halt_reason or result.halt_reason or get_halt_reason(self._plan, self._backlog.counts) or ""
        )

    def _poll(self) -> None:
        """Report progress and check for a cancellation. Call it several times a second."""
        if time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + _REPORT_INTERVAL_SECONDS
            self._activity.log_new_lines()
            self._report(self._backlog.counts)
        if time.monotonic() >= self._next_heartbeat:
            try:
                report_progress(self._store, self._plan.run, self._backlog.counts)
                if is_stop_requested(self._store, self._plan.run):
                    self._stop("cancelled", CANCELLED_REASON)
                self._next_heartbeat = time.monotonic() + _HEARTBEAT_INTERVAL_SECONDS
            except StoreError as error:  # running jobs are paid for, so they continue; no other starts
                self._halt_reason = self._halt_reason or f"Stopped: {error}"
                self._next_heartbeat = time.monotonic() + _HEARTBEAT_BACKOFF_SECONDS

    def _stop(self, state: RunState, reason: str) -> None:
        self._is_stopping, self._unfinished_state, self._halt_reason = True, state, reason


class RowsRun(LocalRun):
    """Rows are I/O-bound and need no sandbox, so one event loop, on a thread of its own, runs every batch."""

    def _iter_jobs(self) -> Iterator[int]:
        """With --early-stop, give the monitor each batch that has finished before another starts."""
        started: deque[int] = deque()
        for job in self._backlog.jobs:
            while (
                self._monitor and started and all(outcomes := load_batch_outcomes(self._store, self._plan, started[0]))
            ):
                started.popleft()
                self._record_result(JobResult(OutcomeCounts(), list(filter(None, outcomes))))
            if not self._may_start(job):
                return
            started.append(job)
            yield job

    def _dispatch_jobs(self) -> None:
        control = JobControl(self._check_stop, initial_cost=self._backlog.counts.cost)
        arguments = self._store, self._plan, control, lambda counts: self._record_result(JobResult(counts)), None
        if any(is_rerun_job(self._plan, job) for job in self._backlog.jobs[:1]):
            run_jobs: Callable[[], str | None] = RowRerunner(*arguments).run
        else:
            run_jobs = partial(RowsRunner(*arguments).run, self._iter_jobs())
        with ThreadPoolExecutor(1) as executor, suppress(StoppedError):
            try:
                future = executor.submit(run_jobs)
                while wait([future], 0.2).not_done:
                    self._poll()
                self._halt_reason = future.result() or self._halt_reason
            except StoreError as error:
                self._stop("incomplete", f"Stopped: {error}")
            finally:
                self._is_stopping = True
        self._is_stopping = False

    def _check_stop(self) -> None:
        if self._is_stopping:
            raise StoppedError
