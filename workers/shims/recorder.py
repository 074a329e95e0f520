"""The writer of cli.log. It runs outside the sandbox and reads each shim process's details from the kernel."""

import os
import select
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

import psutil

from evalfleet.records.base import get_utc_now
from evalfleet.records.cli_log import ShimCall
from evalfleet.sandbox.base import ImageSandbox, Sandbox
from evalfleet.settings import format_limit_error

WAKE_PIPE, BLOCK_PIPE, WAIT_DIRECTORY = ".calls", ".block", ".wait"
# The maximum delay of a call whose wake-up byte is lost, as when the agent reads from the pipe.
_FULL_SCAN_SECONDS = 0.25
INTERPRETER = "/bin/sh"
# On macOS, /bin/sh executes one of the others.
_INTERPRETER_FILES = [INTERPRETER] if psutil.LINUX else [INTERPRETER, "/bin/bash", "/bin/dash", "/bin/zsh"]


@dataclass(frozen=True)
class Invocation:
    """One execution of a shim. Processes compare by pid and start time; `exec` can run several shims in one."""

    process: psutil.Process
    tool: str
    args: tuple[str, ...]


class ShimProcesses:
    def __init__(
        self, directory: Path, sandbox_directory: str, tools: list[str], image_shell: os.stat_result | None = None
    ) -> None:
        """`directory` holds the shims on the host, and is visible to the agent at `sandbox_directory`."""
        self._wait_directory = (directory / WAIT_DIRECTORY).stat()
        self._shims = {f"{sandbox_directory}/{tool}": (directory / tool).stat() for tool in tools}
        host_shells = [os.stat(path) for path in _INTERPRETER_FILES if os.path.exists(path)]
        self._interpreters = [image_shell] if image_shell else host_shells

    def find_waiters(self) -> Iterator[psutil.Process]:
        """Yield this trial's waiters, highest pid first, since a waiter is usually the newest process."""
        for pid in reversed(psutil.pids()):
            try:
                link = f"/proc/{pid}/cwd"
                cwd = os.readlink(link) if psutil.LINUX else psutil.Process(pid).cwd()
                # The name is compared first: `stat` can block on another process's network file system.
                if cwd.endswith(WAIT_DIRECTORY):
                    process = psutil.Process(pid)
                    if os.path.samestat(os.stat(link if psutil.LINUX else cwd), self._wait_directory):
                        yield process
            except OSError, psutil.Error:
                continue

    def verify_invocation(self, process: psutil.Process) -> Invocation | None:
        """Return None unless `process` is INTERPRETER executing one of the shims by its canonical path.

        The agent could retarget a relative path or a symlink after the interpreter has opened it.
        """
        match process.cmdline():
            case [name, script, *args] if script in self._shims and os.path.basename(name) == "sh" and name[0] != "-":
                executable = os.stat(f"/proc/{process.pid}/exe" if psutil.LINUX else process.exe())
                script_file = os.stat(f"/proc/{process.pid}/root{script}" if psutil.LINUX else script)
                is_interpreter = any(os.path.samestat(executable, known) for known in self._interpreters)
                if is_interpreter and os.path.samestat(script_file, self._shims[script]):
                    return Invocation(process, os.path.basename(script), tuple(args))
        return None


def walk_ancestry(process: psutil.Process) -> Iterator[psutil.Process]:
    """Yield `process` and its ancestors below the worker, stopping at one that has exited."""
    with suppress(psutil.Error):
        yield process
        while (pid := process.ppid()) not in (0, 1, os.getpid()):
            yield (process := psutil.Process(pid))


def _escape_bytes(text: str) -> str:
    return os.fsencode(text).decode(errors="backslashreplace")


class _CallRecorder:
    def __init__(self, log: IO[bytes], processes: ShimProcesses, agent: str) -> None:
        self._log_file, self._processes, self._agent = log, processes, agent
        self._recorded: set[Invocation] = set()
        self._released: deque[psutil.Process] = deque(maxlen=64)
        self._callers: dict[psutil.Process, tuple[int, str]] = {}
        """The number and name of each process's latest call."""

    def acknowledge_calls(self, max_count: int | None) -> None:
        """Record and release up to `max_count` waiting shims; all of them if it is None."""
        # A waiter that was killed but has not exited yet must not count towards `max_count`.
        waiters = (waiter for waiter in self._processes.find_waiters() if waiter not in self._released)
        for waiter in islice(waiters, max_count):
            try:
                call = self._observe_call(psutil.Process(waiter.ppid()))
            except OSError, psutil.Error:
                call = None  # the shim was killed before it could execute the program
            if call:
                self._log_file.write(call.encode())
            with suppress(psutil.Error):
                waiter.kill()
            self._released.append(waiter)

    def _observe_call(self, process: psutil.Process) -> ShimCall | None:
        invocation = self._processes.verify_invocation(process)
        if invocation is None or invocation in self._recorded:
            return None
        args = list(map(_escape_bytes, invocation.args))
        if not self._recorded and any(arg.endswith(f"/{self._agent}") for arg in args[:2]):
            return None  # the agent's own `#!/usr/bin/env node`, which would be the caller of all that follows
        call = ShimCall(
            len(self._recorded) + 1, get_utc_now().isoformat(), invocation.tool, args, _escape_bytes(process.cwd())
        )
        with suppress(psutil.Error):
            parent = psutil.Process(process.ppid())
            call.parent = f"{parent.pid} {_escape_bytes(parent.name())}"
        # The process itself comes first: a shimmed program may have replaced itself with this one.
        if caller := next(filter(None, map(self._callers.get, walk_ancestry(process))), None):
            call.under, call.caller = caller
        self._recorded.add(invocation)
        self._callers[process] = call.number, " ".join([call.tool, *args[:1]])[:80]
        return call


@contextmanager
def record_calls(
    directory: Path, sandbox_directory: str, log: Path, *, tools: list[str], agent: str, sandbox: Sandbox
) -> Iterator[None]:
    """Write to `log` each call of the shims in `directory`. `agent` is the name of the agent's program."""
    spec, image_shell = sandbox.spec, sandbox.stat_path(INTERPRETER) if isinstance(sandbox, ImageSandbox) else None
    (directory / WAIT_DIRECTORY).mkdir(0o100)
    os.mkfifo(directory / BLOCK_PIPE, 0o400)
    os.mkfifo(pipe := directory / WAKE_PIPE, 0o600)
    with ExitStack() as stack:
        reader = stack.enter_context(open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0))
        # While this end is open, the reader sees no end of file between calls.
        writer = pipe.open("wb")
        pipe.chmod(0o200)
        file = stack.enter_context(log.open("wb"))
        recorder = _CallRecorder(file, ShimProcesses(directory, sandbox_directory, tools, image_shell), agent)

        def serve_calls() -> None:
            poller, next_full_scan = select.poll(), 0.0
            poller.register(reader, select.POLLIN)
            try:
                while not writer.closed:
                    poller.poll(_FULL_SCAN_SECONDS * 1000)
                    max_count: int | None = len(reader.read(1 << 16) or b"")
                    if time.monotonic() >= next_full_scan:
                        max_count, next_full_scan = None, time.monotonic() + _FULL_SCAN_SECONDS
                    recorder.acknowledge_calls(max_count)
                    if file.tell() > spec.limits.max_log:
                        spec.exceeded_limit = format_limit_error("its cli.log", spec.limits, "max_log")
            except OSError as error:
                spec.exceeded_limit = str(error)  # or the shims would wait until the agent's timeout
                raise

        future = stack.enter_context(ThreadPoolExecutor(1)).submit(serve_calls)
        with writer:
            yield
        future.result()
