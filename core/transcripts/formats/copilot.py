"""Copilot's `--output-format json`."""

from collections.abc import Iterator

from evalfleet.llm.json_object import JsonObject
from evalfleet.transcripts.events import TranscriptEvent
from evalfleet.transcripts.reader import JsonReader


class CopilotReader(JsonReader):
    shell_tools = ("bash",)
    read_tools = ("view", "grep", "rg")

    def __init__(self) -> None:
        super().__init__()
        self._call_ids_by_agent: dict[str, str] = {}

    def read_event(self, kind: str, event: JsonObject) -> Iterator[TranscriptEvent]:
        agent_id = event.get_str("agentId")
        if kind == "subagent.started" and agent_id:
            self._call_ids_by_agent[agent_id] = event["data"].get_str("toolCallId") or agent_id
        for parsed in self._read_by_kind(kind, event):
            parsed.parent_call_id = self._call_ids_by_agent.get(agent_id, agent_id)
            yield parsed

    def _read_by_kind(self, kind: str, event: JsonObject) -> Iterator[TranscriptEvent]:
        error = self.summary.api_error
        data, is_subagent = event["data"], bool(event.get_str("agentId"))
        if kind == "assistant.message":
            yield from self.record_message(data.get_str("content"), is_subagent=is_subagent)
        elif kind == "assistant.reasoning":
            yield TranscriptEvent("thinking", self.line, data.get_str("content"))
        elif kind == "tool.execution_start":
            arguments = data["arguments"] or JsonObject({"input": data.get_str("arguments")})
            yield self.record_call(data.get_str("toolName"), data.get_str("toolCallId"), arguments)
        elif kind == "tool.execution_complete":
            # `success` is true for a command that failed.
            failed = not data.get_bool("success") or bool(data["shellExecution"].get_int("exitCode"))
            output = data["result"].get_str("content") or data["error"].get_str("message")
            yield self.record_result(data.get_str("toolCallId"), output, failed)
        elif kind == "session.mcp_servers_loaded":
            self.record_mcp_statuses(data, "servers")
        elif kind == "model.call_failure" and not is_subagent:
            yield self.record_error(data.get_str("errorMessage"), data.get_int("statusCode"), is_final=False)
        elif kind == "session.error" and not is_subagent:
            message = f"{data.get_str('errorType')}: {data.get_str('message')}"
            yield self.record_error(message, data.get_int("statusCode"))
        elif kind == "result" and not event.get_int("exitCode") and not (error and error.is_final):
            self.record_answer()


READER = CopilotReader
