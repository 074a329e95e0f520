"""Port allocation for a trial's app."""

import secrets
import socket
from collections.abc import Mapping
from contextlib import suppress

from evalfleet.errors import HarnessError

LOOPBACK_ADDRESS = "127.0.0.1"
# Below the ephemeral range, so that no outgoing connection takes the port before the app binds it.
_PORT_RANGE = range(20_000, 32_000)


def choose_port(task_env: Mapping[str, str]) -> int:
    """Return the PORT in `task_env`, or else a free port."""
    configured = task_env.get("PORT", "").rpartition(":")[2]
    if configured.isdecimal():
        if not 0 < int(configured) < 1 << 16:
            raise HarnessError(f"the task's PORT is {configured}; set it to 1-65535, or omit it to get a free port")
        return int(configured)
    for _ in range(100):
        port = secrets.choice(_PORT_RANGE)
        with socket.socket() as probe, suppress(OSError):
            probe.bind((LOOPBACK_ADDRESS, port))
            return port
    raise HarnessError(f"found no free port on {LOOPBACK_ADDRESS}", temporary=True)
