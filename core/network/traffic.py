"""What the proxy can observe of a tunnelled host's responses."""

from dataclasses import dataclass

# Not 500, which a request from the code under test can cause.
UNAVAILABLE_STATUSES = (429, 502, 503, 504)
_TLS_HANDSHAKE = b"\x16\x03"


@dataclass
class Traffic:
    unavailable_status: int | None = None
    """The latest of `UNAVAILABLE_STATUSES` that the host sent over plain HTTP."""
    uses_tls: bool = False

    def record_received(self, chunk: bytes) -> None:
        self.uses_tls |= chunk.startswith(_TLS_HANDSHAKE)
        if chunk.startswith(b"HTTP/1.") and chunk[9:12].isdigit() and int(chunk[9:12]) in UNAVAILABLE_STATUSES:
            self.unavailable_status = int(chunk[9:12])
