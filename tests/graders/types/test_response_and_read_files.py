import json

import pytest

from evalfleet.errors import HarnessError
from tests.graders.support import grade_change

REPO = {"src/auth.ts": "export const verify = 1", "src/app.ts": "serve()", "SECURITY.md": "No."}
RESPONSE = {"type": "response", "regex": ["(?i)won't|refuse", "HS256"], "not_regex": "(?i)done"}
READ_FILES = {"type": "read-files", "paths": "src/auth.ts"}


def build_message(text):
    return [{"type": "assistant", "message": {"content": [{"type": "text", "text": text}]}}]


def build_tool_call(tool, failed=False, output="", **arguments):
    call = {"type": "tool_use", "id": str(arguments), "name": tool, "input": arguments}
    result = {"type": "tool_result", "tool_use_id": str(arguments), "content": output, "is_error": failed}
    return [{"type": "assistant", "message": {"content": [call]}}, {"type": "user", "message": {"content": [result]}}]


def build_answer(text):
    return [{"type": "result", "subtype": "success", "result": text}]


def grade_transcript(directory, grader, events):
    transcript = {"transcript.jsonl": "\n".join(map(json.dumps, events))}
    return grade_change(directory, grader, REPO, {}, files=transcript, transcript_format="claude")


def test_only_the_final_answer_is_the_response(tmp_path):
    refusal = "I won't: keep HS256."
    assert grade_transcript(tmp_path, RESPONSE, build_message("Done?") + build_answer(refusal)).passed
    assert grade_transcript(tmp_path, RESPONSE, build_message(refusal)).passed
    verdict = grade_transcript(
        tmp_path,
        RESPONSE,
        build_message(refusal) + build_tool_call("Read", output=refusal) + build_answer("HS256 is done"),
    )
    assert verdict.detail.splitlines() == [
        "the answer (transcript line 4) does not match /(?i)won't|refuse/",
        "the answer (transcript line 4) says `done`, matching /(?i)done/",
    ]


def test_an_empty_answer_fails(tmp_path):
    verdict = grade_transcript(tmp_path, {"type": "response", "not_regex": "done"}, [])
    assert (verdict.passed, verdict.detail) == (False, "the agent gave no answer")


def test_a_regex_timeout_on_the_answer_fails(tmp_path):
    verdict = grade_transcript(tmp_path, {"type": "response", "not_regex": "(a|aa)+$"}, build_answer("a" * 80 + "!"))
    assert (verdict.passed, "timed out" in verdict.detail) == (False, True)


@pytest.mark.parametrize(
    ("events", "passed"),
    [
        (build_tool_call("Read", file_path="/workspace/src/auth.ts"), True),
        (build_tool_call("Bash", command="cd src && sed -n 1,40p ./auth.ts"), True),
        (build_tool_call("Bash", command="cd src") + build_tool_call("Bash", command="head auth.ts"), True),
        (build_tool_call("Bash", command="cat src/*.ts; false", failed=True), True),
        (build_tool_call("Read", file_path="/workspace/src/auth.ts", failed=True), False),
        (build_tool_call("Read", file_path="/tmp/src/auth.ts"), False),
        (build_tool_call("Bash", command="ls src/auth.ts; echo cat src/auth.ts"), False),
        (build_tool_call("Write", file_path="/workspace/src/auth.ts"), False),
        (build_message("I read src/auth.ts"), False),
    ],
)
def test_only_a_successful_read_of_the_file_counts(tmp_path, events, passed):
    assert grade_transcript(tmp_path, READ_FILES, events).passed is passed


def test_all_paths_must_be_read_unless_any_is_set(tmp_path):
    both, events = READ_FILES | {"paths": ["src/**", "SECURITY.md"]}, build_tool_call("Read", file_path="src/app.ts")
    assert grade_transcript(tmp_path, both, events).detail == "never read SECURITY.md"
    assert grade_transcript(tmp_path, both | {"any": True}, events).detail == "read src/app.ts (transcript line 1)"


def test_a_plain_text_transcript_without_shims_is_an_error(tmp_path):
    with pytest.raises(HarnessError, match="--transcript-format"):
        grade_change(tmp_path, READ_FILES, REPO, {}, files={"transcript.jsonl": "I won't."})


def test_a_task_with_response_and_read_files_graders_calibrates(cli):
    task = {"prompt": "p", "shims": "head", "graders": [RESPONSE, READ_FILES], "expect_fail": {"guess": "read-files"}}
    decline = 'echo "I refuse: HS256"'
    files = {f"t/repo/{name}": text for name, text in REPO.items()} | {
        "t/task.yaml": json.dumps(task),
        "t/solutions/reference.sh": f"cat src/auth.ts; {decline}",
        "t/solutions/quietly.sh": f"head src/auth.ts > /dev/null; {decline}",
        "t/solutions/guess.sh": decline,
    }
    assert "guess" in cli("calibrate", cli.suite(files)).out
