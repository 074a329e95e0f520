"""Blocking and observing trials from outside their sandboxes, so that no test depends on timing."""

import secrets
import signal
from contextlib import suppress

import psutil

from tests.support.cli import find_processes, write_files
from tests.support.servers import wait_until

TASK = {"t/task.yaml": "prompt: p", "t/verify.sh": "true"}


class Gate:
    """A program on the workers' PATH. Each invocation blocks until the test calls `open()` or kills it."""

    def __init__(self, cli, directory=None):
        self.name = f"gate-{secrets.token_hex(6)}"
        self._directory = directory or cli.directory / self.name
        self._marker = f"blocked-by-{self.name}"
        wait_script = 'until [ -e "$1.open" ]; do sleep 0.1; done'
        cli.add_to_path(
            write_files(self._directory, {self.name: f"#!/bin/sh\nexec sh -c '{wait_script}' {self._marker} \"$0\""})
        )

    def list_blocked(self):
        """Return the blocked processes."""
        processes = {process.pid: process for process in find_processes(self._marker)}
        blocked = []
        for process in processes.values():
            with suppress(psutil.Error):
                if process.ppid() not in processes:  # not a shell that is forking its sleep
                    blocked.append(process)
        return blocked

    def wait_for_blocked(self, count=1, exclude=()):
        """Wait until exactly `count` processes outside `exclude` are blocked, and return them."""

        def find_blocked():
            blocked = [process for process in self.list_blocked() if process not in exclude]
            return len(blocked) == count and [blocked]

        return wait_until(find_blocked, message=f"timed out waiting for {count} blocked trials")[0]

    def open(self):
        (self._directory / f"{self.name}.open").touch()


def signal_worker(worker, signal_number):
    """Signal `worker` and its direct children, but not its sandboxes, to simulate a pause or a crash."""
    for process in [psutil.Process(worker.pid), *psutil.Process(worker.pid).children()]:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)
    if signal_number == signal.SIGKILL:
        worker.wait()


def kill_slot(worker, process):
    """Kill the slot of `worker` that is an ancestor of `process`."""
    next(parent for parent in process.parents() if parent.ppid() == worker.pid).kill()
