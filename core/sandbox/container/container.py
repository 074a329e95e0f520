"""The worker's handles on its launcher, on a container's PID 1, and on a command in a container."""

import errno
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import psutil

from evalfleet.errors import HarnessError
from evalfleet.images.user_namespace import IDENTITY_MAP, write_id_maps
from evalfleet.sandbox import linux
from evalfleet.sandbox.base import Command
from evalfleet.sandbox.container.runtime.channel import Message, receive_message, send_message
from evalfleet.sandbox.container.seccomp import compile_filter
from evalfleet.sandbox.supervisor import ARGUMENT_TOO_LONG

# The package is registered by hand, since its `__init__` and site-packages would triple the launcher's size.
_BOOTSTRAP = (
    "import sys; package = sys.modules['evalfleet'] = type(sys)('evalfleet'); package.__path__ = sys.argv[2:]; "
    "from evalfleet.sandbox.container.runtime.launcher import main; main(int(sys.argv[1]))"
)
_REPLY_TIMEOUT_SECONDS = 120
_PAUSE_TIMEOUT_SECONDS = 2.0
_INACTIVE_STATES = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE


def _receive_reply(channel: socket.socket) -> tuple[Message, list[int]]:
    try:
        reply, descriptors = receive_message(channel)
    except (EOFError, OSError) as error:
        raise HarnessError(f"the sandbox was killed from outside ({error!r})", temporary=True) from None
    if "error" in reply:
        raise HarnessError(f"the sandbox failed: {reply['error']}", temporary=True)
    return reply, descriptors


def _create_channel() -> tuple[socket.socket, socket.socket]:
    worker_end, other_end = socket.socketpair()
    worker_end.settimeout(_REPLY_TIMEOUT_SECONDS)
    return worker_end, other_end


class _Launcher:
    """Started on first use, and again if it has been killed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def request_init(self, init_end: socket.socket) -> None:
        with self._lock:
            if not self._process or self._process.poll() is not None:
                self._start_process()
            send_message(self._channel, {}, [init_end.fileno()])

    def _start_process(self) -> None:
        settings = {"id_map": IDENTITY_MAP, "seccomp": compile_filter().hex()}
        self._channel, launcher_end = _create_channel()
        descriptor, null = launcher_end.fileno(), subprocess.DEVNULL
        argv = [
            sys.executable,
            "-IS",
            "-X",
            "utf8",
            "-c",
            _BOOTSTRAP,
            str(descriptor),
            *sys.modules["evalfleet"].__path__,
        ]
        with launcher_end:
            process = subprocess.Popen(
                argv, env={}, cwd="/", stdin=null, stdout=null, pass_fds=[descriptor], start_new_session=True
            )
        try:
            _receive_reply(self._channel)
            write_id_maps(process.pid)
            send_message(self._channel, settings)
            _receive_reply(self._channel)
        except BaseException:
            process.kill()
            process.wait()
            raise
        self._process = process


@cache
def _get_launcher(owner_pid: int) -> _Launcher:
    """Keyed by `owner_pid`, so that a forked process does not share its parent's launcher."""
    return _Launcher()


