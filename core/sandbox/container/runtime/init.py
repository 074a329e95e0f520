"""A container's PID 1, which mounts paths and starts commands for the worker.

It exits when the worker closes the channel or dies, and the kernel then kills the container's other processes.
`set_root` disables imports, so code that runs after it must not use what the standard library imports lazily.
"""

import errno
import os
import select
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress

from evalfleet.sandbox import linux
from evalfleet.sandbox.container.runtime.channel import Message, receive_message, send_message
from evalfleet.sandbox.container.runtime.mounts import RootFileSystem, attach_at_path

HOSTNAME = "sandbox"
AGENT_VIEW = 0
"""A view is a mount namespace. Commands of every other view are verifiers."""

# Docker's defaults without NET_RAW and MKNOD: CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP,
# NET_BIND_SERVICE, SYS_CHROOT, AUDIT_WRITE and SETFCAP.
_CAPABILITIES = 0, 1, 3, 4, 5, 6, 7, 8, 10, 18, 29, 31

type Reply = tuple[Message, Sequence[int]]


class Init:
    def __init__(self, channel: socket.socket, agent_namespace: int, seccomp_filter: bytes) -> None:
        self._channel, self._agent_namespace, self._seccomp_filter = channel, agent_namespace, seccomp_filter
        self._view_fds: dict[int, int] = {}
        self._status_fds: dict[int, int] = {}
        """By the pid of each running command, the pipe that receives its exit code."""
        self._poller = select.poll()

    def serve_requests(self) -> None:
        wakeup_reader, wakeup_writer = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._poller.register(wakeup_reader, select.POLLIN)
        self._poller.register(self._channel, select.POLLIN)
        while True:
            for descriptor, _ in self._poller.poll():
                if descriptor == self._channel.fileno():
                    self._handle_request()
                    continue
                with suppress(BlockingIOError):
                    if not os.read(descriptor, 1 << 16):
                        self._poller.unregister(descriptor)
                        os.close(descriptor)
            self._reap_children()

    def _handle_request(self) -> None:
        arguments, descriptors = receive_message(self._channel)
        try:
            reply, reply_descriptors = getattr(self, arguments.pop("method"))(*descriptors, **arguments) or ({}, ())
        except Exception as error:
            reply, reply_descriptors = {"error": f"{type(error).__name__}: {error}"}, ()
        send_message(self._channel, reply, reply_descriptors)
        for descriptor in (*descriptors, *reply_descriptors):
            os.close(descriptor)

    def _reap_children(self) -> bool:
        """Report the exit code of each command that has ended. Return whether any process is left."""
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if (status_fd := self._status_fds.pop(child[0], None)) is not None:
                    code = os.waitstatus_to_exitcode(child[1])
                    with suppress(BrokenPipeError):
                        os.write(status_fd, b"%d\n" % (code if code >= 0 else 128 - code))
                    os.close(status_fd)
        except ChildProcessError:
            return False
        return True

    def set_root(self, root_fd: int) -> None:
        sys.meta_path.clear()  # an import would now load a module from the image, which the agent can write to
        socket.sethostname(HOSTNAME)
        linux.enable_loopback()
        self._root = RootFileSystem(root_fd)
        self._view_fds[AGENT_VIEW] = os.open("/proc/self/ns/mnt", os.O_RDONLY)

    def create_view(self) -> Reply:
        os.setns(self._view_fds[AGENT_VIEW])
        os.unshare(os.CLONE_NEWNS)
        self._view_fds[view := len(self._view_fds)] = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        return {"view": view}, ()

    def attach_mount(self, mount_fd: int, *, view: int, target: str, is_directory: bool) -> Reply:
        created = []
        if view != AGENT_VIEW:
            os.setns(self._view_fds[AGENT_VIEW])
            created = self._root.pin_path(target, is_directory)
        os.setns(self._view_fds[view])
        return {"created": created + attach_at_path(mount_fd, target, is_directory)}, ()

    def create_socket(self, *, family: int) -> Reply:
        return {}, [socket.socket(family).detach()]

    def discard_output(self, *pipe_fds: int) -> None:
        """Keep reading a finished command's pipes, so that its background processes get no SIGPIPE."""
        for descriptor in map(os.dup, pipe_fds):
            os.set_blocking(descriptor, False)
            self._poller.register(descriptor, select.POLLIN)

    def check_processes(self) -> Reply:
        return {"exist": self._reap_children()}, ()

    def kill_processes(self, *, group: int | None) -> None:
        """Kill the process group `group`, or every process."""
        with suppress(ProcessLookupError):
            os.kill(-1 if group is None else -group, signal.SIGKILL)

    def start_command(self, status_fd: int, *stream_fds: int, view: int, process: Message) -> Reply:
        """Write to `status_fd` the command's exit code, preceded by a line with the reason if it did not start."""
        if pid := os.fork():
            self._status_fds[pid] = os.dup(status_fd)
            return {"pid": pid}, ()
        try:
            self._enter_view(view, stream_fds, process)
            _execute_program(process["argv"], process["env"], process["workdir"])
        except BaseException as error:
            os.write(status_fd, f"{getattr(error, 'errno', 0)} {error}\n".encode(errors="replace"))
        finally:
            os._exit(1)

    def _enter_view(self, view: int, stream_fds: Sequence[int], process: Message) -> None:
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        for standard_fd, descriptor in enumerate(stream_fds):
            os.dup2(descriptor, standard_fd)
        os.setns(self._view_fds[view])
        if view == AGENT_VIEW:
            os.setns(self._agent_namespace)
        linux.limit_capabilities(_CAPABILITIES)
        linux.install_seccomp_filter(self._seccomp_filter)
        os.setgroups(process["groups"])
        os.setgid(process["gid"])
        os.setuid(process["uid"])


def _execute_program(argv: list[str], env: dict[str, str], workdir: str) -> None:
    """Exit with a shell's codes, 126 and 127, if the workdir or the program is unusable: an agent can cause that."""
    subject, code = workdir, 126
    try:
        os.chdir(workdir)
        subject, code = argv[0], 127
        paths = [subject] if "/" in subject else [f"{path or '.'}/{subject}" for path in env["PATH"].split(":")]
        path = next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), paths[0])
        try:
            os.execve(path, argv, env)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            os.execve("/bin/sh", ["sh", path, *argv[1:]], env)  # a script with no #! line
    except OSError as error:
        if error.errno == errno.E2BIG:
            raise
        os.write(2, os.fsencode(f"sandbox: {subject}: {error.strerror}\n"))
        os._exit(126 if error.errno == errno.EACCES else code)
