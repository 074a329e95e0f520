"""JSON messages with file descriptors, over a Unix stream socket."""

import json
import os
import socket
import struct
from collections.abc import Sequence
lazy from typing import Any

type Message = dict[str, Any]

_HEADER = struct.Struct("I")
_MAX_DESCRIPTORS = 8


def send_message(channel: socket.socket, message: Message, descriptors: Sequence[int] = ()) -> None:
    payload = json.dumps(message).encode()
    socket.send_fds(channel, [_HEADER.pack(len(payload))], descriptors)
    channel.sendall(payload)


def receive_message(channel: socket.socket) -> tuple[Message, list[int]]:
    """Raise `EOFError` if the peer has closed `channel`."""
    header, descriptors, _, _ = socket.recv_fds(channel, _HEADER.size, _MAX_DESCRIPTORS)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if not header:
        raise EOFError
    payload, (size,) = bytearray(), _HEADER.unpack(header)
    while len(payload) < size:
        if not (chunk := channel.recv(size - len(payload))):
            raise EOFError
        payload += chunk
    return json.loads(payload.decode()), descriptors
