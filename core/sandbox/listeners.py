"""The listening sockets through which a sandbox reaches the worker's proxy."""

import socket
from collections.abc import Callable

from evalfleet.errors import HarnessError
from evalfleet.network.hosts import Host

PROXY_ADDRESS = Host("127.0.0.1", 13128)  # below the range that free ports are drawn from
_BACKLOG = 1024


def create_listener(
    address: Host, create_socket: Callable[[socket.AddressFamily], socket.socket] = socket.socket
) -> socket.socket:
    """Listen in the network namespace in which `create_socket` creates a socket."""
    listener = create_socket(socket.AF_INET6 if ":" in address.name else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(_BACKLOG)
    except OSError as error:
        listener.close()
        raise HarnessError(f"cannot forward {address} to the worker's loopback: {error}") from None
    return listener
