"""Monitoring of a command's resources: its limits, CPU contention, and exhaustion of memory or disk on the machine."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from evalfleet.errors import MachineError
from evalfleet.filesystem.scratch import describe_full_disk
from evalfleet.filesystem.trees import measure_disk_usage
from evalfleet.sandbox.base import SandboxSpec
from evalfleet.settings import format_limit_error

# A live agent mostly waits for its model, and a worker may have a hundred of them.
_SAMPLE_INTERVAL_SECONDS, _IDLE_SAMPLE_INTERVAL_SECONDS, _IDLE_AFTER_SECONDS = 0.25, 1.0, 2.0
# Bounds the extension of a timeout, even for a command that lowers its own priority.
_MIN_SPEED = 0.02
# The counter increases before the victim has released its memory and exited.
_VICTIM_EXIT_SECONDS = 1.0
_CHILD_PAGE_FAULTS_FIELD = 8


class ResourceMonitor:
    """Samples usage instead of setting rlimits: root ignores those, and Go and Node reserve far more than they use."""

    def __init__(self, spec: SandboxSpec, measure_tmpfs_bytes: Callable[[list[psutil.Process]], int]) -> None:
        self._spec, self._measure_tmpfs_bytes = spec, measure_tmpfs_bytes
        self._contention, self._oom = _ContentionMeter(), _OomDetector()
        self._sampled_at = self._next_disk_check_at = self._disk_check_interval = 0.0
        self._tmpfs_bytes, self._active_at = 0, 0.0
        self._scored_pids: set[int] = set()
        self.contention_seconds = 0.0
        """The part of the elapsed time that the command lost to other processes."""

    @property
    def is_idle(self) -> bool:
        """Whether recent samples found no runnable thread and no new process."""
        return self._sampled_at >= self._active_at + _IDLE_AFTER_SECONDS

    def check_limits(self, seconds: float, list_processes: Callable[[], list[psutil.Process]]) -> str | None:
        """Return the limit that the command has exceeded after `seconds`, if any."""
        is_due = seconds >= self._sampled_at + (
            _IDLE_SAMPLE_INTERVAL_SECONDS if self.is_idle else _SAMPLE_INTERVAL_SECONDS
        )
        return self._check_free_space(seconds) or (self._sample_usage(seconds, list_processes()) if is_due else None)

    def check_exit(self, seconds: float) -> str | None:
        """Like `check_limits`, once the command has exited."""
        self._check_oom(None, seconds)
        return self._check_free_space(seconds)

    def _check_free_space(self, seconds: float) -> str | None:
        if not (message := describe_full_disk(self._spec.scratch)):
            return None
        if exceeded := self._check_disk_limit():
            return exceeded
        raise MachineError(message, seconds)

    def _check_oom(self, pids: list[int] | None, seconds: float) -> None:
        if self._oom.detect_kill(pids):
            message = "the machine ran out of memory, and the kernel killed a process that was within its limit"
            raise MachineError(f"{message}; lower -j or --slots, or add memory", seconds)

    def _check_disk_limit(self) -> str | None:
        limits = self._spec.limits
        used_bytes = measure_disk_usage(self._spec.scratch) - self._spec.base_bytes + self._tmpfs_bytes
        return format_limit_error("its disk use", limits, "max_disk") if used_bytes > limits.max_disk else None

    def _sample_usage(self, seconds: float, processes: list[psutil.Process]) -> str | None:
        interval, self._sampled_at, limits = seconds - self._sampled_at, seconds, self._spec.limits
        pids = [process.pid for process in processes]
        self.contention_seconds += interval * (1 - self._contention.measure_speed(pids))
        if self._contention.has_runnable_thread or not self._scored_pids.issuperset(pids):
            self._active_at, self._scored_pids = seconds, set(pids)
            _raise_oom_scores(processes)
        if len(processes) > limits.max_processes:
            return format_limit_error("its number of processes", limits, "max_processes")
        self._tmpfs_bytes = self._measure_tmpfs_bytes(processes)
        # RSS counts shared pages once per process, so the slower PSS must confirm it.
        if all(_measure_memory(processes, exact) + self._tmpfs_bytes > limits.max_memory for exact in (False, True)):
            return format_limit_error("its memory", limits, "max_memory")
        self._check_oom(pids, seconds)
        # While the command is idle, the disk is measured a hundredth as often.
        if seconds < self._next_disk_check_at + (100 * self._disk_check_interval if self.is_idle else 0):
            return None
        start_time = time.monotonic()
        exceeded = self._check_disk_limit()
        self._disk_check_interval = 20 * (time.monotonic() - start_time)
        self._next_disk_check_at = seconds + self._disk_check_interval
        return exceeded


def _measure_memory(processes: list[psutil.Process], exact: bool) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss if exact and psutil.LINUX else process.memory_info().rss
    return total


def _raise_oom_scores(processes: list[psutil.Process]) -> None:
    """Make the out-of-memory killer choose the command before its worker."""
    for process in processes:
        with suppress(OSError):
            Path(f"/proc/{process.pid}/oom_score_adj").write_text("1000")


class _ContentionMeter:
    """Samples the kernel's run and run-queue times of a command's runnable threads. Linux only."""

    def __init__(self) -> None:
        self._thread_times: dict[str, tuple[int, int]] = {}
        self._speed = 1.0

    @property
    def has_runnable_thread(self) -> bool:
        return bool(self._thread_times)

    def measure_speed(self, pids: Iterable[int]) -> float:
        """Return the command's speed as a fraction of its speed on an otherwise idle machine."""
        previous, self._thread_times = self._thread_times, dict(_read_runnable_threads(pids))
        if not self._thread_times:  # it is waiting for something other than a CPU
            return 1
        shares = []
        for thread, (run_ns, wait_ns) in self._thread_times.items():
            previous_run_ns, previous_wait_ns = previous.get(thread, (0, 0))
            if total_ns := run_ns - previous_run_ns + wait_ns - previous_wait_ns:
                shares.append((run_ns - previous_run_ns) / total_ns)
            elif thread in previous:  # a wait is recorded only when it ends
                shares.append(0)
        if shares:
            # The command's own threads compete with each other on an idle machine too.
            idle_share = min(1, (os.process_cpu_count() or 1) / len(self._thread_times))
            self._speed = max(_MIN_SPEED, min(1, sum(shares) / len(shares) / idle_share))
        return self._speed


