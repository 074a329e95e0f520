"""The parent process of `evalfleet worker`: it supervises the slots and the maintenance process."""

import gc
import importlib
import logging
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Literal

from evalfleet.filesystem.scratch import open_session_directory
from evalfleet.processes import ChildProcess, start_process
from evalfleet.runs.lookup import get_store_id
from evalfleet.workers.fleet.maintenance import MaintenanceLoop
from evalfleet.workers.fleet.registry import REDIS_ERRORS, JobRegistry
from evalfleet.workers.fleet.slot import DRAIN_SIGNAL, RELEASE_SIGNAL, Slot
from evalfleet.workers.gateway.preloading import preload_gateway
from evalfleet.workers.runtime.children import initialize_child
from evalfleet.workers.runtime.machine import Machine
from evalfleet.workers.trials.jobs import prebuild_models

type _Role = Literal["maintenance", "io_slot", "trial_slot"]

logger = logging.getLogger(__name__)
_RELEASE_TIMEOUT_SECONDS = 5
# Every slot imports these on demand. Imported before the fork, their memory is shared.
_SLOT_MODULES = (
    "celery.app.amqp celery.app.control celery.backends.base celery.concurrency.solo celery.worker.components "
    "celery.worker.consumer celery.worker.strategy kombu.transport.redis evalfleet.workers.agents.cli"
).split()
_MAX_STARTUP_CRASHES, _STARTUP_SECONDS = 5, 30


@dataclass
class _Launcher:
    """The state that a child needs. It is pickled if the child is spawned rather than forked."""

    machine: Machine
    registry: JobRegistry
    slot_count: int
    parent_pid: int
    log_formatter: logging.Formatter | None
    log_level: int

    def start_child(self, role: _Role) -> ChildProcess:
        gc.freeze()  # otherwise a forked child's collector copies every page that it shares
        return start_process(partial(self._run_role, role))

    def _run_role(self, role: _Role, connection: Connection) -> None:
        connection.close()
        handler, backend = logging.StreamHandler(), self.machine.backend
        handler.setFormatter(self.log_formatter)
        logging.basicConfig(handlers=[handler])  # has no effect in a forked child, which inherits its handler
        logging.getLogger("evalfleet").setLevel(self.log_level)
        initialize_child(self.parent_pid, backend)
        if role == "maintenance":
            MaintenanceLoop(self.machine, self.registry, self.slot_count).run_forever()
        if role == "io_slot":  # otherwise a run's first rows would wait for these imports
            for module in ("runner", "model"):
                importlib.import_module(f"evalfleet.workers.rows.{module}")
        # Each slot has a scratch directory, which the next slot removes if this one is killed.
        with open_session_directory(backend.scratch.parents[1]) as backend.scratch:
            Slot(self.machine, self.registry, is_io_bound=role == "io_slot").consume_jobs()


def run_worker(machine: Machine, registry: JobRegistry, slot_count: int) -> bool:
    """Run jobs until a signal, then drain; a second signal releases them. Return False if a child cannot start."""
    machine.in_fleet = True
    get_store_id(machine.store)  # report an unusable store before any child starts
    formatter = next((handler.formatter for handler in logging.root.handlers), None)
    launcher = _Launcher(machine, registry, slot_count, os.getpid(), formatter, logger.getEffectiveLevel())
    roles: list[_Role] = ["maintenance", "io_slot"]
    roles += ["trial_slot"] * slot_count
    signal_times: list[float] = []
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: signal_times.append(time.monotonic()))
    prebuild_models(["verify", "command"])
    for module in _SLOT_MODULES:
        importlib.import_module(module)
    if slot_count > 1:
        preload_gateway(slot_count)
    children = list(map(launcher.start_child, roles))
    details = machine.name, slot_count, machine.backend.name, machine.store.url
    logger.info("worker %s is ready: %d slot(s), %s sandbox, store %s", *details)
    is_healthy = _supervise_children(children, roles, launcher, signal_times)
    logger.info("draining: running trials will finish. Signal again to return them to the queue.")
    _drain_children(children, signal_times)
    with suppress(*REDIS_ERRORS):
        registry.unregister_worker(machine.name)
    return is_healthy


def _poll_exit_code(child: ChildProcess) -> int | None:
    """Return None while `child` runs. It is not reaped, so its pid stays safe to signal."""
    status = os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return status and (status.si_status if status.si_code == os.CLD_EXITED else -status.si_status)


def _supervise_children(
    children: list[ChildProcess], roles: list[_Role], launcher: _Launcher, signal_times: list[float]
) -> bool:
    """Restart children that exit. Return True at a signal, or False if one repeatedly crashes at startup."""
    start_times, crash_counts = [time.monotonic()] * len(children), [0] * len(children)
    while not signal_times:
        time.sleep(0.2)
        for index, child in enumerate(children):
            if signal_times or (exit_code := _poll_exit_code(child)) is None:
                continue
            has_crashed = exit_code == 1 and time.monotonic() - start_times[index] < _STARTUP_SECONDS
            crash_counts[index] = crash_counts[index] + 1 if has_crashed else 0
            if crash_counts[index] == _MAX_STARTUP_CRASHES:
                logger.error("a worker process crashed %d times at startup, so this worker stops", _MAX_STARTUP_CRASHES)
                return False
            logger.warning("a worker process exited with %s; restarting it", child.wait())
            time.sleep(0.5)
            children[index], start_times[index] = launcher.start_child(roles[index]), time.monotonic()
    return True


def _drain_children(children: list[ChildProcess], signal_times: list[float]) -> None:
    while any(_poll_exit_code(slot) is None for slot in children[1:]):
        if len(signal_times) > 1 and time.monotonic() - signal_times[1] > _RELEASE_TIMEOUT_SECONDS:
            break
        for child in children:
            os.kill(child.pid, DRAIN_SIGNAL if len(signal_times) < 2 else RELEASE_SIGNAL)
        time.sleep(0.1)
    for child in children:
        child.kill()
