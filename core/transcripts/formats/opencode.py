"""OpenCode's `run --format json`. It has no final event, so its steps are summed."""

from collections.abc import Iterator

from evalfleet.llm.json_object import JsonObject
from evalfleet.records.evidence import Usage
from evalfleet.transcripts.events import TranscriptEvent, TranscriptSummary
from evalfleet.transcripts.reader import JsonReader


class OpenCodeReader(JsonReader):
    shell_tools = ("bash",)
    read_tools = ("read", "grep")
    # After an apparently final step, it may compact its context and continue.
    grace_seconds = 10.0

    def read_event(self, kind: str, event: JsonObject) -> Iterator[TranscriptEvent]:
        part = event["part"]
        if kind == "text":
            yield from self.record_message(part.get_str("text"))
        elif kind == "reasoning":
            yield TranscriptEvent("thinking", self.line, part.get_str("text"))
        elif kind == "tool_use":
            state = part["state"]
            yield self.record_call(part.get_str("tool"), part.get_str("callID"), state["input"])
            failed = state.get_str("status") == "error" or bool(state["metadata"].get_int("exit"))
            yield self.record_result(part.get_str("callID"), state.get_str("output", "error"), failed)
        elif kind == "step_start":
            self.summary.is_done = False
        elif kind == "step_finish":
            _add_step_usage(self.summary, part)
            if part.get_str("reason") == "stop":
                self.record_answer()
        elif kind == "error":
            name, data = event["error"].get_str("name"), event["error"]["data"]
            yield self.record_error(f"{name}: {data.get_str('message')}", data.get_int("statusCode"))


def _add_step_usage(summary: TranscriptSummary, step: JsonObject) -> None:
    tokens, cache = step["tokens"], step["tokens"]["cache"]
    output = tokens.get_int("output") + tokens.get_int("reasoning")
    cache_read, cache_write = cache.get_int("read"), cache.get_int("write")
    usage = Usage(input=tokens.get_int("input"), output=output, cache_read=cache_read, cache_write=cache_write)
    summary.add_usage(step.get_str("modelID"), usage)
    summary.cost = (summary.cost or 0) + step.get_number("cost")


READER = OpenCodeReader