def _read_stat_fields(directory: str) -> list[bytes]:
    """Return the fields of a /proc `stat` file that follow the command name. The first is the state."""
    with open(f"{directory}/stat", "rb", buffering=0) as file:
        return file.read(2048).rpartition(b") ")[2].split()


def _read_runnable_threads(pids: Iterable[int]) -> Iterator[tuple[str, tuple[int, int]]]:
    for pid in pids:
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                directory = f"/proc/{pid}/task/{thread}"
                if _read_stat_fields(directory)[:1] == [b"R"]:
                    with open(f"{directory}/schedstat", "rb", buffering=0) as file:
                        run_ns, wait_ns, _ = map(int, file.read(128).split())
                    yield thread, (run_ns, wait_ns)


class _OomDetector:
    """The kernel counts kills without naming the victim, so one is attributed to each command that lost a process."""

    def __init__(self) -> None:
        self._kill_count = _read_kill_count()
        self._attribute_until = 0.0
        self._child_page_faults: dict[int, int] = {}

    def detect_kill(self, pids: Iterable[int] | None) -> bool:
        """`pids` are the command's processes, or None once it has exited."""
        previous_count, self._kill_count = self._kill_count, _read_kill_count()
        if self._kill_count > previous_count:
            self._attribute_until = time.monotonic() + _VICTIM_EXIT_SECONDS
        lost_process = pids is None or self._has_lost_process(pids)
        return lost_process and time.monotonic() < self._attribute_until

    def _has_lost_process(self, pids: Iterable[int]) -> bool:
        """A child that lived between two samples shows only in the page faults that its parent inherits."""
        previous, self._child_page_faults = self._child_page_faults, {}
        for pid in pids:
            with suppress(OSError, IndexError):
                if (fields := _read_stat_fields(f"/proc/{pid}"))[0] != b"Z":
                    self._child_page_faults[pid] = int(fields[_CHILD_PAGE_FAULTS_FIELD])
        return self._child_page_faults != dict.fromkeys(self._child_page_faults, 0) | previous


@cache
def _find_counter_file(pid: int) -> str | None:
    """Prefer the counter of this process's cgroup, which excludes other containers."""
    candidates = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:
                candidates.append(f"/sys/fs/cgroup{path}/memory.events")
            elif "memory" in controllers.split(","):
                candidates.append(f"/sys/fs/cgroup/memory{path}/memory.oom_control")
    return next((path for path in [*candidates, "/proc/vmstat"] if os.access(path, os.R_OK)), None)


def _read_kill_count() -> int:
    if path := _find_counter_file(os.getpid()):
        with suppress(OSError, IndexError), open(path, "rb", buffering=0) as file:
            return int(file.read().partition(b"\noom_kill ")[2].split(maxsplit=1)[0])
    return 0
