"""Claude Code's `--output-format stream-json`."""

from collections import deque
from collections.abc import Iterator

from evalfleet.llm.json_object import JsonObject
from evalfleet.records.evidence import Usage
from evalfleet.transcripts.events import TranscriptEvent
from evalfleet.transcripts.reader import JsonReader

_OVERFLOW_REASONS = ("prompt_too_long", "blocking_limit", "rapid_refill_breaker")
_USAGE_KEYS = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_MODEL_USAGE_KEYS = ("inputTokens", "outputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")


class ClaudeReader(JsonReader):
    shell_tools = ("Bash", "Monitor")
    read_tools = ("Read", "Grep")

    def __init__(self) -> None:
        super().__init__()
        # Each block of a message repeats its usage, and subagents' messages are interleaved.
        self._counted_ids: deque[str] = deque(maxlen=256)
        self._model = ""
        self._has_active_subagent = False

    def read_event(self, kind: str, event: JsonObject) -> Iterator[TranscriptEvent]:
        for parsed in self._read_by_kind(kind, event):
            parsed.parent_call_id = event.get_str("parent_tool_use_id")
            yield parsed

    def _read_by_kind(self, kind: str, event: JsonObject) -> Iterator[TranscriptEvent]:
        if kind == "assistant":
            yield from self._read_assistant(event)
        elif kind == "user":
            for block in event["message"].get_list("content"):
                if block.get_str("type") == "tool_result":
                    parts = [part.get_str("text") for part in block.get_list("content")]
                    output = block.get_str("content") or "\n".join(parts)
                    yield self.record_result(block.get_str("tool_use_id"), output, block.get_bool("is_error"))
        elif kind == "system":
            yield from self._read_system(event.get_str("subtype"), event)
        elif kind == "result":
            self._read_totals(event)
            yield from self._read_ending(event)

    def _read_system(self, subtype: str, event: JsonObject) -> Iterator[TranscriptEvent]:
        if subtype == "init":  # repeated when a background task resumes the agent
            self._model, self.summary.version = event.get_str("model"), event.get_str("claude_code_version") or None
            self.summary.is_done = False
            self.record_mcp_statuses(event, "mcp_servers")
        elif subtype == "api_retry":
            message = event.get_str("error") or "no response"
            yield self.record_error(message, event.get_int("error_status"), is_final=False)
        elif subtype == "background_tasks_changed":
            kinds = [task.get_str("task_type") for task in event.get_list("tasks")]
            self._has_active_subagent = any("agent" in kind or "workflow" in kind for kind in kinds)

    def _read_assistant(self, event: JsonObject) -> Iterator[TranscriptEvent]:
        message, is_subagent = event["message"], bool(event.get_str("parent_tool_use_id"))
        if event.get_bool("is_api_error_message") or event.get_str("error"):
            text = "\n".join(block.get_str("text") for block in message.get_list("content"))
            status = event.get_int("api_error_status")
            yield TranscriptEvent("error", self.line, text) if is_subagent else self.record_error(text, status)
            return
        if message["usage"] and message.get_str("id") not in self._counted_ids:
            self._counted_ids.extend(message.get_strs("id"))
            self.summary.add_usage(message.get_str("model") or self._model, _parse_usage(message["usage"]))
            self.summary.cost = None
        for block in message.get_list("content"):
            match block.get_str("type"):
                case "text":
                    yield from self.record_message(block.get_str("text"), is_subagent=is_subagent)
                case "thinking":
                    self.record_reply()
                    yield TranscriptEvent("thinking", self.line, block.get_str("thinking"))
                case "tool_use" | "server_tool_use":
                    yield self.record_call(block.get_str("name"), block.get_str("id"), block["input"])

    def _read_totals(self, result: JsonObject) -> None:
        """Replace the usage with the cumulative totals in `result`, which include subagents."""
        if models := result.get_dict("modelUsage"):
            self.summary.usage = {name: _parse_usage(model, _MODEL_USAGE_KEYS) for name, model in models.items()}
        elif _parse_usage(result["usage"]).total:
            self.summary.usage = {self._model: _parse_usage(result["usage"])}
        # Claude Code prices an unknown model at another model's rates.
        is_estimated = any(model.get_str("costBasis") == "unknown" for model in models.values())
        self.summary.cost = None if is_estimated else result.get_number("total_cost_usd")

    def _read_ending(self, result: JsonObject) -> Iterator[TranscriptEvent]:
        summary, reason, subtype = self.summary, result.get_str("terminal_reason"), result.get_str("subtype")
        text = result.get_str("result") or "\n".join(result.get_strs("errors"))
        summary.ending, summary.detail = None, ""
        if reason == "max_turns" or subtype == "error_max_turns":
            summary.ending = "max_turns"
        elif reason in _OVERFLOW_REASONS:
            summary.ending = "context_overflow"
        elif result.get_str("stop_reason") == "refusal":
            summary.ending = "refusal"
        elif not result.get_bool("is_error"):
            self.record_answer(text)
        elif reason == "api_error" or result.get_int("api_error_status") or subtype == "success" or "API Error" in text:
            self.record_error(text, result.get_int("api_error_status"))
        elif not summary.api_error:
            summary.ending = "exit_code"
        if summary.ending:
            summary.detail, summary.api_error = text, None
            yield TranscriptEvent("error", self.line, text or summary.ending)
        summary.is_done = not self._has_active_subagent


def _parse_usage(usage: JsonObject, keys: tuple[str, ...] = _USAGE_KEYS) -> Usage:
    uncached, output, cache_read, cache_write = map(usage.get_int, keys)
    return Usage(input=uncached, output=output, cache_read=cache_read, cache_write=cache_write)


READER = ClaudeReader
