"""Writing conversation.jsonl: the messages and tool calls of an agent that has no transcript format."""

import json
from pathlib import Path

from evalfleet.llm.json_object import JsonObject
from evalfleet.workers.gateway.apis import Reply
from evalfleet.workers.gateway.streams import KeyFilter


class Conversation:
    def __init__(self, path: Path, max_bytes: int, keys: list[str]) -> None:
        self._key_filter = KeyFilter(keys)
        self._path, self._remaining_bytes = path, max_bytes
        self._pending_calls: dict[str, list[str]] = {}
        """Our id of each call that has no result yet, by the API's id."""
        self._call_count = 0
        self.is_empty = True

    def add_request(self, request: JsonObject, reply: Reply) -> None:
        """A request repeats the history, so only the results of pending calls are new."""
        for result in reply.iter_tool_results(request) if self._pending_calls else ():
            if call_ids := self._pending_calls.get(result.call_id):
                self._write(type="tool_result", id=call_ids.pop(0), text=result.output, failed=result.failed)
                if not call_ids:
                    del self._pending_calls[result.call_id]

    def add_reply(self, reply: Reply) -> None:
        for block in reply.blocks.values():
            if block.kind == "tool_call":
                self._call_count += 1
                self._pending_calls.setdefault(block.call_id, []).append(call_id := f"call-{self._call_count}")
                self._write(type=block.kind, id=call_id, tool=block.tool, text="".join(block.parts))
            else:
                self._write(type=block.kind, text="".join(block.parts))

    def _write(self, **event: object) -> None:
        line = json.dumps(event, ensure_ascii=False).encode() + b"\n"
        self._remaining_bytes -= len(line)
        if self._remaining_bytes >= 0:
            self.is_empty = False
            with self._path.open("ab") as file:
                file.write(self._key_filter.mask(line))
