"""The driver for worker processes on this machine."""

import logging
import os
import secrets
import socket
import subprocess
import sys
import time

from evalfleet.settings import Settings, load_settings
from evalfleet.store import open_store
from evalfleet.workers.runtime.machine import open_machine

logger = logging.getLogger(__name__)
# If a worker exited because the store is unavailable, an immediate replacement would too.
_RESTART_DELAY_SECONDS = 3.0
_FAILURE_REPORT_SECONDS = 10.0


class LocalWorkers:
    def __init__(self, broker: str, store: str, slots: int, sandbox_ack: bool) -> None:
        # Fail now, not at the first job, on a configuration that no worker could start with.
        with open_machine(open_store(store), load_settings(Settings), slots, sandbox_ack) as machine:
            logger.info("workers will have %d slot(s) each, in the %s sandbox", slots, machine.backend.name)
        # Passed in the environment, since any local user can read a command line.
        self._env = os.environ | {"EVALFLEET_BROKER": broker, "EVALFLEET_STORE": store}
        self._argv = [sys.executable, "-P", "-m", "evalfleet.producer", "worker", "--slots", str(slots)]
        self._argv += ["--exit-with-stdin"]  # stdin closes if the autoscaler is killed, and the worker then drains
        self._argv += ["--sandbox-ack"] if sandbox_ack else []
        self._members: dict[str, subprocess.Popen[bytes]] = {}
        self._stopping: list[subprocess.Popen[bytes]] = []
        self._paused_until = 0.0
        self._last_exit_code: int | None = None

    def list_members(self) -> list[str]:
        for name, process in list(self._members.items()):
            if process.poll() is not None:
                self._paused_until = time.monotonic() + _RESTART_DELAY_SECONDS
                self._last_exit_code = process.returncode
                logger.warning("worker %s exited with code %d", name, process.returncode)
                del self._members[name]
        self._stopping = [process for process in self._stopping if process.poll() is None]
        return list(self._members)

    def clamp_size(self, size: int) -> int:
        return size

    def request_size(self, size: int) -> None:
        while len(self._members) < size and time.monotonic() >= self._paused_until:
            # Always a new name, since a retired name may still be barred from claiming jobs.
            name = f"{socket.gethostname()}-{secrets.token_hex(3)}"
            # A new session, so that Ctrl-C reaches the worker only once, through `stop_workers`.
            self._members[name] = subprocess.Popen(
                [*self._argv, "--name", name], env=self._env, stdin=subprocess.PIPE, start_new_session=True
            )
            logger.info("started worker %s", name)

    def get_launch_failure(self) -> str | None:
        if self._last_exit_code is None or time.monotonic() > self._paused_until + _FAILURE_REPORT_SECONDS:
            return None
        return f"a local worker exited with code {self._last_exit_code}; see the autoscaler's log"

    def remove_member(self, name: str) -> None:
        self._stopping.append(self._members.pop(name))
        self._stopping[-1].terminate()

    def stop_workers(self) -> None:
        """Send SIGTERM to every worker. The first drains it; the second makes it requeue its trials."""
        self._stopping += self._members.values()
        self._members.clear()
        for process in self._stopping:
            process.terminate()

    def is_stopped(self) -> bool:
        return all(process.poll() is not None for process in self._stopping)
