"""The gateway of one attempt or one grader. Its placeholders are valid until it is closed."""

import socket
import time
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from evalfleet.llm.providers import BASE_URL_VARIABLE
from evalfleet.network.access import NetworkAccess
from evalfleet.network.hosts import Host, parse_host
from evalfleet.sandbox.base import Sandbox
from evalfleet.sandbox.process import ProcessBackend
from evalfleet.workers.gateway.conversation import Conversation
from evalfleet.workers.gateway.meter import Meter, MeterOptions
from evalfleet.workers.gateway.outcome import Observation
from evalfleet.workers.gateway.routes import Routing
from evalfleet.workers.gateway.services import Services
from evalfleet.workers.gateway.tls import install_authority
from evalfleet.workers.runtime.context import JobContext
lazy from evalfleet.workers.gateway.server import GatewayServer

# After a budget refuses a call, the agent may need a moment to finish a tool and exit.
_REFUSAL_GRACE_SECONDS = 10


class Gateway:
    def __init__(
        self, context: JobContext, routing: Routing, options: MeterOptions, conversation_path: Path | None = None
    ) -> None:
        self.routing, self._context, keys = routing, context, [key for key in routing.keys.values() if key]
        self.meter, self.observation = Meter(options), Observation()
        self.conversation = Conversation(conversation_path, options.max_log_bytes, keys) if conversation_path else None
        retry_timeout = context.machine.settings.model_retry_timeout
        self._services = Services(self.meter, self.observation, self.conversation, keys, retry_timeout)
        self._server: GatewayServer | None = None
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Afterwards `meter.totals` and `observation` are final."""
        self._is_closed = True
        if server := self._server:
            self._server = None
            server.close()
        self.meter.close()

    @property
    def key_names(self) -> str:
        return " or ".join(dict.fromkeys(name for route in self.routing.routes for name in route.keys.values()))

    @property
    def wait_seconds(self) -> float:
        return self.meter.wait_seconds

    @property
    def should_stop(self) -> bool:
        """Whether the program that calls the gateway can get no further."""
        observation = self.observation
        has_grace = observation.refusal is None or time.monotonic() - observation.refusal_time < _REFUSAL_GRACE_SECONDS
        return observation.fatal_error is not None or not has_grace

    def attach(self, sandbox: Sandbox, network: NetworkAccess) -> None:
        """Give `sandbox` the placeholders, and send its connections to model hosts to this gateway."""
        routes = self.routing.routes
        # Without a network namespace, a program reaches the worker's loopback directly and not through the proxy.
        is_shared = isinstance(self._context.machine.backend, ProcessBackend)
        variables = self.open_local_urls(only_loopback=True) if is_shared else self.routing.variables
        sandbox.env |= variables
        network.hosts += [url for name, url in variables.items() if url != self.routing.variables[name]]
        network.interceptor = self
        if any(route.uses_tls for route in routes):
            install_authority(sandbox, self._context.machine.backend.scratch)

    def open_local_urls(self, *, only_loopback: bool = False) -> dict[str, str]:
        """Return the variables, with each routed base URL replaced by that of a listener on this machine's loopback."""
        variables, urls = dict(self.routing.variables), {route.url for route in self.routing.routes}
        for name, url in variables.items():
            is_routed = BASE_URL_VARIABLE.fullmatch(name) and url.strip() in urls
            if is_routed and (parse_host(url).is_loopback or not only_loopback):
                listener = socket.create_server(("127.0.0.1", 0), backlog=128)
                variables[name] = f"http://127.0.0.1:{listener.getsockname()[1]}{urlsplit(url.strip()).path}"
                self._start_server().serve_listener(listener, parse_host(url))
        return variables

    def connect(self, host: Host) -> socket.socket | None:
        if self._is_closed or not self.routing.list_routes(host):
            return None
        proxy_end, gateway_end = socket.socketpair()
        self._start_server().serve_connection(gateway_end, host)
        return proxy_end

    def _start_server(self) -> GatewayServer:
        self._server = self._server or GatewayServer(self.routing, self._services)
        return self._server
