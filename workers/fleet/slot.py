"""A slot: one Celery worker process, which runs one job at a time and prefetches no message."""

import logging
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any, NoReturn

from celery import bootsteps, signals
from celery.exceptions import Ignore
from kombu import Queue

from evalfleet.errors import CorruptDataError, HarnessError, StoppedError, StoreError, mask_passwords
from evalfleet.filesystem.scratch import describe_full_disk
from evalfleet.runs.lookup import get_store_id, load_plan, load_progress
from evalfleet.runs.progress import CANCELLED_REASON, is_resumed_locally, is_stop_requested
from evalfleet.workers.fleet.closing import abandon_run, close_run, unregister_if_taken_over
from evalfleet.workers.fleet.early_stop import DecisionWatcher
from evalfleet.workers.fleet.lease import Lease, LeaseRenewer
from evalfleet.workers.fleet.messages import BROKER_ERRORS, JOB_TASK, SUMMARY_TASK, MessagePublisher, get_summary_queue
from evalfleet.workers.fleet.records import ActiveRun
from evalfleet.workers.fleet.registry import (
    LEASE_SECONDS,
    NOT_CLAIMABLE,
    REDIS_ERRORS,
    SUMMARY_JOB,
    WORKER_RETIRED,
    JobRegistry,
)
from evalfleet.workers.fleet.routing import describe_mismatch, exit_if_store_replaced
from evalfleet.workers.fleet.shared_state import RedisState
from evalfleet.workers.fleet.store_health import StoreHealth, probe_store
from evalfleet.workers.fleet.throttle import FleetThrottle
from evalfleet.workers.jobs import abandon_job, get_job_label, is_rerun_job, run_job
from evalfleet.workers.runtime.machine import Machine, Requirement
from evalfleet.workers.runtime.workload import JobControl, MachineUnavailableError, get_halt_reason
from evalfleet.workers.trials.requirements import list_environment_items

logger = logging.getLogger(__name__)
DRAIN_SIGNAL, RELEASE_SIGNAL = signal.SIGUSR1, signal.SIGUSR2
_MAX_EXPIRATIONS = 3
_POLL_INTERVAL_SECONDS = 0.25


