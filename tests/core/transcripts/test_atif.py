import json
import subprocess
import sys
from pathlib import Path

import pytest
from atif.v1 import Trajectory
from hypothesis import given
from hypothesis import strategies as st

import evalfleet
from evalfleet.records.evidence import AgentReport, Usage
from evalfleet.records.plan import Arm
from evalfleet.transcripts import create_reader
from evalfleet.transcripts.atif import build_trajectory
from evalfleet.transcripts.events import TranscriptEvent
from tests.support.transcripts import TRANSCRIPTS, to_jsonl


def convert_transcript(transcript_format, text, **report_fields):
    reader = create_reader(transcript_format)
    events = [*reader.feed(text.encode()), *reader.close()]
    report = AgentReport(transcript_format=transcript_format, **report_fields)
    trajectory = build_trajectory(Arm(agent=transcript_format, model="m"), report, "s", [("Count.", events)])
    return Trajectory.model_validate(trajectory)


@pytest.mark.parametrize("transcript_format", TRANSCRIPTS)
def test_each_format_gives_the_prompt_the_call_with_its_result_and_the_answer(transcript_format):
    steps = convert_transcript(transcript_format, to_jsonl(TRANSCRIPTS[transcript_format])).steps
    assert (steps[0].source, steps[0].message) == ("user", "Count.")
    (step, call), *others = [
        (step, call)
        for step in steps
        for call in step.tool_calls or ()
        if "grep -c" in call.arguments.get("command", "")
    ]
    (result,) = [result for result in step.observation.results if result.source_call_id == call.tool_call_id]
    assert (others, result.content, result.extra) == ([], "0", {"is_error": True})
    assert [step.source for step in steps if "Done." in step.message] == ["agent"]


def test_plain_text_is_one_message_of_the_agent():
    steps = convert_transcript("text", "one\ntwo\n").steps
    assert [(step.source, step.message) for step in steps] == [("user", "Count."), ("agent", "one\ntwo")]


def test_octo_has_its_tools_and_its_answer_once():
    steps = convert_transcript("octo", "↳ terminal: ls\n↳ terminal ✓ a.txt\nDone.\n").steps
    assert [call.function_name for call in steps[1].tool_calls] == ["terminal"]
    assert [(step.source, step.message) for step in steps[2:]] == [("agent", "Done.")]


def test_prompt_tokens_include_cached_tokens():
    usage = Usage(input=1, output=20, cache_read=300, cache_write=4000)
    totals = convert_transcript("text", "", usage=usage, cost=0.5).final_metrics
    assert (totals.total_prompt_tokens, totals.total_cached_tokens, totals.total_completion_tokens) == (4301, 300, 20)
    assert totals.total_cost_usd == 0.5


EVENTS = st.builds(
    TranscriptEvent,
    kind=st.sampled_from(["message", "thinking", "tool_call", "tool_result", "answer", "error", "text"]),
    line=st.just(1),
    text=st.sampled_from(["", "x", "{}", '{"a": NaN}', '{"a": 1e999}', "[1]", '{"a": 1}']),
    call_id=st.sampled_from(["", "a", "a-1", "b"]),
)


@given(st.lists(st.lists(EVENTS, max_size=12), min_size=1, max_size=2), st.sampled_from(["text", "claude"]))
def test_any_events_give_a_valid_trajectory_with_every_call_and_result(turns, transcript_format):
    report = AgentReport(transcript_format=transcript_format)
    document = build_trajectory(Arm(agent="command"), report, "s", [("p", events) for events in turns])
    steps = Trajectory.model_validate_json(json.dumps(document, allow_nan=False)).steps
    kinds = [event.kind for events in turns for event in events]
    assert len({call.tool_call_id for step in steps for call in step.tool_calls or ()}) == kinds.count("tool_call")
    assert sum(len(step.observation.results) for step in steps if step.observation) == kinds.count("tool_result")


def test_pull_writes_a_trajectory_that_atif_validates_for_every_agent(api_environment):
    transcript = to_jsonl(TRANSCRIPTS["claude"]).replace("Done.", "Done \\ud800.")
    files = {
        "task.yaml": "prompt: p",
        "verify.sh": "true",
        "solutions/reference.sh": "echo solved",
        "repo/t": transcript,
    }
    suite = api_environment.suite({f"t/{name}": content for name, content in files.items()})
    agents = ["noop", "reference", "command"]
    evalfleet.run_suite(suite, agent=agents, agent_cmd=["cat", "t"], transcript_format="claude", trials=1)
    paths = [directory / "trajectory.json" for directory in api_environment.pull().values()]
    subprocess.run([Path(sys.executable).with_name("atif"), "validate", *paths], check=True)
    trajectories = [json.loads(path.read_text()) for path in paths]
    assert {item["agent"]["name"]: len(item["steps"]) for item in trajectories} == {
        "noop": 1,
        "reference": 2,
        "command": 3,
    }
