"""Starting, resuming and cancelling a plan, on this machine or on a fleet."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from evalfleet.errors import StoreError, UsageError
from evalfleet.llm.endpoint import resolve_endpoint
from evalfleet.producer.dispatch.following import follow_fleet, list_fleet_warnings
from evalfleet.producer.dispatch.local import RowsRun
from evalfleet.producer.dispatch.start_lock import finish_start
from evalfleet.producer.dispatch.status import ProgressCallback
from evalfleet.records.plan import Plan
from evalfleet.records.results import Results
from evalfleet.runs.lookup import get_store_id, load_progress
from evalfleet.runs.progress import CANCELLED_REASON, request_stop, start_progress
from evalfleet.settings import Settings, load_settings
from evalfleet.store import Store, layout, open_store
from evalfleet.text import pluralize
from evalfleet.workers.aggregate import aggregate_run
from evalfleet.workers.jobs import create_full_backlog, get_job_requirements, is_rerun_job, load_remaining_backlog
from evalfleet.workers.runtime.spool import Spool
from evalfleet.workers.runtime.workload import Backlog
lazy from evalfleet.producer.dispatch.pool import PoolRun
lazy from evalfleet.sandbox.process import ProcessBackend
lazy from evalfleet.workers.agents import calls_models
lazy from evalfleet.workers.fleet.closing import close_run
lazy from evalfleet.workers.fleet.messages import MessagePublisher
lazy from evalfleet.workers.fleet.registry import JobRegistry
lazy from evalfleet.workers.runtime.children import choose_slot_count
lazy from evalfleet.workers.runtime.machine import ISOLATION, open_machine
lazy from evalfleet.workers.runtime.versions import release_unused_pins

logger = logging.getLogger(__name__)
_SPOOL_TIMEOUT_SECONDS, _CANCEL_TIMEOUT_SECONDS = 30, 3.5


@dataclass(frozen=True)
class Dispatcher:
    """A store, and a broker if runs go to a fleet. Each is opened, and so checked, on first use."""

    store_url: str
    broker_url: str | None
    detach: bool = False
    jobs: int | None = None
    sandbox_ack: bool = False
    on_progress: ProgressCallback | None = None

    @cached_property
    def settings(self) -> Settings:
        return load_settings(Settings)

    @cached_property
    def store(self) -> Store:
        return open_store(self.store_url, self.settings.store_retry_timeout)

    @cached_property
    def registry(self) -> JobRegistry | None:
        return JobRegistry(self.broker_url) if self.broker_url else None

    def get_slot_count(self, plan: Plan) -> int:
        """Return the number of trials that run at once on this machine."""
        return self.jobs or (choose_slot_count() if calls_models(plan) else os.cpu_count() or 1)

    def check_plan(self, plan: Plan) -> None:
        """Raise `UsageError` for a rows plan that cannot run where this dispatcher would send it."""
        for model in () if self.registry else plan.called_models:
            resolve_endpoint(model)
        subject = next((subject for subject in plan.subjects if subject.argv and not plan.regrade_of), None)
        if subject and bool(subject.cwd) == bool(self.registry):
            how = "as it is, on the machine that started it; resume it without" if subject.cwd else "on a fleet; give"
            raise UsageError(f"run {plan.run} runs its command {how} --broker")

    def start_run(self, plan: Plan) -> Results | None:
        """Return None if `detach` is set."""
        return self._dispatch(plan, create_full_backlog(plan), is_new=True)

    def resume_run(self, plan: Plan, *, only_reruns: bool = False) -> Results | None:
        Spool(self.store).commit_run(plan.run)
        if self.registry:
            _wait_for_spools(self.registry, plan.run)
        if not plan.rows and not (self.registry and self.registry.get_lease_holders(plan.run)):
            release_unused_pins(self.store, plan.run)
        return self._dispatch(plan, load_remaining_backlog(self.store, plan, only_reruns=only_reruns), is_new=False)

    def cancel_run(self, plan: Plan) -> None:
        def is_running() -> bool:
            progress = load_progress(self.store, plan.run)
            return progress is None or progress.state == "running"

        if (registry := self.registry) and (active := registry.get_active_run(plan.run)):
            request_stop(self.store, plan.run)
            registry.halt_run(plan.run, CANCELLED_REASON, cancel=True)
            _wait_while(lambda: registry.get_lease_holders(plan.run), _CANCEL_TIMEOUT_SECONDS)
            if registry.get_active_run(plan.run):
                close_run(self.store, plan, MessagePublisher(registry), active)
        elif is_running():
            request_stop(self.store, plan.run)
            if _wait_while(is_running, _CANCEL_TIMEOUT_SECONDS):  # no other process will write the summary
                aggregate_run(self.store, plan, (), "cancelled", CANCELLED_REASON)

    def _dispatch(self, plan: Plan, backlog: Backlog, *, is_new: bool) -> Results | None:
        self.check_plan(plan)
        if self.registry:
            self._register_run(plan, backlog, is_new, "on the fleet")
            return self._run_on_fleet(self.registry, plan, backlog)
        if plan.rows:
            self._register_run(plan, backlog, is_new, f"here, {pluralize(plan.rows.in_flight, 'call')} at a time")
            return RowsRun(self.store, plan, backlog, self.on_progress).finish()
        # Reruns may follow the last trials of a resume.
        job_count = plan.trial_count if plan.gate.baseline else len(backlog.jobs)
        slot_count = max(1, min(self.get_slot_count(plan), job_count))
        with open_machine(self.store, self.settings, slot_count, self.sandbox_ack) as machine:
            if isinstance(machine.backend, ProcessBackend):
                if machine.find_missing_requirements([ISOLATION]) and any(
                    ISOLATION in get_job_requirements(plan, job) for job in backlog.jobs
                ):
                    raise UsageError(machine.describe_missing_isolation())
                logger.info(
                    "note: no sandbox, so trials run one at a time as plain processes (%s).",
                    machine.backend.fallback_reason,
                )
                slot_count = 1
            self._register_run(plan, backlog, is_new, f"here, {slot_count} at a time")
            return PoolRun(machine, plan, backlog, slot_count, self.on_progress).finish()

    @finish_start()
    def _register_run(self, plan: Plan, backlog: Backlog, is_new: bool, location: str) -> None:
        get_store_id(self.store)
        key = layout.get_run_key(plan.run, layout.PLAN)
        if is_new and not self.store.create(key, plan.encode()) and self.store.get(key) != plan.encode():
            raise StoreError(f"another run took the id {plan.run}; run the command again")
        start_progress(self.store, plan, backlog.counts, fleet=bool(self.registry))
        work = f"of run {plan.regrade_of} to grade" if plan.regrade_of else "to do"
        if any(is_rerun_job(plan, job) for job in backlog.jobs[:1]):
            logger.info("Run %s: rerunning suspected regressions %s.", plan.run, location)
            return
        trials = pluralize(plan.trial_count - backlog.counts.done if backlog.jobs else 0, "trial")
        logger.info("Run %s: %s%s %s %s.", plan.run, "up to " if plan.early_stop else "", trials, work, location)

    def _run_on_fleet(self, registry: JobRegistry, plan: Plan, backlog: Backlog) -> Results | None:
        messages = MessagePublisher(registry)
        active = messages.enqueue_run(self.store, plan, backlog)
        if self.detach:
            for warning in list_fleet_warnings(registry, active):
                logger.warning("%s.", warning)
            return None

        def enqueue_again() -> None:
            messages.enqueue_run(self.store, plan, load_remaining_backlog(self.store, plan))

        return follow_fleet(self.store, plan, registry, enqueue_again, self.on_progress)


def _wait_while[Result](condition: Callable[[], Result], timeout: float) -> Result:
    """Return the last value of `condition`, which is true only after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return result


def _wait_for_spools(registry: JobRegistry, run: str) -> None:
    """Wait until live workers have committed their spooled results of `run`, which others would pay for again."""
    if workers := _wait_while(
        lambda: [w for w in registry.list_workers() if run in w.spooled_runs], _SPOOL_TIMEOUT_SECONDS
    ):
        worker = workers[0]
        raise StoreError(
            f"worker {worker.name} has not yet stored the finished work in {worker.spool_directory}/{run} "
            f"({worker.problem or 'it is uploading'}). Resume when it has, or stop it to run those trials again."
        )
