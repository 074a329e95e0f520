"""Reading a response's body as it passes through, in bounded memory."""

import json
from contextlib import suppress

from evalfleet.llm.json_object import JsonObject, parse_object
from evalfleet.workers.gateway.apis import Reply

# A longer line or document is forwarded without being read.
_MAX_BUFFER_BYTES = 32 << 20
# A shorter key, such as a local model's `none`, would match unrelated text.
_MIN_KEY_LENGTH = 12


class DocumentReader:
    """Reads one JSON document: a response, or the array in which Gemini streams without `alt=sse`."""

    def __init__(self, reply: Reply) -> None:
        self._reply, self._buffer = reply, bytearray()

    def feed(self, chunk: bytes) -> bytes:
        """Return the bytes to forward."""
        self._buffer += chunk[: _MAX_BUFFER_BYTES - len(self._buffer)]
        return chunk

    def close(self) -> bytes:
        with suppress(ValueError, RecursionError):
            document = json.loads(self._buffer)
            for event in document if isinstance(document, list) else [document]:
                self._reply.read_event(JsonObject(event))
        self._reply.has_stopped = True
        return b""


class EventReader:
    """Reads server-sent events. `hide_usage` omits the extra event that a client did not ask for."""

    def __init__(self, reply: Reply, *, hide_usage: bool) -> None:
        self._reply, self._hide_usage, self._partial = reply, hide_usage, bytearray()
        self._is_hiding = False

    def feed(self, chunk: bytes) -> bytes:
        """Return the bytes to forward."""
        complete, newline, rest = chunk.rpartition(b"\n")
        lines = []
        if newline or len(self._partial) > _MAX_BUFFER_BYTES:
            lines, self._partial = (bytes(self._partial) + complete + newline).splitlines(keepends=True), bytearray()
        self._partial += rest
        visible = list(filter(self._read_line, lines))
        return b"".join(visible) if self._hide_usage else chunk

    def close(self) -> bytes:
        line = bytes(self._partial)
        return line if self._read_line(line) and self._hide_usage else b""

    def _read_line(self, line: bytes) -> bool:
        """Return False for a line of an event that holds only usage."""
        was_hiding, self._is_hiding = self._is_hiding, False
        if not line.startswith(b"data:"):
            return bool(line.strip()) or not was_hiding
        if line[5:].strip() == b"[DONE]":
            self._reply.has_stopped = self._reply.is_complete = True
        elif event := parse_object(line[5:]):
            self._reply.read_event(event)
            self._is_hiding = bool(event["usage"]) and not event.raw.get("choices")
        return not self._is_hiding


class KeyFilter:
    """Overwrites the keys that a server echoes. It delays only the end of a chunk that could begin a key."""

    def __init__(self, keys: list[str]) -> None:
        self._keys, self._held = [key.encode() for key in keys if len(key) >= _MIN_KEY_LENGTH], b""

    def mask(self, data: bytes) -> bytes:
        for key in self._keys:
            data = data.replace(key, b"*" * len(key))
        return data

    def feed(self, chunk: bytes, *, is_last: bool) -> bytes:
        data = self.mask(self._held + chunk)
        end = len(data)
        for key in () if is_last else self._keys:
            start = data.find(key[:1], max(0, len(data) - len(key) + 1))
            while start >= 0 and not key.startswith(data[start:]):
                start = data.find(key[:1], start + 1)
            end = min(end, start) if start >= 0 else end
        self._held = data[end:]
        return data[:end]
