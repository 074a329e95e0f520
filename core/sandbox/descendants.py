"""Listing a process's descendants repeatedly, without reading every process of the machine each time."""

import os
from contextlib import suppress

import psutil


class DescendantTracker:
    """Valid where an orphan is adopted within the tree, as in a PID namespace. Each call reads only the new pids."""

    def __init__(self) -> None:
        self._known_names: set[str] = set()
        self._members: dict[int, psutil.Process] = {}
        self._last_pid = b""

    def list_descendants(self, root: psutil.Process) -> list[psutil.Process]:
        if not psutil.LINUX:
            return root.children(recursive=True)
        with open("/proc/loadavg", "rb", buffering=0) as file:
            last_pid = file.read(128).split()[-1]
        # A container's /proc may be emulated, and report a constant.
        if last_pid != self._last_pid or last_pid == b"0" or not self._members:
            self._last_pid = last_pid
            self._add_new_processes(root.pid)
        self._members = {pid: process for pid, process in self._members.items() if os.path.exists(f"/proc/{pid}")}
        return list(self._members.values())

    def _add_new_processes(self, root_pid: int) -> None:
        names, children = set(os.listdir("/proc")), dict[int, list[int]]()
        for name in filter(str.isdigit, names - self._known_names):
            with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb", buffering=0) as file:
                children.setdefault(int(file.read(2048).rpartition(b") ")[2].split()[1]), []).append(int(name))
        self._known_names, parents = names, [root_pid, *self._members]
        while parents:
            for pid in children.pop(parents.pop(), []):
                with suppress(psutil.Error):
                    parents.append(pid)
                    self._members[pid] = psutil.Process(pid)
        # Its parent exited during the scan, so its next parent decides.
        self._known_names -= {
            str(pid)
            for parent, pids in children.items()
            if parent and not os.path.exists(f"/proc/{parent}")
            for pid in pids
        }
