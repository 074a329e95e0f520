"""The format-independent events and summary of a transcript."""

from dataclasses import dataclass, field
from typing import Literal

from evalfleet.llm.errors import ApiError
from evalfleet.records.evidence import TerminationReason, Usage


@dataclass(slots=True)
class TranscriptEvent:
    kind: Literal["message", "thinking", "tool_call", "tool_result", "answer", "error", "text"]
    """`message` is assistant text, `answer` the final answer, and `text` a line in no known format."""
    line: int
    """The line number in the raw transcript, from 1."""
    text: str = ""
    """For a tool call, its arguments as JSON; for a result, its output."""
    tool: str = ""
    call_id: str = ""
    command: str | None = None
    """For a shell tool, the command as the agent wrote it."""
    cwd: str | None = None
    """For a shell tool, the working directory in its arguments."""
    files_read: list[str] = field(default_factory=list)
    """The path arguments of a read or search tool."""
    failed: bool = False
    parent_call_id: str = ""
    """For a subagent's event, the `call_id` of the call that started the subagent."""
    index: int = 0
    """Its position among the events that `read_events` yields, from 1. Several events may share a `line`."""


@dataclass
class TranscriptSummary:
    has_replied: bool = False
    is_done: bool = False
    """Whether the CLI has emitted its final result."""
    ending: TerminationReason | None = None
    detail: str = ""
    api_error: ApiError | None = None
    """The latest API error, unless a reply has followed it."""
    version: str | None = None
    usage: dict[str, Usage] = field(default_factory=dict)
    """By model. The name is empty when the CLI does not report it."""
    cost: float | None = None
    """In US dollars, as reported by the CLI."""
    mcp_statuses: dict[str, str] | None = None
    """Each MCP server's status by name, from the CLI's first report before the model replied."""

    def add_usage(self, model: str, usage: Usage) -> None:
        self.usage[model] = self.usage.get(model, Usage()) + usage
