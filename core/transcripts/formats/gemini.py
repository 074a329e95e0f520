"""Gemini CLI's `--output-format stream-json`."""

import re
from collections.abc import Iterator

from evalfleet.llm.json_object import JsonObject
from evalfleet.llm.usage import split_cached_usage
from evalfleet.transcripts.events import TranscriptEvent
from evalfleet.transcripts.reader import MAX_LINE_BYTES, JsonReader

_RETRY = re.compile(r"(?m)^Attempt \d+ failed.*")
# The CLI exits with the HTTP status modulo 256.
_STATUS_BY_EXIT_CODE = {status % 256: status for status in (400, 401, 402, 403, 404, 413, 429, 500, 502, 503, 504)}


class GeminiReader(JsonReader):
    shell_tools = ("run_shell_command",)
    read_tools = ("read_file", "read_many_files", "grep_search", "search_file_content")

    def __init__(self) -> None:
        super().__init__()
        self._model = ""
        self._deltas = bytearray()
        self._first_delta_line = 0

    def read_event(self, kind: str, event: JsonObject) -> Iterator[TranscriptEvent]:
        if kind == "message" and event.get_str("role") == "assistant":
            self.record_reply()
            self._first_delta_line = self._first_delta_line if self._deltas else self.line
            self._deltas += event.get_str("content").encode()
            if len(self._deltas) < MAX_LINE_BYTES:
                return
        yield from self._flush_message()
        if kind == "init":
            self._model = event.get_str("model")
        elif kind == "tool_use":
            call = self.record_call(event.get_str("tool_name"), event.get_str("tool_id"), event["parameters"])
            if call.tool == "read_many_files":
                call.files_read += event["parameters"].get_strs("include")
            yield call
        elif kind == "tool_result":
            output = event.get_str("output") or event["error"].get_str("message")
            yield self.record_result(event.get_str("tool_id"), output, event.get_str("status") == "error")
        elif kind == "error":
            yield TranscriptEvent("error", self.line, event.get_str("message"))
        elif kind == "result":
            yield from self._read_result(event)

    def close(self) -> Iterator[TranscriptEvent]:
        yield from super().close()
        yield from self._flush_message()

    def transcribe_stderr(self, chunk: bytes) -> bytes:
        for retry in _RETRY.findall(chunk.decode(errors="replace")):  # reported only on stderr
            if not self.summary.is_done:
                self.record_error(retry, is_final=False)
        return b""

    def read_exit(self, code: int, stderr: str) -> None:
        super().read_exit(code, stderr)
        if self.summary.api_error and code in _STATUS_BY_EXIT_CODE:
            self.summary.api_error.status = _STATUS_BY_EXIT_CODE[code]

    def _flush_message(self) -> Iterator[TranscriptEvent]:
        if self._deltas:
            text, self._deltas = self._deltas.decode(), bytearray()
            self._last_message = text
            yield TranscriptEvent("message", self._first_delta_line, text)

    def _read_result(self, result: JsonObject) -> Iterator[TranscriptEvent]:
        for name, stats in (result["stats"].get_dict("models") or {self._model: result["stats"]}).items():
            # Thinking is billed as output, and appears only in the total.
            prompt = stats.get_int("input_tokens")
            output = max(stats.get_int("output_tokens"), stats.get_int("total_tokens") - prompt)
            self.summary.usage[name] = split_cached_usage(prompt, output, stats.get_int("cached"))
        kind, message = result["error"].get_str("type"), result["error"].get_str("message")
        if result.get_str("status") != "error":
            self.record_answer()
        elif "API Error" in message or kind == "FatalAuthenticationError":
            yield self.record_error(message)
        else:
            self.summary.ending = "max_turns" if kind == "FatalTurnLimitedError" else "exit_code"
            self.summary.detail, self.summary.api_error = message, None
            yield TranscriptEvent("error", self.line, message)
        self.summary.is_done = True


READER = GeminiReader
