"""The child processes that run jobs: their number and their initialization."""

import gc
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from evalfleet.sandbox.base import SandboxBackend

_ORPHANED_SIGNAL = signal.SIGURG
# Far lower than the CLI's threshold, so that garbage does not accumulate across jobs.
_GC_THRESHOLD = 2000
# An agent's CLI, and a build or a test run.
_BYTES_PER_SLOT = 1536 << 20
# More would exceed the rate limits of most accounts.
_MAX_DEFAULT_SLOTS = 32
_CGROUP_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def initialize_child(parent_pid: int, backend: SandboxBackend) -> None:
    """Ignore termination signals, and kill this process and its descendants if `parent_pid` exits."""
    gc.set_threshold(_GC_THRESHOLD)
    # A handler, since an ignored signal would stay ignored in every sandbox.
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: None)
    if psutil.LINUX:  # a waking process then preempts no other, which saves many context switches
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    backend.initialize_process()

    signal.signal(_ORPHANED_SIGNAL, _kill_process_tree)
    threading.Thread(target=_watch_parent, args=(parent_pid,), daemon=True).start()


def _watch_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    # Kill from the job's thread, which could otherwise see a grader die and commit that as a fail.
    signal.pthread_kill(threading.main_thread().ident or 0, _ORPHANED_SIGNAL)
    time.sleep(5)
    _kill_process_tree()


def _kill_process_tree(*_: object) -> None:
    try:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                process.kill()
    finally:
        os._exit(1)


def choose_slot_count() -> int:
    """Return how many live agents this machine can hold. They mostly wait, so memory is the limit and not the CPUs."""
    available_bytes = psutil.virtual_memory().available
    for path in _CGROUP_MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            available_bytes = min(available_bytes, int(Path(path).read_text()))
    return max(1, min(available_bytes // _BYTES_PER_SLOT, _MAX_DEFAULT_SLOTS))
