"""--cmd: a program that reads a row's input on stdin and writes the output to stdout."""

import asyncio
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import cast

import psutil

from evalfleet.durations import format_duration
from evalfleet.errors import HarnessError, StoppedError
from evalfleet.llm.errors import CallError
from evalfleet.masking import Masker
from evalfleet.records.plan import OnExit, Plan, Subject
from evalfleet.rows.batch import Row
from evalfleet.rows.journal import Output
from evalfleet.sandbox.base import Command, CommandResult, TruncatingBuffer
from evalfleet.workers.rows.calls import CallExecutor
lazy from evalfleet.network.access import NetworkAccess
lazy from evalfleet.records.task import Task
lazy from evalfleet.workers.runtime.context import JobContext
lazy from evalfleet.workers.runtime.machine import Machine

# A shell's exit codes for a program that is not executable or not found.
_LAUNCH_FAILURE_CODES = (126, 127)
_PIPE_DRAIN_SECONDS = 1.0
_SECRET_SUFFIXES = ("_KEY", "_TOKEN", "_SECRET", "_PASSWORD")
# Includes keep their relative paths, so starting in their directory makes a local command line work unchanged.
_CHDIR_PREFIX = ["/bin/sh", "-c", 'cd "${INCLUDE:-.}" && exec "$@"', "sh"]


class OutputCapture:
    def __init__(self, max_bytes: int, masker: Masker) -> None:
        self._max_bytes, self._masker, self._stdout, self.stderr = max_bytes, masker, bytearray(), TruncatingBuffer()

    def append_stdout(self, chunk: bytes) -> None:
        if not self.is_full():
            self._stdout += chunk

    def is_full(self) -> bool:
        return len(self._stdout) > self._max_bytes

    def to_output(self, result: CommandResult, on_exit: OnExit) -> Output:
        """Raise `CallError` for exit 126 or 127 and, if `on_exit` is "error", for a kill or any non-zero exit."""
        last_stderr_line = self._masker.mask_text(str(self.stderr)).rpartition("\n")[2][:300]
        if result.code in _LAUNCH_FAILURE_CODES:
            raise CallError("row", f"--cmd could not run a program (exit {result.code}): {last_stderr_line}")
        text = self._masker.mask_bytes(bytes(self._stdout)).decode(errors="replace")
        output = Output(text, seconds=round(result.seconds, 3))
        if self.is_full():
            output.text, output.ending = "", "limit"
        elif result.termination != "exited":
            output.ending, output.detail = result.termination, result.reason
        elif result.code:
            output.ending, output.detail = "exit_code", f"exit {result.code}: {last_stderr_line}".rstrip(": ")
        if output.ending not in ("finished", "limit") and on_exit == "error":
            raise CallError("row", f"--cmd gave no answer (see --on-exit): {output.detail}")
        return output


class _CaptureProtocol(asyncio.SubprocessProtocol):
    def __init__(self, capture: OutputCapture) -> None:
        self._capture, self.done, self.closed = capture, asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        (self._capture.append_stdout if fd == 1 else self._capture.stderr)(data)
        if self._capture.is_full():
            self.done.set()

    def process_exited(self) -> None:
        self.done.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


class LocalProgram:
    """Runs the program unsandboxed, in the user's directory and environment."""

    def __init__(self, executor: CallExecutor, subject: Subject, max_bytes: int) -> None:
        self._executor, self._argv, self._cwd, self._max_bytes = executor, subject.argv or [], subject.cwd, max_bytes
        self._on_exit = subject.on_exit
        self._masker = Masker({name: value for name, value in os.environ.items() if name.endswith(_SECRET_SUFFIXES)})

    async def produce_output(self, row: Row) -> Output:
        return await self._executor.execute("--cmd", partial(self._run_program, row), apply_timeout=False)

    async def _run_program(self, row: Row) -> Output:
        capture, start_time = OutputCapture(self._max_bytes, self._masker), time.monotonic()
        try:
            process, protocol = await asyncio.get_running_loop().subprocess_exec(
                lambda: _CaptureProtocol(capture), *self._argv, cwd=self._cwd, start_new_session=True
            )
        except OSError as error:
            is_permanent = isinstance(error, FileNotFoundError | PermissionError | NotADirectoryError)
            raise CallError("run" if is_permanent else "temporary", f"--cmd cannot be started: {error}.") from None
        try:
            stdin = cast(asyncio.WriteTransport, process.get_pipe_transport(0))
            stdin.write(row.input.encode())
            stdin.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(protocol.done.wait(), self._executor.timeout)
            code, seconds = process.get_returncode(), time.monotonic() - start_time
        finally:
            _kill_process_tree(process)
            with suppress(TimeoutError):
                await asyncio.wait_for(protocol.closed.wait(), _PIPE_DRAIN_SECONDS)
            process.close()
        if code is None:
            reason = f"timed out after {format_duration(self._executor.timeout)}"
            return capture.to_output(CommandResult(None, "timeout", seconds, reason), self._on_exit)
        return capture.to_output(CommandResult(code if code >= 0 else 128 - code, "exited", seconds), self._on_exit)


def _kill_process_tree(process: asyncio.SubprocessTransport) -> None:
    """Kill the process group and, if `process` is still running, its descendants outside the group."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.get_pid(), signal.SIGSTOP)  # so that none leaves the group after the listing
    with suppress(psutil.Error):
        for child in psutil.Process(process.get_pid()).children(True) if process.get_returncode() is None else ():
            with suppress(psutil.Error):
                child.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.get_pid(), signal.SIGKILL)


class SandboxedProgram:
    """Runs the uploaded program on a fleet worker, in a new sandbox for each row."""

    def __init__(self, executor: CallExecutor, machine: Machine, plan: Plan, subject: Subject) -> None:
        self._executor, self._machine, self._plan, self._subject = executor, machine, plan, subject
        self._threads, self._is_closed = ThreadPoolExecutor(plan.rows_plan.in_flight), False

    def close(self) -> None:
        self._is_closed = True
        self._threads.shutdown()

    def _check_stop(self) -> None:
        if self._is_closed:
            raise StoppedError

    async def produce_output(self, row: Row) -> Output:
        run = partial(asyncio.get_running_loop().run_in_executor, self._threads, self._run_program, row)
        return await self._executor.execute("--cmd", run, apply_timeout=False)

    def _run_program(self, row: Row) -> Output:
        context, options = JobContext(self._machine, self._plan, self._check_stop), self._plan.options
        passed_env = {name: os.environ[name] for name in options.pass_env}
        capture = OutputCapture(self._plan.limits.max_row, Masker(passed_env))
        try:
            with (
                context.cleanup,
                self._machine.backend.acquire_trial_lock(self._check_stop),
                context.open_sandbox(Task(directory=""), None) as sandbox,
            ):
                sandbox.env |= passed_env
                include = sandbox.env.get("INCLUDE", "")
                argv = [*_CHDIR_PREFIX, *(arg.replace("{include}", include) for arg in options.agent_cmd or [])]
                command = Command(argv, self._executor.timeout, capture.append_stdout, capture.stderr)
                command.stdin, command.is_finished = context.create_scratch_directory() / "input", capture.is_full
                command.stdin.write_bytes(row.input.encode())
                if (hosts := self._subject.allow_hosts) or options.allow_net:
                    command.network = NetworkAccess(hosts, allow_public=options.allow_net)
                return capture.to_output(sandbox.run(command), self._subject.on_exit)
        except (HarnessError, OSError) as error:
            is_temporary = isinstance(error, OSError) or error.temporary
            raise CallError("temporary" if is_temporary else "row", str(error)) from None
