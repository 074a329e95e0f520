"""conversation.jsonl, which the gateway writes for an agent that has no transcript format."""

import re
from collections.abc import Iterator

from evalfleet.llm.json_object import JsonObject, parse_object
from evalfleet.transcripts.events import TranscriptEvent
from evalfleet.transcripts.reader import JsonReader

_READ_WORDS = {"read", "view", "cat", "open", "grep", "search"}
_SHELL_WORDS = {"bash", "sh", "shell", "terminal", "exec", "execute", "run", "command", "cmd"}


class GatewayReader(JsonReader):
    """The agent's tools are unknown, so the words of a tool's name decide whether it reads files or runs commands."""

    def is_shell_tool(self, tool: str) -> bool:
        return not _SHELL_WORDS.isdisjoint(_split_words(tool))

    def is_read_tool(self, tool: str) -> bool:
        return not _READ_WORDS.isdisjoint(_split_words(tool))

    def read_event(self, kind: str, event: JsonObject) -> Iterator[TranscriptEvent]:
        text, call_id = event.get_str("text"), event.get_str("id")
        if kind == "message":
            yield from self.record_message(text)
        elif kind == "thinking":
            yield TranscriptEvent("thinking", self.line, text)
        elif kind == "tool_call":
            arguments = parse_object(text.encode()) or JsonObject({"input": text} if text.strip("{} ") else None)
            yield self.record_call(event.get_str("tool"), call_id, arguments)
        elif kind == "tool_result":
            yield self.record_result(call_id, text, event.get_bool("failed"))


def _split_words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]


READER = GatewayReader
