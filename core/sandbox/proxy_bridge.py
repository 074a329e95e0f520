"""The bridge between one sandboxed command and the worker's proxy."""

import asyncio
import json
import os
import select
import shutil
import socket
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Protocol

from evalfleet.errors import HarnessError
from evalfleet.network.access import ConnectionDecision, NetworkAccess
from evalfleet.network.hosts import Host, extract_hosts, parse_host
from evalfleet.network.mirrors import read_mirror_variables
from evalfleet.network.policy import NetworkPolicy
from evalfleet.network.proxy import Listeners, Proxy
from evalfleet.network.traffic import Traffic
from evalfleet.network.trust import find_trust_paths
from evalfleet.sandbox.base import SandboxSpec
from evalfleet.sandbox.listeners import PROXY_ADDRESS

HOST_PYTHON = os.path.realpath(sys.executable)
_MIN_UNPRIVILEGED_PORT = 1024
_PROXY_VARIABLES = "HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy", "YARN_HTTPS_PROXY"
_MAX_TRACKED_HOSTS = 1000


class Client(Protocol):
    """What a bridge needs of a sandbox."""

    spec: SandboxSpec
    env: dict[str, str]

    def mount_path(self, path: Path, target: str) -> str: ...


@dataclass
class ProxyBridge:
    env: dict[str, str]
    argv_prefix: list[str]
    """Runs listen.py, which sends the listeners to the worker over `channel_fd`."""
    channel_fd: int
    is_ready: Callable[[], bool]


@contextmanager
def open_isolated_bridge(sandbox: Client, network: NetworkAccess, python: str) -> Iterator[ProxyBridge]:
    """`open_bridge` for a worker that cannot create namespaces. `python` is the sandbox's path of `HOST_PYTHON`."""
    env, policy = _configure_access(sandbox, network, PROXY_ADDRESS)
    targets = _map_listeners(policy)
    worker_end, sandbox_end = socket.socketpair()
    poller = select.poll()
    poller.register(worker_end, select.POLLIN)

    async def receive_listeners() -> Listeners:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(worker_end, readable.set)
        await readable.wait()
        loop.remove_reader(worker_end)
        descriptors = socket.recv_fds(worker_end, 1, len(targets))[1]
        return list(zip((socket.socket(fileno=fd) for fd in descriptors), targets.values(), strict=True))

    # A copy, since the sandbox's mount table would reveal this package's path and name.
    copy = shutil.copyfile(Path(__file__).with_name("listen.py"), sandbox.spec.scratch / "listen.py")
    addresses = ",".join(f"{host.name}:{host.port}" for host in targets)
    argv_prefix = [python, "-IS", sandbox.mount_path(copy, "/run/listen.py"), str(sandbox_end.fileno()), addresses]
    with worker_end, sandbox_end, _run_proxy(sandbox, network, policy, receive_listeners):
        yield ProxyBridge(env, argv_prefix, sandbox_end.fileno(), lambda: bool(poller.poll(0)))


@contextmanager
def open_bridge(
    sandbox: Client, network: NetworkAccess, create_listeners: Callable[[list[Host]], list[socket.socket]]
) -> Iterator[dict[str, str]]:
    """Serve a sandbox that has its own loopback, and yield the command's variables.

    `create_listeners` returns a listening socket in the sandbox's network namespace for each address.
    """

    async def get_listeners() -> Listeners:
        return list(zip(listeners, targets.values(), strict=True))

    env, policy = _configure_access(sandbox, network, PROXY_ADDRESS)
    targets = _map_listeners(policy)
    with ExitStack() as stack:
        listeners = list(map(stack.enter_context, create_listeners(list(targets))))
        stack.enter_context(_run_proxy(sandbox, network, policy, get_listeners))
        yield env


def _map_listeners(policy: NetworkPolicy) -> dict[Host, Host | None]:
    """Return each address in the sandbox with the host that it forwards to, or with None for the HTTP proxy."""
    targets: dict[Host, Host | None] = {PROXY_ADDRESS: None}
    for host in policy.allowed_hosts:
        if host.port and host.is_loopback:
            if host.port < _MIN_UNPRIVILEGED_PORT or host.port == PROXY_ADDRESS.port:
                raise HarnessError(f"cannot forward {host} into a sandbox; serve it on another port, above 1023")
            targets[Host("127.0.0.1" if host.name in ("localhost", "0.0.0.0") else host.name, host.port)] = host
    return targets


@contextmanager
def open_shared_bridge(sandbox: Client, network: NetworkAccess) -> Iterator[dict[str, str]]:
    """Serve a sandbox on the worker's loopback, and yield the command's variables. Nothing enforces the proxy."""

    async def get_listeners() -> Listeners:
        return [(listener, None)]

    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        env, policy = _configure_access(sandbox, network, Host(*listener.getsockname()))
        with _run_proxy(sandbox, network, policy, get_listeners):
            yield env


def _configure_access(sandbox: Client, network: NetworkAccess, proxy: Host) -> tuple[dict[str, str], NetworkPolicy]:
    """Return all of the command's variables, and its policy."""
    mirrors = read_mirror_variables() if network.allow_mirrors else {}
    hosts = [parse_host(host) for host in network.hosts]
    # A loopback host without a port allows the ports in the command's variables.
    loopback_hosts = [host for host in extract_hosts(sandbox.env.values()) if host.is_loopback]
    hosts += [host for host in loopback_hosts if any(allowed.matches(host) for allowed in hosts)]
    policy = NetworkPolicy([*hosts, *extract_hosts(mirrors.values())], network.allow_public, network.allow_mirrors)
    bundles = find_trust_paths()
    env = {name: sandbox.mount_path(path.resolve(), f"/run/trust/{name.lower()}") for name, path in bundles.items()}
    env |= dict.fromkeys(_PROXY_VARIABLES, f"http://{proxy}")
    env |= dict.fromkeys(("NO_PROXY", "no_proxy"), "localhost,127.0.0.1,::1,0.0.0.0") | {"NODE_USE_ENV_PROXY": "1"}
    java = " ".join(f"-D{name}.proxyHost={proxy.name} -D{name}.proxyPort={proxy.port}" for name in ("http", "https"))
    env |= {"MAVEN_ARGS": f"{java} -Daether.connector.http.useSystemProperties=true", "GRADLE_OPTS": java}
    return env | mirrors | sandbox.env, policy


@contextmanager
def _run_proxy(
    sandbox: Client, network: NetworkAccess, policy: NetworkPolicy, get_listeners: Callable[[], Awaitable[Listeners]]
) -> Iterator[None]:
    def record_decision(decision: ConnectionDecision) -> None:
        key = decision.host, decision.port
        if key in network.latest_decisions or len(network.latest_decisions) < _MAX_TRACKED_HOSTS:
            network.latest_decisions[key] = decision
        if log_file and log_file.tell() < sandbox.spec.limits.max_log:
            log_file.write(json.dumps(asdict(decision)).encode() + b"\n")

    def get_traffic(host: Host) -> Traffic:
        key = host.name, host.port or 0
        return network.traffic.setdefault(key, Traffic()) if key in network.latest_decisions else Traffic()

    proxy = Proxy(policy, record_decision, get_traffic, network.interceptor)
    with network.log_path.open("ab") if network.log_path else nullcontext() as log_file, proxy.serve(get_listeners):
        yield
