from hypothesis import given
from hypothesis import strategies as st

from evalfleet.reports.dashboard.transcript_entries import iter_entries
from evalfleet.transcripts import read_events
from evalfleet.transcripts.events import TranscriptEvent
from tests.support.transcripts import to_jsonl

_IDS = st.sampled_from(["", "a", "b", "c"])
_EVENTS = st.lists(st.tuples(st.sampled_from(["message", "tool_call", "tool_result"]), _IDS, _IDS), max_size=30)


@given(_EVENTS)
def test_every_event_is_in_one_entry_and_a_result_follows_a_call_with_its_ids(specs):
    events = [
        TranscriptEvent(kind, index, call_id=call_id, parent_call_id=parent, index=index)
        for index, (kind, call_id, parent) in enumerate(specs)
    ]
    entries = list(iter_entries(events))
    pairs = [(entry["index"], entry["result"]["index"]) for entry in entries if "result" in entry]
    assert sorted([entry["index"] for entry in entries] + [result for _, result in pairs]) == list(range(len(events)))
    assert all(call < result and specs[call] == ("tool_call", *specs[result][1:]) for call, result in pairs)
    assert all(bool(entry["depth"]) == bool(events[entry["index"]].parent_call_id) for entry in entries)


def test_a_copilot_subagent_is_nested_under_the_call_that_started_it(tmp_path):
    events = [
        {"type": "tool.execution_start", "data": {"toolCallId": "c", "toolName": "task"}},
        {"type": "subagent.started", "agentId": "a", "data": {"toolCallId": "c"}},
        {"type": "assistant.message", "data": {"content": "main"}},
        {"type": "assistant.message", "agentId": "a", "data": {"content": "nested"}},
    ]
    (tmp_path / "log").write_text(to_jsonl(events))
    entries = list(iter_entries(read_events(tmp_path / "log", "copilot")))
    assert [(entry["index"], entry["depth"], entry["lines"]) for entry in entries] == [
        (1, 0, (1, 1)),
        (3, 1, (4, 4)),
        (2, 0, (2, 3)),
    ]