class Container:
    """A set of namespaces, which exist until `close`. Its methods are those of `runtime.init.Init`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._paused: list[psutil.Process] = []
        self._channel, init_end = _create_channel()
        with ExitStack() as on_error:
            on_error.callback(self._channel.close)
            with init_end:
                _get_launcher(os.getpid()).request_init(init_end)
            self.pid: int = _receive_reply(self._channel)[0]["pid"]
            self._pidfd = linux.open_pidfd(self.pid)
            on_error.pop_all()

    def call(self, method: str, *descriptors: int, **arguments: Any) -> tuple[Message, list[int]]:
        with self._lock:
            with suppress(ConnectionError):  # reported with the missing reply
                send_message(self._channel, {"method": method, **arguments}, descriptors)
            return _receive_reply(self._channel)

    def close(self) -> None:
        """Return once every process has exited, which the kernel ensures before it lets PID 1 exit."""
        with suppress(ProcessLookupError):
            linux.signal_pidfd(self._pidfd, signal.SIGKILL)
        _wait_until_readable(self._pidfd, None)
        with suppress(ChildProcessError):  # it is this process's child only if that is a subreaper
            os.waitid(linux.P_PIDFD, self._pidfd, os.WEXITED)
        os.close(self._pidfd)
        self._channel.close()

    def create_socket(self, family: socket.AddressFamily) -> socket.socket:
        return socket.socket(fileno=self.call("create_socket", family=family)[1][0])

    def list_processes(self) -> list[psutil.Process]:
        """Return the processes other than PID 1, each after its parent."""
        with suppress(psutil.NoSuchProcess):
            if self.call("check_processes")[0]["exist"]:
                return psutil.Process(self.pid).children(recursive=True)
        return []

    def measure_tmpfs_bytes(self) -> int:
        with suppress(OSError):
            return shutil.disk_usage(f"/proc/{self.pid}/root/dev/shm").used
        return 0

    def kill_processes(self) -> None:
        """Kill every process but PID 1, and wait until they have exited."""
        while self.call("check_processes")[0]["exist"]:
            self.call("kill_processes", group=None)
            time.sleep(0.002)

    def pause_processes(self) -> None:
        """Stop every process until the next command. Parents stop first, so that none sees its child stop."""
        deadline = time.monotonic() + _PAUSE_TIMEOUT_SECONDS
        while (active := list(filter(_is_active, self.list_processes()))) and time.monotonic() < deadline:
            for process in active:
                with suppress(psutil.Error):
                    process.suspend()
                    self._paused.append(process)
            time.sleep(0.002)

    def resume_processes(self) -> None:
        for process in reversed(dict.fromkeys(self._paused)):
            with suppress(psutil.Error):
                process.resume()
        self._paused.clear()

    @contextmanager
    def start_command(self, view: int, process: Message, command: Command) -> Iterator[ContainerProcess]:
        self.resume_processes()
        with ExitStack() as readers:
            with ExitStack() as writers:

                def create_pipe(mode: int) -> tuple[IO[bytes], int]:
                    read_fd, write_fd = os.pipe()
                    writers.callback(os.close, write_fd)
                    os.fchmod(write_fd, mode)
                    return readers.enter_context(open(read_fd, "rb", buffering=0)), write_fd

                # Writing to /dev/stdout opens the pipe again, with the permissions of the command's user.
                (status, status_fd), (stdout, stdout_fd) = create_pipe(0o600), create_pipe(0o622)
                stderr, stderr_fd = create_pipe(0o622) if command.stderr else (None, stdout_fd)
                descriptors = status_fd, writers.enter_context(_open_input(command.stdin)), stdout_fd, stderr_fd
                group = self.call("start_command", *descriptors, view=view, process=process)[0]["pid"]
            yield ContainerProcess(self, group, status, stdout, stderr)
            if self.call("check_processes")[0]["exist"]:
                self.call("discard_output", *(pipe.fileno() for pipe in (stdout, stderr) if pipe))


class ContainerProcess:
    """A command in a container, with the subset of `subprocess.Popen` that the supervisor uses."""

    def __init__(
        self, container: Container, group: int, status: IO[bytes], stdout: IO[bytes], stderr: IO[bytes] | None
    ) -> None:
        self._container, self._group, self._status = container, group, status
        self.pid = container.pid
        self.stdout: IO[bytes] | None = stdout
        self.stderr = stderr
        self._code: int | None = None

    def poll(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self._code

    def wait(self, timeout: float | None = None) -> int:
        if self._code is None:
            if not _wait_until_readable(self._status.fileno(), timeout):
                raise subprocess.TimeoutExpired("", timeout or 0)
            self._code = _parse_status(self._status.read(4096).decode(errors="replace").splitlines())
        return self._code

    def kill_group(self) -> None:
        """If the command is still running, kill its process group. Its daemons have left that group."""
        while self._code is None and not _wait_until_readable(self._status.fileno(), 0):
            self._container.call("kill_processes", group=self._group)
            _wait_until_readable(self._status.fileno(), 0.05)


def _parse_status(lines: Sequence[str]) -> int:
    if not lines:
        raise HarnessError("the sandbox was killed from outside", temporary=True)
    error_number, _, reason = lines[0].partition(" ")
    if not reason:
        return int(lines[0])
    if error_number == str(errno.E2BIG):
        raise HarnessError(ARGUMENT_TOO_LONG)
    raise HarnessError(f"the sandbox did not start the command: {reason}", temporary=True)


def _wait_until_readable(descriptor: int, timeout: float | None) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(None if timeout is None else timeout * 1000))


def _is_active(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() not in _INACTIVE_STATES
    return False


@contextmanager
def _open_input(path: Path | None) -> Iterator[int]:
    """Yield a descriptor of a copy of `path`, so that the command holds no file of the worker."""
    if path and path.is_fifo():  # a stream cannot be copied in advance
        with path.open("rb") as pipe:
            yield pipe.fileno()
        return
    with open(linux.create_memory_file("stdin") if path else os.devnull, "r+b") as file:
        if path:
            file.write(path.read_bytes())
            file.seek(0)
        yield file.fileno()
