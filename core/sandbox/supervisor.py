"""Supervision of one sandboxed command: its output, timeout and resource limits."""

import errno
import os
import select
import subprocess
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import IO, Protocol

import psutil

from evalfleet.durations import format_duration
from evalfleet.errors import HarnessError
from evalfleet.sandbox.base import Command, CommandResult, SandboxSpec
from evalfleet.sandbox.descendants import DescendantTracker
from evalfleet.sandbox.resources import ResourceMonitor
from evalfleet.settings import format_limit_error

ARGUMENT_TOO_LONG = "an argument is too long to run; pass {prompt_file}, not {prompt}"
# Output and an exit end a poll at once, so only a stop request waits for it.
_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.05, 0.5
# A longer gap between polls means that the worker was suspended, which does not count as the command's time.
_MAX_POLL_GAP_SECONDS = 2.0
_STDERR_HEAD_BYTES = 2000
_CHUNK_BYTES, _MAX_PIPE_BYTES = 1 << 16, 1 << 20


class Process(Protocol):
    pid: int
    stdout: IO[bytes] | None
    stderr: IO[bytes] | None

    def poll(self) -> int | None: ...

    def wait(self, timeout: float | None = None) -> int: ...


@dataclass(kw_only=True)
class ProcessControl[Started: Process]:
    kill_processes: Callable[[Started], None]
    """Returns once the processes that must not outlive the command have exited."""
    resolve_exit_code: Callable[[int, str], int] = lambda code, _: code
    """Returns the command's exit code, given the started process's and the head of its stderr."""
    list_processes: Callable[[psutil.Process], list[psutil.Process]] = field(
        default_factory=lambda: DescendantTracker().list_descendants
    )
    measure_tmpfs_bytes: Callable[[list[psutil.Process]], int] = lambda _: 0
    is_wrapper: bool = False
    """Whether the started process starts the command's session itself, and keeps the pipes open until it exits."""


@dataclass
class LaunchSpec(ProcessControl[subprocess.Popen[bytes]]):
    argv: list[str]
    env: dict[str, str]
    cwd: str = "/"
    executable: str | None = None
    pass_fds: tuple[int, ...] = ()
    start: Callable[[Callable[[], subprocess.Popen[bytes]]], subprocess.Popen[bytes]] = lambda spawn: spawn()


def supervise_command(launch: LaunchSpec, command: Command, spec: SandboxSpec) -> CommandResult:
    return supervise_process(lambda: _start_process(launch, command), launch, command, spec)


def supervise_process[Started: Process](
    start: Callable[[], AbstractContextManager[Started]],
    launch: ProcessControl[Started],
    command: Command,
    spec: SandboxSpec,
) -> CommandResult:
    def list_processes() -> list[psutil.Process]:
        return launch.list_processes(psutil.Process(process.pid))

    def wait_for_exit() -> CommandResult:
        elapsed, previous_time = 0.0, time.monotonic()
        while True:
            if output.is_open:
                is_idle = monitor.is_idle and elapsed + _IDLE_POLL_SECONDS < command.timeout
                output.forward_output(_IDLE_POLL_SECONDS if is_idle else _POLL_SECONDS)
            else:  # as after `exec >/dev/null 2>&1`
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
            now = time.monotonic()
            elapsed, previous_time = elapsed + min(now - previous_time, _MAX_POLL_GAP_SECONDS), now
            interceptor = command.network and command.network.interceptor
            seconds = max(0, elapsed - monitor.contention_seconds - (interceptor.wait_seconds if interceptor else 0))
            spec.check_stop()  # before accepting an exit: a suspended worker did not enforce the timeout
            if (launch.is_wrapper and not output.is_open) or process.poll() is not None:
                reason = monitor.check_exit(elapsed)
                return (
                    CommandResult(None, "limit", seconds, reason)
                    if reason
                    else CommandResult(process.wait(), "exited", seconds)
                )
            if reason := spec.exceeded_limit or monitor.check_limits(elapsed, list_processes):
                return CommandResult(None, "limit", seconds, reason)
            if seconds > command.timeout:
                return CommandResult(None, "timeout", seconds, f"timed out after {format_duration(command.timeout)}")
            if output.max_stream_bytes > spec.limits.max_log:
                return CommandResult(None, "limit", seconds)
            if command.is_finished and command.is_finished():
                return CommandResult(None, "finished", seconds)

    spec.check_stop()
    monitor = ResourceMonitor(spec, launch.measure_tmpfs_bytes)
    with start() as process:
        output = _OutputReader(process, command)
        try:
            result = wait_for_exit()
        finally:
            launch.kill_processes(process)
        output.forward_buffered_output()
    if result.code is not None:
        result.code = launch.resolve_exit_code(result.code, output.stderr_head.decode(errors="replace").strip())
    if output.max_stream_bytes > spec.limits.max_log:
        return CommandResult(None, "limit", result.seconds, format_limit_error("its output", spec.limits, "max_log"))
    return result


def _start_process(launch: LaunchSpec, command: Command) -> subprocess.Popen[bytes]:
    with command.stdin.open("rb") if command.stdin else nullcontext(subprocess.DEVNULL) as stdin:

        def spawn() -> subprocess.Popen[bytes]:
            return subprocess.Popen(
                launch.argv,
                executable=launch.executable,
                bufsize=0,
                cwd=launch.cwd,
                env=launch.env,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE if command.stderr else subprocess.STDOUT,
                process_group=0 if launch.is_wrapper else None,
                start_new_session=not launch.is_wrapper,
                pass_fds=launch.pass_fds,
            )

        try:
            return launch.start(spawn)
        except OSError as error:
            if error.errno == errno.E2BIG:
                raise HarnessError(ARGUMENT_TOO_LONG) from None
            raise


class _OutputReader:
    """Reads from pipes, since a command could truncate or rewrite a file that it holds open."""

    def __init__(self, process: Process, command: Command) -> None:
        pipes = [(process.stdout, command.stdout), (process.stderr, command.stderr)]
        self._sinks = {pipe.fileno(): sink for pipe, sink in pipes if pipe and sink}
        self._sizes = dict.fromkeys(self._sinks, 0)
        self._stderr_fd = list(self._sinks)[-1]
        self._poller = select.poll()
        for descriptor in self._sinks:
            self._poller.register(descriptor, select.POLLIN)
        self.stderr_head = b""

    @property
    def is_open(self) -> bool:
        return bool(self._sinks)

    @property
    def max_stream_bytes(self) -> int:
        return max(self._sizes.values())

    def forward_buffered_output(self) -> None:
        """Forward at most what a pipe can hold, since a background process may keep writing."""
        for _ in range(_MAX_PIPE_BYTES // _CHUNK_BYTES):
            if not self.forward_output(0):
                return

    def forward_output(self, timeout: float) -> bool:
        ready = self._poller.poll(timeout * 1000) if self._sinks else []
        for descriptor, _ in ready:
            chunk = os.read(descriptor, _CHUNK_BYTES)
            if not chunk:
                self._poller.unregister(descriptor)
                del self._sinks[descriptor]
                continue
            if descriptor == self._stderr_fd and len(self.stderr_head) < _STDERR_HEAD_BYTES:
                self.stderr_head += chunk[:_STDERR_HEAD_BYTES]
            self._sizes[descriptor] += len(chunk)
            self._sinks[descriptor](chunk)
        return bool(ready)