class Slot:
    def __init__(self, machine: Machine, registry: JobRegistry, *, is_io_bound: bool) -> None:
        """An I/O-bound slot runs summaries and rows, so that they never wait behind a long trial."""
        self._machine, self._registry, self._is_io_bound = machine, registry, is_io_bound
        self._store_id, self._health, self._spool = get_store_id(machine.store), StoreHealth(machine), machine.spool
        self._messages = MessagePublisher(registry)
        self._leases = LeaseRenewer(registry, machine.name)
        self._load_plan = lru_cache(maxsize=8)(lambda run, round: load_plan(machine.store, run))
        self._get_watcher = lru_cache(maxsize=8)(
            lambda run, round: DecisionWatcher(machine.store, registry, self._load_plan(run, round))
        )
        # The maintenance loop polls for these, but one may have arrived while no worker was running.
        self._is_cancelled = lru_cache(maxsize=8)(lambda run, round: is_stop_requested(machine.store, run))
        self._is_taken_over = lru_cache(maxsize=8)(
            lambda run, round: is_resumed_locally(load_progress(machine.store, run))
        )
        self._is_busy = self._is_draining = False
        # Celery must be given a queue to start with, even if nothing is ever sent to it.
        self._default_queue = get_summary_queue(self._store_id) if is_io_bound else "ef:q:none"

    def consume_jobs(self) -> None:
        app, update = self._messages.app, self._update_subscriptions

        class SubscriptionStep(bootsteps.StartStopStep):  # type: ignore[misc]
            requires = ("celery.worker.consumer.tasks:Tasks",)

            def start(self, consumer: Any) -> None:
                update(consumer)
                self.timer = consumer.timer.call_repeatedly(_POLL_INTERVAL_SECONDS, update, (consumer,))

            def stop(self, consumer: Any) -> None:
                self.timer.cancel()

        def handle_job(task: Any, run: str, job: int) -> None:
            self._run_job(run, job, task.request.group)

        def summarise_run(run: str) -> None:
            self._summarise_run(run)

        app.task(handle_job, name=JOB_TASK, bind=True)
        app.task(summarise_run, name=SUMMARY_TASK)
        # No queue is acknowledged: leases recover lost work, so redelivery would only add duplicates.
        app.conf.task_queues = [Queue(self._default_queue, no_ack=True)]
        app.steps["consumer"].add(SubscriptionStep)
        signals.task_postrun.connect(self._finish_message, weak=False)
        for signal_number in (DRAIN_SIGNAL, RELEASE_SIGNAL):
            signal.signal(signal_number, self._handle_signal)
        options = {"without_mingle": True, "without_gossip": True, "without_heartbeat": True}
        app.WorkController(hostname=f"{os.getpid()}@{self._machine.name}", pool_cls="solo", **options).start()

    def _handle_signal(self, signal_number: int, frame: object) -> None:
        self._is_draining = True
        self._leases.should_release |= signal_number == RELEASE_SIGNAL
        if not self._is_busy:
            os._exit(0)

    def _finish_message(self, **details: object) -> None:
        self._is_busy = False
        if self._is_draining:
            os._exit(0)

    def _update_subscriptions(self, consumer: Any) -> None:
        """Each run has its own queues, which Celery consumes round-robin: no run waits behind another."""
        with suppress(*REDIS_ERRORS):
            runs = self._registry.list_runs()
            for active in runs:
                exit_if_store_replaced(self._machine.store, self._store_id, active.store)
            eligible = {
                queue
                for active in runs
                if active.light == self._is_io_bound
                and not describe_mismatch(active, self._store_id, self._machine.store.url)
                for queue, requirements in active.queues.items()
                if not self._machine.find_missing_requirements(requirements)
                and self._is_compatible_with_pins(active, queue)
            }
            if eligible and (self._find_problem() or self._registry.is_retired(self._machine.name)):
                eligible = set()
            tasks = consumer.task_consumer
            current = {queue.name for queue in tasks.queues} - {self._default_queue}
            for queue in current - eligible:
                tasks.cancel_by_queue(queue)
            for queue in eligible - current:
                tasks.add_queue(Queue(queue, no_ack=True))
                tasks.consume()

    def _is_compatible_with_pins(self, active: ActiveRun, queue: str) -> bool:
        """Use only the pins that this slot's jobs have loaded, so it never waits for the store."""
        environment = self._machine.environment
        environment.set_round(active.run, active.round)
        items = list_environment_items(map(Requirement.parse, active.queues[queue]))
        try:
            return not environment.find_differences(active.run, items)
        except HarnessError, OSError:
            return True  # the trial hits the same error, and records it

    def _find_problem(self) -> str | None:
        return self._health.get_error() or describe_full_disk(self._machine.backend.scratch)

    @contextmanager
    def _halt_on_store_error(self, run: str) -> Iterator[None]:
        try:
            yield
        except CorruptDataError:
            raise
        except StoreError as error:
            self._health.set_error(error)
            reason = f"Stopped: worker {self._machine.name} cannot use the store: {mask_passwords(str(error))}."
            if location := self._spool.describe_run(run):
                reason += f" {location} on that worker, which commits it as soon as it can."
            logger.error("%s: %s", run, reason)
            self._halt_run(run, f"{reason} `evalfleet resume` then continues the run.")

    @contextmanager
    def _lease_job(self, run: str, job: int) -> Iterator[tuple[Lease, int]]:
        """Yield the lease and the job's expiration count. `Ignore` keeps an unprocessed message out of the chord."""
        self._is_busy = True
        lease = self._leases.create_lease(run, job)
        try:
            expiration_count = self._leases.call_with_retry(self._registry.claim_job, run, job, lease.token)
            if expiration_count in (NOT_CLAIMABLE, WORKER_RETIRED):
                raise Ignore
            with self._leases.hold_lease(lease):
                yield lease, expiration_count
        except StoppedError as stop:
            with suppress(*BROKER_ERRORS):
                queue, active = self._registry.release_job(run, job, lease.token), self._registry.get_active_run(run)
                if queue and active:
                    self._messages.publish_jobs(active, queue, [job], urgent=True)
            logger.info("%s: gave up job %s%s", run, job, f": {stop}" if stop.args else "")
            if isinstance(stop, MachineUnavailableError):  # so that this slot unsubscribes before it polls again
                time.sleep(_POLL_INTERVAL_SECONDS)
            raise Ignore from None

    def _run_job(self, run: str, job: int, round: str) -> None:
        with self._lease_job(run, job) as (lease, expiration_count), self._halt_on_store_error(run):
            if problem := self._find_problem():
                raise MachineUnavailableError(problem)
            self._machine.environment.set_round(run, round)
            if expiration_count > _MAX_EXPIRATIONS:
                self._halt_run(run, "Stopped: workers can neither run a trial nor record an error; see their logs.")
            if self._is_taken_over(run, round):
                with suppress(*BROKER_ERRORS):
                    if (active := self._registry.get_active_run(run)) and active.round == round:
                        self._messages.unregister_run(active)
                raise StoppedError
            if self._is_cancelled(run, round):
                self._is_cancelled.cache_clear()  # a resume revokes the cancellation
                self._halt_run(run, CANCELLED_REASON, cancel=True)
            plan = self._load_plan(run, round)  # a resume may raise its --max-cost
            if expiration_count >= _MAX_EXPIRATIONS and not self._wait_for_lease_recovery(lease):
                message = f"{expiration_count} workers died or failed while running this; see their logs"
                result = abandon_job(self._machine, plan, job, message)
            else:
                throttle = partial(FleetThrottle, self._registry)
                has_cost_limit = plan.rows and plan.max_cost is not None
                cost = self._leases.call_with_retry(self._registry.get_counts, run).cost if has_cost_limit else 0
                state = RedisState(self._registry.redis, run, round, self._leases.call_with_retry)
                result = run_job(self._machine, plan, job, JobControl(self._leases.check_stop, throttle, cost, state))
            run_counts = self._leases.call_with_retry(self._registry.finish_job, run, job, lease.token, result)
            if run_counts and (reason := result.halt_reason or get_halt_reason(plan, run_counts)):
                self._leases.call_with_retry(self._registry.halt_run, run, reason)
            elif plan.early_stop and not is_rerun_job(plan, job):
                self._leases.call_with_retry(self._get_watcher(run, round).halt_if_decided)
        counts = result.counts.model_dump(include={"passed", "failed", "errors"}, exclude_defaults=True)
        summary = ", ".join(f"{count} {name}" for name, count in counts.items())
        logger.info("%s %s: %s", run, get_job_label(plan, job), summary or "done")
        if self._is_draining and not self._leases.should_release:  # this may be the run's last worker
            with suppress(Ignore):
                self._summarise_run(run)

    def _wait_for_lease_recovery(self, lease: Lease) -> bool:
        """Before abandoning a job, wait one lease period. Return True if a holder that was only paused renews."""
        for _ in range(10):
            time.sleep(LEASE_SECONDS / 10)
            self._leases.check_stop()
            if (
                self._leases.call_with_retry(self._registry.get_expiration_count, lease.run, lease.job)
                < _MAX_EXPIRATIONS
            ):
                return True
        return False

    def _halt_run(self, run: str, reason: str, *, cancel: bool = False) -> NoReturn:
        self._leases.call_with_retry(self._registry.halt_run, run, reason, cancel=cancel)
        raise StoppedError

    @contextmanager
    def _defer_while_store_refuses(self) -> Iterator[None]:
        """Release a summary that fails only because the store rejects all writes, without counting a failure."""
        if problem := self._health.get_error():
            raise MachineUnavailableError(problem)
        try:
            yield
        except StoreError:
            if (error := probe_store(self._machine.store)) is None:
                raise
            self._health.set_error(error)
            raise MachineUnavailableError(str(error)) from None

    def _summarise_run(self, run: str) -> None:
        """Close `run`, unless it has unfinished jobs."""
        active = self._leases.call_with_retry(self._registry.get_active_run, run)
        if active is None:
            return
        with self._lease_job(run, SUMMARY_JOB) as (lease, expiration_count), self._defer_while_store_refuses():
            if expiration_count >= _MAX_EXPIRATIONS:
                abandon_run(self._machine.store, self._messages, active)
                state = "its summary failed three times; `evalfleet resume` says why"
            elif unregister_if_taken_over(self._machine.store, self._messages, active):
                state = "a local resume has taken it over"
            else:
                plan = load_plan(self._machine.store, run)  # not cached: it is large, and this is its last use
                results = close_run(self._machine.store, plan, self._messages, active)
                state = results.state if results else "rerunning suspected regressions"
        self._registry.release_job(run, SUMMARY_JOB, lease.token)  # still held if the run was resumed meanwhile
        logger.info("%s: %s", run, state)
