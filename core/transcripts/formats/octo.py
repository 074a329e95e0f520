"""octo's `--plain` output: the model's text on stdout, and a line for each tool's start and end on stderr.

The transcript holds both. octo truncates tool arguments, so they are not parsed.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterator

from evalfleet.records.evidence import TerminationReason
from evalfleet.transcripts.events import TranscriptEvent
from evalfleet.transcripts.reader import MAX_LINE_BYTES, TranscriptReader

_TOOL = re.compile(r"↳ (?!hook: )(\S+?)(?:: | ([✓✗]) ?)(.*)")
_TOOL_PREFIXES = ("↳ ".encode(), "│ ".encode())
# octo appends this to the model's last line, and exits 0.
_STOPPED = re.compile(r"\[octo\] Stopped: .*")
_ENDINGS: dict[str, TerminationReason] = {"max-turns limit": "max_turns", "output-token cap": "max_tokens"}
_ERROR = re.compile(r"(?m)^(?:error|octo): (.*)")
# The errors of octo's provider clients, after any prefixes such as "anthropic: ".
_PROVIDER_ERROR = re.compile(
    r"(?:[\w\[\] ]+: )*?(?:HTTP \d{3}|send(?: stream)?:|stream (?:error|ended|read)|parse stream"
    r"|(?:read|read error|decode) response|response has no choices)"
)
_MAX_ANSWER_BYTES = 1 << 20


class OctoReader(TranscriptReader):
    def __init__(self) -> None:
        super().__init__()
        self._open_calls: defaultdict[str, deque[str]] = defaultdict(deque)
        self._answer_text = bytearray()
        self._stop_message = ""
        self._stderr_tail = b""
        self._is_line_start = True

    def transcribe_stdout(self, chunk: bytes) -> bytes:
        """Indent a line that could be mistaken for a tool line. `chunk` may end inside its prefix."""
        lines = chunk.split(b"\n")
        for index, line in enumerate(lines):
            starts_line = index > 0 or self._is_line_start
            if starts_line and line and any(prefix.startswith(line[: len(prefix)]) for prefix in _TOOL_PREFIXES):
                lines[index] = b" " + line
        self._is_line_start = chunk.endswith(b"\n") if chunk else self._is_line_start
        return b"\n".join(lines)

    def transcribe_stderr(self, chunk: bytes) -> bytes:
        *lines, tail = (self._stderr_tail + chunk).split(b"\n")
        self._stderr_tail = tail[:MAX_LINE_BYTES]
        tool_lines = b"".join(line + b"\n" for line in lines if line.startswith(_TOOL_PREFIXES))
        if tool_lines and not self._is_line_start:  # octo ends the model's line on stderr
            tool_lines, self._is_line_start = b"\n" + tool_lines, True
        return tool_lines

    def read_line(self, line: bytes) -> Iterator[TranscriptEvent]:
        text = line.decode(errors="replace")
        if tool := _TOOL.fullmatch(text):
            self.summary.has_replied = True
            self._answer_text.clear()
            yield self._read_tool_line(*tool.groups())
        elif line.startswith(_TOOL_PREFIXES):  # a tool's output, or a hook's notice
            yield TranscriptEvent("text", self.line, text)
        elif not text.startswith("⋯"):
            yield from self._read_model_text(text)

    def _read_tool_line(self, name: str, mark: str | None, text: str) -> TranscriptEvent:
        open_calls = self._open_calls[name]  # all calls of one reply start before any of them ends
        if mark:
            call_id = open_calls.popleft() if open_calls else ""
            return TranscriptEvent("tool_result", self.line, text, name, call_id, failed=mark == "✗")
        open_calls.append(str(self.line))
        return TranscriptEvent("tool_call", self.line, text, name, str(self.line))

    def _read_model_text(self, text: str) -> Iterator[TranscriptEvent]:
        stop_match = _STOPPED.search(text)
        if text.strip():
            self.summary.has_replied, self._stop_message = True, stop_match[0] if stop_match else ""
        model_text = text[: stop_match.start()] if stop_match else text
        if model_text or not stop_match:
            if len(self._answer_text) < _MAX_ANSWER_BYTES:
                self._answer_text += model_text.encode() + b"\n"
            yield TranscriptEvent("text", self.line, model_text)
        if stop_match:
            yield TranscriptEvent("error", self.line, stop_match[0])

    def close(self) -> Iterator[TranscriptEvent]:
        yield from super().close()
        if answer := self._answer_text.decode(errors="replace").strip():
            yield TranscriptEvent("answer", self.line, answer)

    def read_exit(self, code: int, stderr: str) -> None:
        if code == 0:
            self.summary.ending = next((_ENDINGS[text] for text in _ENDINGS if text in self._stop_message), None)
            self.summary.detail = self._stop_message
        # Tools' output is on stderr too, but a failed turn always ends with octo's own error and exit code 1.
        elif code == 1 and (errors := _ERROR.findall(stderr)) and _PROVIDER_ERROR.match(errors[-1]):
            self.record_error(errors[-1])
        self.read_startup_error(code, stderr)


READER = OctoReader
