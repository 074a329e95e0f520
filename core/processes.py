"""Running a function in a child process, safely from any thread and on any platform.

`multiprocessing`'s `spawn` and `forkserver` methods import the caller's `__main__` again, which would repeat an
unguarded script that calls the API.
"""

import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe

_BOOTSTRAP = (
    "import os, sys; from multiprocessing.connection import Connection; os.set_inheritable(int(sys.argv[1]), False); "
    "parent = Connection(int(sys.argv[1])); sys.path[:] = parent.recv(); parent.recv()(parent)"
)


@dataclass
class ChildProcess:
    pid: int
    connection: Connection
    _popen: subprocess.Popen[bytes] | None = None

    def wait(self) -> int:
        """Return the exit code, which is negative for a signal. Call it once."""
        exit_code = self._popen.wait() if self._popen else os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        self.connection.close()
        return exit_code

    def kill(self) -> int:
        os.kill(self.pid, signal.SIGKILL)
        return self.wait()


def can_fork() -> bool:
    """Forking is unsafe on macOS, whose system libraries start threads, and in any process that has threads."""
    return sys.platform == "linux" and len(os.listdir("/proc/self/task")) == 1


def start_process(function: Callable[[Connection], object]) -> ChildProcess:
    """Call `function`, which must be picklable, in a child. Its argument is the other end of `connection`."""
    parent_end, child_end = Pipe()
    with child_end:
        if not can_fork():
            argv = [sys.executable, "-P", "-c", _BOOTSTRAP, str(child_end.fileno())]
            # In a process group of its own, so that Ctrl-C cannot end it before it has installed its handlers.
            popen = subprocess.Popen(argv, stdin=subprocess.DEVNULL, pass_fds=[child_end.fileno()], process_group=0)
        elif pid := os.fork():
            return ChildProcess(pid, parent_end)
        else:
            try:
                parent_end.close()
                function(child_end)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
    parent_end.send(sys.path)
    parent_end.send(function)
    return ChildProcess(popen.pid, parent_end, popen)


def run_probe(probe: Callable[[Connection], object], *, killed_message: str) -> str | None:
    """Return the error message or None that `probe` sends from a child, or `killed_message` if it sends nothing."""
    child = start_process(probe)
    message: str | None = killed_message
    with suppress(EOFError):
        message = child.connection.recv()
    child.wait()
    return message
