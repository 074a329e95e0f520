"""The checker: a persistent child process that runs checks under CPU and memory limits.

A parser can loop, exhaust memory or crash on a file that the agent wrote, so checks never run in a slot's process.
"""

import math
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from multiprocessing.connection import Connection

import psutil

from evalfleet.durations import format_duration
from evalfleet.errors import HarnessError
from evalfleet.graders.files.contents import UnreadableError
from evalfleet.processes import ChildProcess, start_process
from evalfleet.records.verdict import Verdict

_MAX_CHECK_BYTES = 2 << 30
_MAX_IDLE_BYTES = 512 << 20
_PARENT_POLL_SECONDS = 0.5
_TOO_LARGE = "the files are too large or too deeply nested to check"


class _Checker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: ChildProcess | None = None

    def send_request(self, request: object, timeout: float, check_stop: Callable[[], None]) -> Verdict | str | int:
        """Return the verdict, an error message, or the exit code of a process that sent neither."""
        with self._lock:
            process, self._process = self._process, None
            if process and process.connection.poll():  # it died while idle
                process.kill()
                process = None
            process = process or start_process(partial(_serve_requests, os.getpid()))
            reply: Verdict | str | None = None
            try:
                deadline = time.monotonic() + timeout
                with suppress(EOFError, ConnectionError, psutil.Error):
                    process.connection.send(request)
                    while not process.connection.poll(0.1) and time.monotonic() < deadline:
                        check_stop()
                    reply = process.connection.recv() if process.connection.poll() else None
                    if reply is not None and psutil.Process(process.pid).memory_info().rss < _MAX_IDLE_BYTES:
                        self._process = process
            finally:
                exit_code = 0 if self._process else process.kill()
            return exit_code if reply is None else reply


@cache
def _get_checker(owner_pid: int) -> _Checker:
    """Keyed by `owner_pid`, so that a forked process does not share its parent's checker."""
    return _Checker()


def run_check[Argument](
    check: Callable[[Argument], Verdict], argument: Argument, cpu_seconds: float, check_stop: Callable[[], None]
) -> Verdict:
    """Return `check(argument)`, or a fail if it exceeds a limit or crashes. Both must be picklable.

    The limit is on CPU time, so that load changes no verdict. Unpickling does not count towards it.
    """
    reply = _get_checker(os.getpid()).send_request((check, argument, cpu_seconds), 60 + 20 * cpu_seconds, check_stop)
    if isinstance(reply, Verdict):
        return reply
    if isinstance(reply, str):
        raise HarnessError(reply)
    if -reply == signal.SIGPROF:
        return Verdict(False, f"timed out after {format_duration(cpu_seconds)}")
    if -reply in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS):
        return Verdict(False, _TOO_LARGE)
    raise HarnessError(f"the checker process ended without a verdict (exit code {reply})", temporary=True)


def _serve_requests(parent_pid: int, connection: Connection) -> None:
    # A forked child inherits locks and sandbox pipes. dup2 releases them but keeps their numbers reserved.
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in {*map(int, os.listdir("/dev/fd"))} - {2, connection.fileno()}:
        os.dup2(null, descriptor)
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, lambda *_: os.getppid() == parent_pid or os._exit(1))
    signal.setitimer(signal.ITIMER_REAL, _PARENT_POLL_SECONDS, _PARENT_POLL_SECONDS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.setrecursionlimit(10_000)
    with suppress(EOFError, ConnectionError):
        while connection.poll(None):
            connection.send(_handle_request(connection))


def _handle_request(connection: Connection) -> Verdict | str:
    memory_limits = resource.getrlimit(resource.RLIMIT_AS)
    try:
        check, argument, cpu_seconds = connection.recv()
        max_bytes = psutil.Process().memory_info().vms + _MAX_CHECK_BYTES
        with suppress(ValueError, OSError):  # the hard limit is already lower
            resource.setrlimit(resource.RLIMIT_AS, (max_bytes, memory_limits[1]))
        signal.setitimer(signal.ITIMER_PROF, math.ceil(cpu_seconds))
        verdict: Verdict = check(argument)
        return verdict
    except UnreadableError as error:
        return Verdict(False, str(error))
    except RecursionError, MemoryError:
        return Verdict(False, _TOO_LARGE)
    except Exception as error:  # after an EOFError, sending this fails and ends the process
        return str(error) if isinstance(error, HarnessError) else f"{type(error).__name__}: {error}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_AS, memory_limits)
