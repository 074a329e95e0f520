"""Base classes of the transcript readers, which parse bytes incrementally and buffer at most one line."""

import posixpath
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from typing import ClassVar

from evalfleet.llm.errors import ApiError
from evalfleet.llm.json_object import JsonObject, parse_object
from evalfleet.transcripts.events import TranscriptEvent, TranscriptSummary

# Exceeds any model reply. A longer line is truncated.
MAX_LINE_BYTES = 8 << 20
_MAX_ERROR_LENGTH = 2000
_PATH_KEYS = ("file_path", "filePath", "absolute_path", "path", "dir_path", "paths")
_API_ERROR_LINE = re.compile(
    r"(?i)API Error|api[ _-]?key|/login|unauthorized|authenticat|rate[ _-]?limit|overloaded|too many requests"
    r"|ECONNREFUSED|connection (error|refused)|\b(HTTP|status)\D{0,12}[45]\d\d\b"
)


class TranscriptReader:
    """The reader for plain text."""

    grace_seconds: ClassVar[float] = 2.0
    """How long a CLI may run after its final result, to exit or to resume for a finished background task."""

    def __init__(self) -> None:
        self.summary = TranscriptSummary()
        self.line = 0
        self.answer: TranscriptEvent | None = None
        self._partial = bytearray()

    def feed(self, chunk: bytes) -> Iterator[TranscriptEvent]:
        *lines, rest = chunk.split(b"\n")
        for line in lines:
            if self._partial:
                line, self._partial = bytes(self._partial) + line, bytearray()
            self.line += 1
            yield from self.read_line(line)
        self._partial += rest[: MAX_LINE_BYTES - len(self._partial)]

    def close(self) -> Iterator[TranscriptEvent]:
        if self._partial:
            yield from self.feed(b"\n")
        if self.answer:
            yield self.answer

    def read_line(self, line: bytes) -> Iterator[TranscriptEvent]:
        yield TranscriptEvent("text", self.line, line.decode(errors="replace").removesuffix("\r"))

    def transcribe_stdout(self, chunk: bytes) -> bytes:
        """Return what a `chunk` of a live program's stdout adds to its transcript."""
        return chunk

    def transcribe_stderr(self, chunk: bytes) -> bytes:
        """Return what a `chunk` of a live program's stderr adds to its transcript."""
        return b""

    def read_exit(self, code: int, stderr: str) -> None:
        """Record an API error that only the exit `code` and `stderr` show."""

    def record_reply(self) -> None:
        self.summary.has_replied, self.summary.is_done, self.summary.api_error = True, False, None

    def record_error(self, message: str, status: int = 0, *, is_final: bool = True) -> TranscriptEvent:
        attempt_count = self.summary.api_error.attempt_count + 1 if self.summary.api_error else 1
        # Truncate between words, since part of a key would not be masked.
        prefix = message[:_MAX_ERROR_LENGTH].rpartition(" ")[0] if len(message) > _MAX_ERROR_LENGTH else message
        self.summary.api_error = ApiError(prefix, status or None, is_final, attempt_count, self.summary.has_replied)
        return TranscriptEvent("error", self.line, message)

    def read_startup_error(self, code: int, output: str) -> None:
        """Record an API error at start-up, which a CLI may report only in plain text."""
        line = next(filter(_API_ERROR_LINE.search, reversed(output.splitlines())), None)
        if code and line and not (self.summary.has_replied or self.summary.is_done or self.summary.api_error):
            self.record_error(line)


class JsonReader(TranscriptReader, ABC):
    """The base reader for JSON Lines. Other lines are text, and objects of an unknown type are ignored."""

    shell_tools: ClassVar[tuple[str, ...]] = ()
    read_tools: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        super().__init__()
        self._last_message = ""
        self._plain_lines: deque[str] = deque(maxlen=3)

    @abstractmethod
    def read_event(self, kind: str, event: JsonObject) -> Iterator[TranscriptEvent]: ...

    def is_shell_tool(self, tool: str) -> bool:
        return tool in self.shell_tools

    def is_read_tool(self, tool: str) -> bool:
        return tool in self.read_tools

    def read_line(self, line: bytes) -> Iterator[TranscriptEvent]:
        if event := parse_object(line):
            yield from self.read_event(event.get_str("type"), event)
        elif line.strip():
            if len(line) < _MAX_ERROR_LENGTH:
                self._plain_lines.append(line.decode(errors="replace"))
            yield from super().read_line(line)

    def read_exit(self, code: int, stderr: str) -> None:
        self.read_startup_error(code, "\n".join([*self._plain_lines, stderr]))

    def record_mcp_statuses(self, report: JsonObject, key: str) -> None:
        """Record the servers listed under `key`, unless the model has replied and so may have changed them."""
        if key in report.raw and self.summary.mcp_statuses is None and not self.summary.has_replied:
            self.summary.mcp_statuses = {item.get_str("name"): item.get_str("status") for item in report.get_list(key)}

    def record_message(self, text: str, *, is_subagent: bool = False) -> Iterator[TranscriptEvent]:
        self.record_reply()
        if text:
            self._last_message = self._last_message if is_subagent else text
            yield TranscriptEvent("message", self.line, text)

    def record_call(self, tool: str, call_id: str, arguments: JsonObject) -> TranscriptEvent:
        self.record_reply()
        event = TranscriptEvent("tool_call", self.line, str(arguments), tool, call_id)
        if self.is_shell_tool(tool):
            event.command = arguments.get_str("command", "cmd")
            event.cwd = arguments.get_str("workdir", "dir_path", "directory", "cwd") or None
        elif self.is_read_tool(tool):
            event.files_read = arguments.get_strs(*_PATH_KEYS)
            # A search's glob may include a directory.
            if "/" in (glob := arguments.get_str("glob", "include", "include_pattern")) and glob[0] not in "*!":
                event.files_read = [posixpath.join(root, glob) for root in event.files_read or [""]]
        return event

    def record_result(self, call_id: str, output: str, failed: bool) -> TranscriptEvent:
        return TranscriptEvent("tool_result", self.line, output, call_id=call_id, failed=failed)

    def record_answer(self, text: str = "") -> None:
        self.summary.is_done, self.summary.api_error = True, None
        if text := text or self._last_message:
            self.answer = TranscriptEvent("answer", self.line, text)
