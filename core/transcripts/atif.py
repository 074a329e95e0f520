"""Converting a trial's transcript to a trajectory in ATIF, the Agent Trajectory Interchange Format."""

import json
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evalfleet.records.evidence import AgentReport, Evidence
from evalfleet.records.harbor import StepResult
from evalfleet.records.plan import Arm
from evalfleet.transcripts import create_reader, read_events
from evalfleet.transcripts.events import TranscriptEvent
from evalfleet.transcripts.reader import JsonReader

TRAJECTORY = "trajectory.json"
_SCHEMA_VERSION = "ATIF-v1.8"
type _Json = dict[str, Any]


@dataclass
class _Step:
    source: str
    lines: list[str] = field(default_factory=list)
    is_plain_text: bool = False
    reasoning: list[str] = field(default_factory=list)
    calls: list[_Json] = field(default_factory=list)
    results: list[_Json] = field(default_factory=list)

    def to_json(self, step_id: int) -> _Json:
        optional = {
            "reasoning_content": "\n\n".join(self.reasoning),
            "tool_calls": self.calls,
            "observation": {"results": self.results} if self.results else None,
        }
        message = ("\n" if self.is_plain_text else "\n\n").join(self.lines)
        return {"step_id": step_id, "source": self.source, "message": message} | _drop_empty(optional)


class _TurnBuilder:
    """Groups the events of one agent process into steps: one for each model reply, with its tools' results."""

    def __init__(self, prompt: str, used_call_ids: set[str], *, is_plain_text: bool) -> None:
        self.steps = [_Step("user", [prompt])]
        self._used_call_ids = used_call_ids
        self._is_plain_text = is_plain_text
        self._pending_calls: dict[str, tuple[_Step, str]] = {}
        self._messages: set[str] = set()

    def add_event(self, event: TranscriptEvent) -> None:
        match event.kind:
            case "thinking":
                self._get_reply(allow_calls=False).reasoning.append(event.text)
            case "message":
                self._get_reply(allow_calls=False).lines.append(event.text)
                self._messages.add(event.text.strip())
            case "answer" if not self._is_plain_text and event.text.strip() not in self._messages:  # usually a repeat
                self.steps.append(_Step("agent", [event.text]))
            case "tool_call":
                self._add_call(event)
            case "tool_result":
                self._add_result(event)
            case "error":
                self.steps.append(_Step("system", [event.text]))
            case "text":
                if not self.steps[-1].is_plain_text:
                    # In a JSON transcript, a line of text is a diagnostic of the CLI.
                    self.steps.append(_Step("agent" if self._is_plain_text else "system", is_plain_text=True))
                self.steps[-1].lines.append(event.text)

    def _get_reply(self, *, allow_calls: bool) -> _Step:
        """Return the step of the current model reply, which starts anew after a tool's result."""
        step = self.steps[-1]
        if step.source != "agent" or step.is_plain_text or step.results or (step.calls and not allow_calls):
            self.steps.append(step := _Step("agent"))
        return step

    def _add_call(self, event: TranscriptEvent) -> None:
        call_id = event.call_id
        while not call_id or call_id in self._used_call_ids:  # some CLIs restart their ids, or have none
            call_id = f"{call_id or 'call'}-{len(self._used_call_ids)}"
        self._used_call_ids.add(call_id)
        step = self._get_reply(allow_calls=True)
        arguments = _parse_arguments(event.text)
        step.calls.append({"tool_call_id": call_id, "function_name": event.tool or "unknown", "arguments": arguments})
        self._pending_calls[event.call_id] = step, call_id

    def _add_result(self, event: TranscriptEvent) -> None:
        result: _Json = {"content": event.text} | ({"extra": {"is_error": True}} if event.failed else {})
        if event.call_id in self._pending_calls:
            step, result["source_call_id"] = self._pending_calls.pop(event.call_id)
        else:
            step = self._get_reply(allow_calls=True)
        step.results.append(result)


def _parse_arguments(text: str) -> _Json:
    try:
        arguments = json.loads(text)
        json.dumps(arguments, allow_nan=False)
    except ValueError, RecursionError:
        arguments = text
    return arguments if isinstance(arguments, dict) else {"input": arguments}


def _drop_empty(fields: _Json) -> _Json:
    return {name: value for name, value in fields.items() if value}


def build_trajectory(
    arm: Arm, report: AgentReport, session_id: str, turns: Iterable[tuple[str, Iterable[TranscriptEvent]]]
) -> _Json:
    """Return the trajectory of `turns`, each of which is a prompt and the events that the agent produced for it."""
    steps: list[_Step] = []
    used_call_ids: set[str] = set()
    is_plain_text = not isinstance(create_reader(report.transcript_format), JsonReader)
    for prompt, events in turns:
        builder = _TurnBuilder(prompt, used_call_ids, is_plain_text=is_plain_text)
        for event in events:
            builder.add_event(event)
        steps += builder.steps
    metrics: _Json = {"total_steps": len(steps)}
    if usage := report.usage:
        metrics |= {
            "total_prompt_tokens": usage.input + usage.cache_read + usage.cache_write,
            "total_completion_tokens": usage.output,
            "total_cached_tokens": usage.cache_read,
        }
    if report.cost is not None:
        metrics["total_cost_usd"] = report.cost
    return {
        "schema_version": _SCHEMA_VERSION,
        "session_id": session_id,
        "agent": {"name": arm.agent, "version": report.version or "unknown"} | _drop_empty({"model_name": arm.model}),
        "steps": [step.to_json(step_id) for step_id, step in enumerate(steps, 1)],
        "final_metrics": metrics,
        "extra": report.model_dump(include={"ending", "detail", "exit_code", "seconds"}),
    }


def write_trajectory(directory: Path, arm: Arm, evidence: Evidence) -> None:
    """Write the trajectory of a trial to `directory`, which holds its transcript."""
    report, name = evidence.agent, evidence.agent.transcript_file
    steps = evidence.steps or [StepResult(name="", prompt=evidence.prompt)]
    turns = [(step.prompt, list[TranscriptEvent]()) for step in steps]
    offsets = [step.line_offsets.get(name, 0) for step in steps[1:]]
    for event in read_events(directory / name, report.transcript_format) if name in evidence.files else ():
        turns[bisect_left(offsets, event.line)][1].append(event)
    trajectory = build_trajectory(arm, report, f"{evidence.run}/{evidence.trial}", turns)
    # A transcript's JSON may hold an unpaired surrogate, which strict parsers reject.
    with (directory / TRAJECTORY).open("w", encoding="utf-8", errors="replace") as file:
        json.dump(trajectory, file, indent=2, ensure_ascii=False)
        file.write("\n")
