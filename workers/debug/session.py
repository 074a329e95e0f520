"""Running a user's command in a grader's sandbox. The sandbox gets pipes, never the user's terminal.

A slot process owns the sandbox, since an image needs namespaces that the caller's process must not enter. It sends a
`GraderView`, receives the descriptor of its input, sends its output, and ends with a result or an exception.
"""

import math
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path

from evalfleet.errors import HarnessError, StoppedError, StoreError, UsageError
from evalfleet.processes import start_process
from evalfleet.records.evidence import Evidence
from evalfleet.records.plan import Plan, Trial
from evalfleet.records.task import GraderSpec
from evalfleet.sandbox.base import Command, CommandResult, Sandbox
from evalfleet.workers.debug import terminal_relay
from evalfleet.workers.debug.grader_sandbox import GraderView, run_in_grader_sandbox
from evalfleet.workers.debug.streams import Streams, enter_raw_mode, open_input_pipe, write_all
from evalfleet.workers.runtime.children import initialize_child
from evalfleet.workers.runtime.context import JobContext
from evalfleet.workers.runtime.machine import Machine

_FALLBACK_TERMINAL = "xterm-256color"


@dataclass(frozen=True)
class SessionRequest:
    machine: Machine
    plan: Plan
    trial: Trial
    evidence: Evidence
    grader: GraderSpec | None
    argv: list[str]
    """Empty for a shell."""
    streams: Streams


def run_session(request: SessionRequest, on_start: Callable[[GraderView], object] | None) -> CommandResult:
    """Run the command with no timeout. If its streams are a terminal, it gets a pseudo-terminal."""
    streams = request.streams
    child = start_process(partial(_serve_session, request, os.getpid(), streams.is_terminal))
    with ExitStack() as stack:
        stack.callback(child.wait)
        stack.callback(child.connection.close)  # which stops the child
        while True:
            try:
                message = child.connection.recv()
            except EOFError:
                raise HarnessError("its process ended unexpectedly") from None
            match message:
                case GraderView():
                    if on_start:
                        on_start(message)
                    if streams.is_terminal:
                        stack.enter_context(enter_raw_mode(streams.stdin))
                    send_handle(child.connection, stack.enter_context(open_input_pipe(streams)), child.pid)
                case (int(descriptor), bytes(data)):
                    write_all(descriptor, data)
                case CommandResult():
                    return message
                case _:
                    raise message


def _serve_session(request: SessionRequest, parent_pid: int, is_terminal: bool, parent: Connection) -> None:
    def check_stop() -> None:
        if parent.poll():
            raise StoppedError

    def run_command(view: GraderView, sandbox: Sandbox, template: Command) -> CommandResult:
        argv = request.argv or ["bash" if sandbox.has_program("bash") else "sh"]
        if is_terminal:
            relay = sandbox.mount_path(Path(terminal_relay.__file__).resolve(), "/run/terminal.py")
            argv = [sandbox.mount_program(os.path.realpath(sys.executable)), "-I", "-S", relay, *argv]
            sandbox.env["TERM"] = os.environ.get("TERM") or _FALLBACK_TERMINAL
        parent.send(view)
        os.set_inheritable(input_descriptor := recv_handle(parent), False)
        command = replace(template, argv=argv, timeout=math.inf, is_finished=None)
        command.stdin = Path(f"/dev/fd/{input_descriptor}")
        command.stdout = lambda data: parent.send((request.streams.stdout, data))
        command.stderr = lambda data: parent.send((request.streams.stderr, data))
        return sandbox.run(command)

    initialize_child(parent_pid, request.machine.backend)
    context = JobContext(request.machine, request.plan, check_stop)
    with suppress(StoppedError, EOFError, ConnectionError):  # the parent has ended the session
        try:
            with request.machine.backend.acquire_trial_lock(check_stop), context.cleanup:
                result = run_in_grader_sandbox(context, request.trial, request.evidence, request.grader, run_command)
            parent.send(result)
        except (StoreError, UsageError, OSError) as error:
            parent.send(error)
        except HarnessError as error:  # a subclass may not be picklable
            parent.send(HarnessError(str(error)))
