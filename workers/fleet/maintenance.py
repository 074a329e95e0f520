"""A worker's maintenance process: sending heartbeats, requeuing expired jobs, and copying progress to the store."""

import logging
import signal
import threading
import time
from contextlib import suppress
from typing import NoReturn

from evalfleet.errors import HarnessError, StoreError
from evalfleet.filesystem.scratch import describe_full_disk
from evalfleet.runs.lookup import get_store_id
from evalfleet.runs.progress import CANCELLED_REASON, is_stop_requested, report_progress
from evalfleet.workers.agents import list_agent_names
from evalfleet.workers.fleet.closing import unregister_if_taken_over
from evalfleet.workers.fleet.messages import BROKER_ERRORS, MessagePublisher
from evalfleet.workers.fleet.records import ActiveRun, WorkerInfo
from evalfleet.workers.fleet.registry import LEASE_SECONDS, JobRegistry
from evalfleet.workers.fleet.routing import describe_mismatch, exit_if_store_replaced
from evalfleet.workers.fleet.slot import DRAIN_SIGNAL, RELEASE_SIGNAL
from evalfleet.workers.fleet.store_health import StoreHealth, probe_store
from evalfleet.workers.runtime.machine import Machine, Requirement
from evalfleet.workers.runtime.versions import Difference
from evalfleet.workers.trials.requirements import list_environment_items

logger = logging.getLogger(__name__)
_TICK_SECONDS = min(0.5, LEASE_SECONDS / 10)


class MaintenanceLoop:
    def __init__(self, machine: Machine, registry: JobRegistry, slot_count: int) -> None:
        self._machine, self._registry, self._messages = machine, registry, MessagePublisher(registry)
        self._health, self._spool = StoreHealth(machine), machine.spool
        self._info = WorkerInfo(
            name=machine.name,
            store=get_store_id(machine.store),
            store_url=machine.store.url,
            sandbox=machine.backend.name,
            slots=slot_count,
            spool_directory=str(self._spool.directory),
        )
        self._differences: dict[str, list[Difference]] = {}
        self._refused_runs: set[str] = set()
        self._installed_agents = set(list_agent_names()) - set(machine.find_missing_requirements(list_agent_names()))

    def run_forever(self) -> NoReturn:
        for signal_number in (DRAIN_SIGNAL, RELEASE_SIGNAL):
            signal.signal(signal_number, lambda *_: setattr(self._info, "draining", True))
        for task in (self._copy_progress, self._recover_store, self._compare_environments):
            threading.Thread(target=task, daemon=True).start()
        # An outage lets healthy leases lapse, so holders get a grace period after one, and after startup.
        last_tick_time = time.monotonic()
        grace_deadline = last_tick_time + LEASE_SECONDS / 3
        while True:
            with suppress(*BROKER_ERRORS):
                runs = self._list_compatible_runs()
                gap, last_tick_time = time.monotonic() - last_tick_time, time.monotonic()
                if gap > LEASE_SECONDS / 2:
                    grace_deadline = last_tick_time + LEASE_SECONDS
                self._maintain_runs(runs, may_expire=last_tick_time > grace_deadline)
            time.sleep(_TICK_SECONDS)

    def _list_compatible_runs(self) -> list[ActiveRun]:
        compatible = []
        for active in self._registry.list_runs():
            if (reason := describe_mismatch(active, self._info.store, self._info.store_url)) is None:
                compatible.append(active)
            elif active.run not in self._refused_runs:
                exit_if_store_replaced(self._machine.store, self._info.store, active.store)
                self._refused_runs.add(active.run)
                logger.warning("refusing run %s: this worker %s", active.run, reason)
        return compatible

    def _maintain_runs(self, runs: list[ActiveRun], may_expire: bool) -> None:
        self._info.lacks = {
            queue: self._machine.find_missing_requirements(requirements)
            for run in runs
            for queue, requirements in run.queues.items()
        }
        required = {requirement for run in runs for requirements in run.queues.values() for requirement in requirements}
        self._info.programs = sorted(self._installed_agents | required.difference(*self._info.lacks.values()))
        differences = {queue: items for queue, items in self._differences.items() if queue in self._info.lacks}
        self._info.differences = {queue: list(map(str, items)) for queue, items in differences.items() if items}
        for queue, items in differences.items():
            self._info.lacks[queue] += (f"{difference.item} {difference.expected}" for difference in items)
        self._update_health()
        self._registry.register_worker(self._info)
        for active in runs:
            if may_expire and self._registry.claim_periodic_task(f"expire:{active.run}", _TICK_SECONDS):
                for queue, jobs in self._registry.expire_leases(active.run).items():
                    logger.warning("%s: restarting jobs %s, whose leases expired", active.run, jobs)
                    self._messages.publish_jobs(active, queue, jobs, urgent=True)
            if self._registry.claim_periodic_task(f"feed:{active.run}", _TICK_SECONDS):
                self._messages.refill_queues(active)
                # The chord normally publishes the summary, but not if the run halted or Redis lost its count.
                if self._registry.claim_summary_publication(active.run):
                    self._messages.publish_summary(active)

    def _update_health(self) -> None:
        info, previous_problem = self._info, self._info.problem
        info.store_error = self._health.get_error()
        info.disk_error = describe_full_disk(self._machine.backend.scratch)
        info.spooled_runs = self._spool.list_runs()
        if info.problem and not previous_problem:
            logger.warning("taking no jobs: %s", info.problem)
        elif previous_problem and not info.problem:
            logger.info("taking jobs again")

    def _recover_store(self) -> None:
        """Commit spooled results, including an earlier worker's, and clear the store error once writes succeed."""
        while True:
            had_error = self._health.get_error()
            try:
                for run in self._spool.list_runs():
                    self._spool.commit_run(run)
                    logger.info("%s: committed the spooled results", run)
                if had_error:
                    self._health.set_error(probe_store(self._machine.store))
            except (StoreError, OSError) as error:
                self._health.set_error(error)
            time.sleep(1)

    def _compare_environments(self) -> None:
        """Runs on its own thread, since it reads the store and runs version queries."""
        environment = self._machine.environment
        while True:
            time.sleep(_TICK_SECONDS)
            with suppress(*BROKER_ERRORS):
                differences = {}
                for active in self._list_compatible_runs():
                    environment.set_round(active.run, active.round)
                    for queue, requirements in () if active.light else active.queues.items():
                        with suppress(StoreError, HarnessError, OSError):
                            items = list_environment_items(map(Requirement.parse, requirements))
                            environment.load_pins(active.run, items)
                            differences[queue] = environment.find_differences(active.run, items)
                self._differences = differences

    def _copy_progress(self) -> None:
        """Runs on its own thread, so that a store outage does not delay lease expiration."""
        while True:
            time.sleep(1)
            with suppress(*BROKER_ERRORS, StoreError):
                for active in self._list_compatible_runs():
                    if self._registry.claim_periodic_task(f"progress:{active.run}", 0.9):
                        self._report_progress(active)

    def _report_progress(self, active: ActiveRun) -> None:
        run = active.run
        with suppress(StoreError, OSError):  # an error in one run must not block the others' progress
            if unregister_if_taken_over(self._machine.store, self._messages, active):
                return
            if is_stop_requested(self._machine.store, run):
                self._registry.halt_run(run, CANCELLED_REASON, cancel=True)
            report_progress(self._machine.store, run, self._registry.get_counts(run))
