"""The processes that create a build's sandbox: the launcher, its child (PID 1), and that one's child (the command)."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NoReturn

from evalfleet.images.user_namespace import IDENTITY_MAP, WORKER_ID, become_root
from evalfleet.sandbox import linux
from evalfleet.sandbox.container.runtime.mounts import RootFileSystem, attach_at_path

SETUP_FAILED = 2
"""The launcher's exit code if it is at fault. It is 1 for any failure of the command."""

_PR_SET_PDEATHSIG = 1
_WRITABLE_DIRECTORIES = "build", "output", "run", "tmp", "var"


def main(
    *,
    root: str,
    mounts: dict[str, str],
    namespace_fd: int,
    listen_argv: list[str],
    channel_fd: int,
    parent_pid: int,
    argv: list[str],
    env: dict[str, str],
) -> NoReturn:
    def launch() -> int:
        os.setns(namespace_fd, os.CLONE_NEWUSER)
        os.close(namespace_fd)
        _die_with_parent()
        if os.getppid() != parent_pid:
            return SETUP_FAILED
        os.unshare(os.CLONE_NEWNET)
        linux.enable_loopback()
        subprocess.run([*listen_argv, "/bin/sh", "-c", ":"], pass_fds=[channel_fd], check=True)
        os.close(channel_fd)
        os.unshare(os.CLONE_NEWNS | os.CLONE_NEWPID | os.CLONE_NEWIPC | os.CLONE_NEWUTS)
        return os.waitstatus_to_exitcode(os.waitpid(_fork(partial(_run_init, root, mounts, argv, env)), 0)[1])

    _exit_with_result(launch)


def _exit_with_result(function: Callable[[], int]) -> NoReturn:
    code = SETUP_FAILED
    try:
        code = function()
    except Exception as error:
        os.write(2, f"{error}\n".encode(errors="replace"))
    finally:
        os._exit(code if code >= 0 else SETUP_FAILED)


def _fork(function: Callable[[], int]) -> int:
    return os.fork() or _exit_with_result(function)


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def _run_init(root: str, mounts: dict[str, str], argv: list[str], env: dict[str, str]) -> int:
    _die_with_parent()
    os.umask(0o022)
    socket.sethostname("sandbox")
    for path in _iter_paths(root):
        if path.removeprefix(f"{root}/").partition("/")[0] in _WRITABLE_DIRECTORIES:
            os.lchown(path, 0, 0)
        else:  # regardless of the worker's umask
            os.chmod(path, 0o755 if os.path.isdir(path) else 0o644)
    clones = {target: (linux.clone_mount(source), os.path.isdir(source)) for target, source in mounts.items()}
    RootFileSystem(linux.clone_mount(root))
    sys.meta_path.clear()  # the build can write to paths that an import would search
    for target, (mount_fd, is_directory) in clones.items():
        attach_at_path(mount_fd, target, is_directory)
        linux.set_read_only(target, True)

    parent_end, child_end = socket.socketpair()
    pid = _fork(partial(_execute_command, child_end, argv, env))
    child_end.close()
    if parent_end.recv(1):
        for name in ("uid_map", "gid_map"):
            with open(f"/proc/{pid}/{name}", "wb", buffering=0) as file:
                file.write(IDENTITY_MAP.encode())
        parent_end.send(b".")
    has_started = not parent_end.recv(1)
    while (child := os.wait())[0] != pid:
        pass
    with suppress(ProcessLookupError, ChildProcessError):
        os.kill(-1, signal.SIGKILL)
        while True:
            os.wait()
    if child[1] != 0:
        return 1 if has_started else SETUP_FAILED
    _return_output()
    return 0


def _iter_paths(root: str) -> Iterator[str]:
    yield root
    for directory, directory_names, file_names in os.walk(root):
        yield from (f"{directory}/{name}" for name in (*directory_names, *file_names))


def _execute_command(parent: socket.socket, argv: list[str], env: dict[str, str]) -> int:
    """Run in a child user namespace, which does not map the worker. Send one more byte unless the exec succeeds."""
    try:
        os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNS)
        parent.send(b".")
        parent.recv(1)
        become_root()
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execve(argv[0], argv, env)
    finally:
        parent.send(b".")


def _return_output() -> None:
    os.chown("/output", WORKER_ID, WORKER_ID)
    for entry in os.scandir("/output"):
        if not entry.is_file(follow_symlinks=False):  # the worker would follow a symlink to its own files
            raise OSError(f"{entry.path} is not a regular file")
        os.chown(entry.path, WORKER_ID, WORKER_ID)
