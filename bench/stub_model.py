"""A model that costs next to no CPU: stub_model.py PORT LATENCY_MS. GET /stats counts its calls."""

import asyncio
import json
import re
import sys
from collections import Counter

ANSWER = "STUB-ANSWER 42"
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
counts: Counter[str] = Counter()


def _response(document: object) -> bytes:
    body = json.dumps(document).encode()
    return b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n" % len(body) + body


def _saying(text: str) -> bytes:
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
    usage = {"prompt_tokens": 30, "completion_tokens": 6, "total_tokens": 36}
    return _response(
        {"id": "c", "object": "chat.completion", "created": 0, "model": "stub", "choices": [choice], "usage": usage}
    )


REPLIES = {
    "answers": _saying(ANSWER),
    "verdicts": _saying('{"pass": true, "why": "fine", "score": 1, "reason": "fine"}'),
}


class Connection(asyncio.Protocol):
    latency = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self.transport, self.received = transport, b""

    def data_received(self, data: bytes) -> None:
        self.received += data
        head, whole, body = self.received.partition(b"\r\n\r\n")
        length = _LENGTH.search(head)
        if not whole or (length and len(body) < int(length[1])):
            return
        self.received = b""
        if not length:
            self.transport.write(_response(counts))
            return
        kind = "verdicts" if ANSWER.encode() in body else "answers"
        counts.update([kind, "in_flight"])
        counts["peak_in_flight"] = max(counts["peak_in_flight"], counts["in_flight"])
        asyncio.get_running_loop().call_later(self.latency, self.reply, kind)

    def reply(self, kind: str) -> None:
        counts["in_flight"] -= 1
        self.transport.write(REPLIES[kind])


async def serve(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", port, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    Connection.latency = int(sys.argv[2]) / 1000
    asyncio.run(serve(int(sys.argv[1])))
