"""A command's network permissions, and the proxy's records of its connections."""

import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from evalfleet.network.hosts import Host
from evalfleet.network.traffic import Traffic

INTERCEPTED = "model gateway"
"""The reason of a connection that an `Interceptor` served."""


class Interceptor(Protocol):
    """Serves some hosts in the proxy's stead."""

    @property
    def wait_seconds(self) -> float:
        """The time for which it has delayed the command, which does not count towards the timeout."""

    def connect(self, host: Host) -> socket.socket | None:
        """Return a socket that stands for `host`, or None if it does not serve that host."""


@dataclass
class ConnectionDecision:
    """The proxy's record of one connection: a line of network.jsonl."""

    host: str
    port: int
    allowed: bool
    reason: str
    error: str | None = None
    """Why an allowed connection could not be made."""
    time: float = field(default_factory=time.time)


@dataclass
class NetworkAccess:
    """A command's egress permissions. The proxy fills in `latest_decisions` and `traffic`, keyed by host and port."""

    hosts: list[str] = field(default_factory=list)
    allow_public: bool = False
    allow_mirrors: bool = False
    """Whether to allow the worker's package mirrors."""
    log_path: Path | None = None
    latest_decisions: dict[tuple[str, int], ConnectionDecision] = field(default_factory=dict)
    traffic: dict[tuple[str, int], Traffic] = field(default_factory=dict)
    interceptor: Interceptor | None = None
