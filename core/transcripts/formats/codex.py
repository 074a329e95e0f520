"""Codex's `exec --json`."""

import re
import shlex
from collections.abc import Iterator

from evalfleet.llm.json_object import JsonObject
from evalfleet.llm.usage import split_cached_usage
from evalfleet.records.evidence import Usage
from evalfleet.transcripts.events import TranscriptEvent
from evalfleet.transcripts.reader import JsonReader

_SHELL_WRAPPER = re.compile(r"(?:\S*/)?(?:ba|z|da)?sh -l?c (.*)", re.DOTALL)
_TOOLS = ("command_execution", "file_change", "mcp_tool_call", "collab_tool_call", "web_search")
_NON_ARGUMENT_KEYS = ("id", "type", "status", "aggregated_output", "exit_code", "result", "error")


class CodexReader(JsonReader):
    shell_tools = ("command_execution",)

    def __init__(self) -> None:
        super().__init__()
        self._running_ids: set[str] = set()

    def read_event(self, kind: str, event: JsonObject) -> Iterator[TranscriptEvent]:
        if kind in ("item.started", "item.completed"):
            yield from self._read_item(event["item"], is_completed=kind == "item.completed")
        elif kind == "error" and not self.summary.is_done:
            yield self.record_error(event.get_str("message"), is_final=False)
        elif kind == "turn.failed":
            self.record_error(event["error"].get_str("message"))
            self.summary.is_done = True
        elif kind == "turn.completed":
            self.summary.usage = {"": _parse_usage(event["usage"])}
            self.record_answer()

    def _read_item(self, item: JsonObject, is_completed: bool) -> Iterator[TranscriptEvent]:
        kind, call_id = item.get_str("type"), item.get_str("id")
        if kind in _TOOLS:
            if call_id not in self._running_ids:
                self._running_ids.add(call_id)
                arguments = {key: value for key, value in item.raw.items() if key not in _NON_ARGUMENT_KEYS}
                call = self.record_call(kind, call_id, JsonObject(arguments))
                call.command = call.command and _unwrap_command(call.command)
                yield call
            if is_completed:
                self._running_ids.remove(call_id)
                parts = [part.get_str("text") for part in item["result"].get_list("content")]
                output = item.get_str("aggregated_output") or item["error"].get_str("message") or "\n".join(parts)
                yield self.record_result(call_id, output, item.get_str("status") in ("failed", "declined"))
        elif is_completed and kind == "agent_message":
            yield from self.record_message(item.get_str("text"))
        elif is_completed and kind == "reasoning":
            self.record_reply()
            yield TranscriptEvent("thinking", self.line, item.get_str("text"))
        elif is_completed and kind == "error":  # a warning; the turn continues
            yield TranscriptEvent("text", self.line, item.get_str("message"))


def _parse_usage(usage: JsonObject) -> Usage:
    keys = ("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_input_tokens")
    return split_cached_usage(*map(usage.get_int, keys))


def _unwrap_command(command: str) -> str:
    """Return `command` without the `sh -c` wrapper that Codex adds."""
    try:
        (script,) = shlex.split(match[1]) if (match := _SHELL_WRAPPER.fullmatch(command)) else [command]
    except ValueError:
        return command
    return script


READER = CodexReader
