"""A local run of trials: a pool of processes that run the same jobs as a fleet."""

import gc
import os
import select
import selectors
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection

from evalfleet.errors import StoppedError, StoreError
from evalfleet.processes import can_fork, start_process
from evalfleet.producer.dispatch.local import LocalRun
from evalfleet.producer.dispatch.status import ProgressCallback
from evalfleet.records.plan import Plan
from evalfleet.records.results import OutcomeCounts, RunState
from evalfleet.workers.agents import calls_models
from evalfleet.workers.jobs import run_job
from evalfleet.workers.runtime.children import initialize_child
from evalfleet.workers.runtime.machine import Machine
from evalfleet.workers.runtime.workload import Backlog, JobControl, JobResult, MachineUnavailableError
from evalfleet.workers.trials.jobs import prebuild_models
lazy from evalfleet.workers.gateway.preloading import preload_gateway


class PoolRun(LocalRun):
    """Each slot has its own pipe, so a killed slot affects no other. A message is a job number, or None to stop."""

    def __init__(
        self, machine: Machine, plan: Plan, backlog: Backlog, slot_count: int, on_progress: ProgressCallback | None
    ) -> None:
        super().__init__(machine.store, plan, backlog, on_progress)
        self._machine, self._slot_count = machine, slot_count
        self._slots: list[Connection] = []
        machine.spool = self._spool

    def _dispatch_jobs(self) -> None:
        self._pending_jobs = self._iter_jobs()
        with ExitStack() as stack, selectors.DefaultSelector() as busy_slots:
            if can_fork():
                prebuild_models({grader.type for task in self._plan.tasks for grader in task.graders})
                if calls_models(self._plan):
                    preload_gateway(self._slot_count)
                gc.freeze()  # else each child's collector copies every page that it shares with this process
                stack.callback(gc.unfreeze)
            for _ in range(
                min(self._slot_count, len(self._backlog.jobs))
            ):  # before a progress callback starts a thread
                child = start_process(partial(_serve_jobs, self._machine, self._plan, os.getpid()))
                stack.callback(child.wait)
                stack.callback(self._stop_slots)
                self._slots.append(child.connection)
                if self._assign_job(child.connection):
                    busy_slots.register(child.connection, selectors.EVENT_READ, child.connection)
            while busy_slots.get_map():
                self._poll()
                for key, _ in busy_slots.select(0.2):
                    self._receive_result(key.data)
                    if not self._assign_job(key.data):
                        busy_slots.unregister(key.data)

    def _assign_job(self, slot: Connection) -> bool:
        job = next(self._pending_jobs, None)
        with suppress(OSError):
            slot.send(job)
        return job is not None

    def _receive_result(self, slot: Connection) -> None:
        try:
            result = slot.recv()
        except EOFError, OSError:
            result = JobResult(
                OutcomeCounts(), halt_reason="Stopped: a trial's process was killed; `evalfleet resume` continues."
            )
        self._record_result(result)

    def _stop(self, state: RunState, reason: str) -> None:
        super()._stop(state, reason)
        self._stop_slots()

    def _stop_slots(self) -> None:
        while self._slots:
            with suppress(OSError):
                self._slots.pop().send(None)


def _serve_jobs(machine: Machine, plan: Plan, parent_pid: int, parent: Connection) -> None:
    initialize_child(parent_pid, machine.backend)

    def check_stop() -> None:
        poller = select.poll()  # a new one for each call, since a job may check from several threads
        poller.register(parent, select.POLLIN)
        if poller.poll(0):
            raise StoppedError

    with suppress(EOFError, ConnectionError):  # the parent was killed
        for job in iter(parent.recv, None):
            try:
                result = run_job(machine, plan, job, JobControl(check_stop))
            except MachineUnavailableError as error:
                result = JobResult(
                    OutcomeCounts(), halt_reason=f"Stopped: {error}. `evalfleet resume` continues the run."
                )
            except StoppedError:
                result = JobResult(OutcomeCounts())
            except StoreError as error:
                result = JobResult(OutcomeCounts(), halt_reason=f"Stopped: {error}")
            parent.send(result)
