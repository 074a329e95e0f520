"""A slot's reusable mount and network namespaces, which halve the cost of starting a sandbox.

One thread enters them, and the processes that it starts inherit them. No command has capabilities in them.
"""

import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import NamedTuple

from evalfleet.errors import HarnessError
from evalfleet.filesystem.scratch import get_worker_uid
from evalfleet.network.hosts import Host
from evalfleet.sandbox import linux
from evalfleet.sandbox.listeners import create_listener

ROOT, SOURCES = "/.root", "/.sources"
# A bind mount keeps showing a directory that the host has replaced, so namespaces expire.
_MAX_AGE_SECONDS = 30
_MAX_NAMESPACES = 8


class NamespaceTemplate(NamedTuple):
    """Describes a mount namespace that holds a sandbox's read-only root at `ROOT`."""

    root_arguments: tuple[str, ...]
    sources: tuple[str, ...]
    """Host paths that a sandbox bind-mounts. They are under `SOURCES`, which its command cannot see."""


class PrivateNetwork:
    """The network namespace of one command that has network access."""

    descriptor = -1

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)


class NamespacePool:
    def __init__(self, bwrap: str) -> None:
        self._bwrap = bwrap
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._start_lock, self._network_lock = threading.Lock(), threading.Lock()
        self._namespace_fds: dict[NamespaceTemplate, int] = {}
        self._expires_at = 0.0
        self._initial_counters = b""

    @contextmanager
    def borrow_network(self) -> Iterator[bool]:
        """Yield False if another command is using the network namespace; the caller must then create its own."""
        acquired = self._network_lock.acquire(blocking=False)
        try:
            yield acquired
        finally:
            if acquired:
                self._network_lock.release()

    def create_listeners(self, network: PrivateNetwork, addresses: list[Host]) -> list[socket.socket]:
        """Create the namespace of `network`, and listen in it on each of `addresses`."""

        def create_in_namespace() -> list[socket.socket]:
            self._initial_counters = b""  # the next command must not reuse this namespace
            _create_network_namespace()
            network.descriptor = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
            return list(map(create_listener, addresses))

        return self._executor.submit(create_in_namespace).result()

    def start_process[Result](
        self, template: NamespaceTemplate, network: PrivateNetwork | None, spawn: Callable[[], Result]
    ) -> Result:
        with self._start_lock:
            if time.monotonic() > self._expires_at or len(self._namespace_fds) > _MAX_NAMESPACES:
                self._expires_at = time.monotonic() + _MAX_AGE_SECONDS
                while self._namespace_fds:
                    os.close(self._namespace_fds.popitem()[1])
            if template not in self._namespace_fds:
                self._namespace_fds[template] = self._create_namespace(template)
            return self._executor.submit(
                self._start_in_namespace, self._namespace_fds[template], network, spawn
            ).result()

    def _start_in_namespace[Result](
        self, namespace_fd: int, network: PrivateNetwork | None, spawn: Callable[[], Result]
    ) -> Result:
        os.setns(namespace_fd)
        if network:
            self._initial_counters = b""
            os.setns(network.descriptor)
        # A command's sockets close with it, so a network namespace is reusable until a packet is sent.
        elif _read_packet_counters() != self._initial_counters:
            _create_network_namespace()
            self._initial_counters = _read_packet_counters()
        return spawn()

    def _create_namespace(self, template: NamespaceTemplate) -> int:
        """Create the mount namespace with bwrap, and return a descriptor that keeps it alive."""
        argv = [self._bwrap, "--die-with-parent", "--tmpfs", ROOT, "--bind", "/proc", "/proc"]
        top_directories = set()
        for word, next_word in pairwise([*template.root_arguments, "--"]):
            if next_word.startswith("--"):  # each option ends with its destination
                top_directories.add(word.split("/")[1])
                word = ROOT + word
            argv.append(word)
        for name in top_directories - {"proc"}:  # so that bwrap itself can run there
            argv += ["--symlink", f"{ROOT[1:]}/{name}", f"/{name}"]
        for source in template.sources:
            argv += ["--bind", source, SOURCES + source]
        argv += ["/bin/sh", "-c", "echo $$; read _"]
        pipe, merged = subprocess.PIPE, subprocess.STDOUT
        with subprocess.Popen(argv, env={}, stdin=pipe, stdout=pipe, stderr=merged, start_new_session=True) as process:
            first_line = process.stdout.readline().decode(errors="replace").strip() if process.stdout else ""
            if not first_line.isdigit():
                raise HarnessError(f"the sandbox did not start: {first_line}", temporary=True)
            namespace_fd = os.open(f"/proc/{first_line}/ns/mnt", os.O_RDONLY)
        self._executor.submit(_make_root_read_only, namespace_fd).result()
        return namespace_fd


def _make_root_read_only(namespace_fd: int) -> None:
    os.unshare(os.CLONE_FS)  # setns requires that the thread not share its file system attributes
    os.setns(namespace_fd)
    linux.set_read_only(ROOT, True)
    if get_worker_uid() != 0:  # allows `touch /dev/null`; under root it would also allow chmod on the host's device
        with suppress(PermissionError):
            linux.set_read_only(f"{ROOT}/dev/null", False)


def _create_network_namespace() -> None:
    os.unshare(os.CLONE_NEWNET)
    linux.enable_loopback()


def _read_packet_counters() -> bytes:
    with open("/proc/thread-self/net/dev", "rb", buffering=0) as file:
        return file.read()
