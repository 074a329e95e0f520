"""`tool-call`: a tool that the agent must, or must not, have called."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import Field

from evalfleet.errors import HarnessError
from evalfleet.graders.answers import read_transcript
from evalfleet.graders.base import GradingContext
from evalfleet.graders.execution.static import ContextSnapshot, StaticGrader
from evalfleet.graders.files.regexes import Regex, find_matches
from evalfleet.records.base import Signals
from evalfleet.records.task import OneOrMore
from evalfleet.records.verdict import Verdict
from evalfleet.store import layout
from evalfleet.transcripts import TEXT
from evalfleet.transcripts.events import TranscriptEvent

_SOLUTION_PREFIX = "tool-call: "
_MAX_LISTED_TOOLS = 10


class ToolCallGrader(StaticGrader):
    tool: OneOrMore[Annotated[str, Field(pattern=r"^\S+$")]] = Field(min_length=1)
    """Names or globs, such as `mcp__docs__*`. A call of any of them counts."""
    arguments: Regex | None = None
    """Count only calls whose arguments, as JSON, match this."""
    called: bool = True
    """False passes only if no call counts."""

    def fetch(self, context: GradingContext) -> ContextSnapshot:
        return ContextSnapshot(context, before=False, after=False, files=layout.LIVE_FILES)

    def check(self, context: GradingContext) -> Verdict:
        call_counts, matches = Counter[str](), list[tuple[str, int]]()
        for call in _iter_calls(context):
            call_counts[call.tool] += 1
            if self._is_match(call):
                matches.append((call.tool, call.line))
        signals: Signals = {"matching_calls": len(matches)}
        if matches:
            return Verdict(self.called, "called {} (transcript line {})".format(*matches[0]), signals)
        condition = f" with arguments that match /{self.arguments}/" if self.arguments else ""
        others = ", ".join(tool[:100] for tool, _ in call_counts.most_common(_MAX_LISTED_TOOLS)) or "no tool"
        return Verdict(
            not self.called, f"never called {' or '.join(self.tool)}{condition}\nIt called {others}.", signals
        )

    def _is_match(self, call: TranscriptEvent) -> bool:
        if not any(fnmatchcase(call.tool, pattern) for pattern in self.tool):
            return False
        return not self.arguments or bool(find_matches(self.arguments, call.text, f"transcript line {call.line}"))


def _iter_calls(context: GradingContext) -> Iterator[TranscriptEvent]:
    transcript_format = context.evidence.agent.transcript_format
    if transcript_format == TEXT and context.arm.agent == "command":
        raise HarnessError(
            "a plain-text transcript does not show the agent's tool calls; give --transcript-format, "
            "or pass its model's key with --pass-env"
        )
    for event in read_transcript(context):
        if event.kind == "tool_call":
            yield _name_mcp_call(event) if transcript_format == "codex" else event
        elif transcript_format == TEXT and event.text.startswith(_SOLUTION_PREFIX):  # a solution has no tools
            tool, _, arguments = event.text.removeprefix(_SOLUTION_PREFIX).partition(" ")
            yield TranscriptEvent("tool_call", event.line, arguments, tool)


def _name_mcp_call(call: TranscriptEvent) -> TranscriptEvent:
    """Codex reports every MCP tool as `mcp_tool_call`, with its server and name among the arguments."""
    with suppress(ValueError, KeyError, RecursionError):
        if call.tool == "mcp_tool_call":
            fields = json.loads(call.text)
            call.tool = f"mcp__{fields['server']}__{fields['tool']}"
            call.text = json.dumps(fields.get("arguments"), ensure_ascii=False)
    return call
