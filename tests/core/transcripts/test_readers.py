import json
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalfleet.records.evidence import Usage
from evalfleet.transcripts import create_reader
from tests.support.transcripts import COMMAND, TRANSCRIPTS, build_claude_message, build_claude_result, to_jsonl

for_each_format = pytest.mark.parametrize("name", TRANSCRIPTS)
ARBITRARY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "text"]), inner),
    max_leaves=3,
)


def parse_transcript(name, text, chunk_size=1 << 16):
    reader, data = create_reader(name), text.encode()
    events = [
        event for offset in range(0, len(data), chunk_size) for event in reader.feed(data[offset : offset + chunk_size])
    ]
    return [*events, *reader.close()], reader.summary


@for_each_format
def test_every_format_parses_to_the_same_events(name):
    events, summary = parse_transcript(name, to_jsonl(TRANSCRIPTS[name]))
    (call,) = [event for event in events if event.command]
    (result,) = [event for event in events if event.kind == "tool_result" and event.call_id == call.call_id]
    assert (call.command, result.text, result.failed) == (COMMAND, "0", True)
    assert [path for event in events for path in event.files_read] == ([] if name == "codex" else ["notes.txt"])
    assert [event.text for event in events if event.kind == "answer"] == ["Done."]
    assert list(summary.usage.values()) == ([] if name == "copilot" else [Usage(input=120, cache_read=80, output=40)])
    assert (summary.cost, summary.api_error) == (0.25 if name in ("claude", "opencode") else None, None)


@for_each_format
@given(chunk_size=st.integers(1, 300))
def test_parsing_is_independent_of_chunk_size_line_endings_and_bom(name, chunk_size):
    text = to_jsonl(TRANSCRIPTS[name])
    assert parse_transcript(name, "\ufeff" + text.replace("\n", "\r\n").rstrip(), chunk_size) == parse_transcript(
        name, text
    )


@for_each_format
def test_invalid_lines_and_unknown_events_do_not_affect_calls_or_usage(name):
    invalid_lines = 'Warning: é\n\n[1]\n{"type": "new_in_version_9"}\n{"cut": \n' + "[" * 5000 + "\n"
    events, summary = parse_transcript(name, "".join(invalid_lines + to_jsonl([event]) for event in TRANSCRIPTS[name]))
    assert summary == parse_transcript(name, to_jsonl(TRANSCRIPTS[name]))[1]
    assert [event.command for event in events if event.command] == [COMMAND]
    assert (events[0].kind, events[0].text, events[0].line) == ("text", "Warning: é", 1)


@for_each_format
@given(data=st.data())
def test_wrongly_typed_values_yield_serializable_events(name, data):
    def corrupt(value):
        if data.draw(st.integers(0, 7)) == 7:
            return data.draw(ARBITRARY_JSON)
        if isinstance(value, dict):
            return {key: corrupt(inner) for key, inner in value.items()}
        return [corrupt(inner) for inner in value] if isinstance(value, list) else value

    events, summary = parse_transcript(name, to_jsonl(corrupt(event) for event in TRANSCRIPTS[name]))
    for event in events:
        assert all(isinstance(text, str) for text in (event.text, event.tool, event.call_id, *event.files_read))
        assert json.dumps(asdict(event), ensure_ascii=False).encode()
    assert all(count >= 0 for usage in summary.usage.values() for _, count in usage)


def test_truncated_claude_transcript_counts_usage_once_per_message():
    events, summary = parse_transcript("claude", to_jsonl(TRANSCRIPTS["claude"])[:-40])
    assert summary.usage == {"claude-sonnet-4-5": Usage(input=120, cache_read=80, output=2)}
    assert (summary.is_done, summary.cost, events[-1].kind) == (False, None, "text")


def test_claude_is_done_after_its_subagents_and_uses_the_last_totals():
    def build_tasks_event(*kinds):
        return {
            "type": "system",
            "subtype": "background_tasks_changed",
            "tasks": [{"task_type": kind} for kind in kinds],
        }

    first = [build_tasks_event("local_agent", "local_bash"), build_claude_result(0.25)]
    assert not parse_transcript("claude", to_jsonl(first))[1].is_done
    later = [
        build_tasks_event("local_bash"),
        *build_claude_message(3, {"type": "text", "text": "More."}),
        build_claude_result(0.5),
        build_tasks_event(),
    ]
    summary = parse_transcript("claude", to_jsonl(first + later))[1]
    assert (summary.is_done, summary.cost, summary.usage["claude-sonnet-4-5"].total) == (True, 0.5, 240)


def test_octo_answer_is_the_text_after_the_last_tool_result():
    events, _ = parse_transcript(
        "octo", "Looking.\n↳ terminal: command=ls\n│ a.txt\n↳ terminal ✗ (3ms) — no\nAll\ndone.\n"
    )
    tools = [(event.kind, event.tool, event.failed) for event in events if event.tool]
    assert tools == [("tool_call", "terminal", False), ("tool_result", "terminal", True)]
    assert (events[-1].kind, events[-1].text) == ("answer", "All\ndone.")
