"""The launcher: a small, single-threaded process from which each container's PID 1 is forked.

worker's user namespace
  verifier namespace    the image's ids; owns each container's other namespaces; the launcher, PID 1, verifiers
    agent namespace     the same ids; has no capability over its parent, so it cannot inspect a verifier
"""

import os
import signal
import socket
from contextlib import suppress

from evalfleet.sandbox import linux
from evalfleet.sandbox.container.runtime.channel import receive_message, send_message
from evalfleet.sandbox.container.runtime.init import Init

_NAMESPACES = (
    os.CLONE_NEWNS | os.CLONE_NEWPID | os.CLONE_NEWNET | os.CLONE_NEWIPC | os.CLONE_NEWUTS | linux.CLONE_NEWCGROUP
)


def main(channel_fd: int) -> None:
    """Fork a PID 1 for each socket that arrives on `channel_fd`, until the worker closes it."""
    channel = socket.socket(fileno=channel_fd)
    channel.set_inheritable(False)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a container's processes can signal PID 1 only if it has a handler
    linux.set_process_title("init")
    os.umask(0o022)
    with suppress(EOFError, ConnectionError):
        try:
            os.unshare(os.CLONE_NEWUSER)
            send_message(channel, {})
            settings, _ = receive_message(channel)  # the worker has written the id maps
            os.setgroups([])
            os.setresgid(0, 0, 0)
            os.setresuid(0, 0, 0)
            agent_namespace = _create_child_namespace(settings["id_map"])
            linux.set_dumpable(False)
        except OSError as error:
            send_message(channel, {"error": str(error)})
            return
        send_message(channel, {})
        while True:
            _, (init_fd,) = receive_message(channel)
            if not (pid := os.fork()):
                try:
                    channel.close()
                    _start_init(socket.socket(fileno=init_fd), agent_namespace, bytes.fromhex(settings["seccomp"]))
                finally:
                    os._exit(0)
            os.close(init_fd)
            os.waitpid(pid, 0)


def _create_child_namespace(id_map: str) -> int:
    parent_end, child_end = socket.socketpair()
    if not (pid := os.fork()):
        try:
            parent_end.close()
            os.unshare(os.CLONE_NEWUSER)
            linux.set_dumpable(True)  # or its id maps would belong to the host's root
            child_end.send(b".")
            child_end.recv(1)
        finally:
            os._exit(0)
    child_end.close()
    with parent_end:
        if not parent_end.recv(1):
            raise OSError("cannot create a nested user namespace")
        for name in ("uid_map", "gid_map"):
            with open(f"/proc/{pid}/{name}", "w") as file:
                file.write(id_map)
        descriptor = os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
    os.waitpid(pid, 0)
    return descriptor


def _start_init(channel: socket.socket, agent_namespace: int, seccomp_filter: bytes) -> None:
    """Only the children of this process are in its new PID namespace, so it forks again."""
    try:
        os.unshare(_NAMESPACES)
        pid = os.fork()
    except OSError as error:
        send_message(channel, {"error": f"cannot create its namespaces: {error}"})
        return
    if pid:
        send_message(channel, {"pid": pid})
    else:
        Init(channel, agent_namespace, seccomp_filter).serve_requests()
