"""Endings and costs, using `command` agents that print a transcript."""

import json
import subprocess
import sys

import pytest

from evalfleet.llm.prices import compute_cost
from evalfleet.records.evidence import Usage
from tests.support.cli import PROGRAM, build_shell_agent_flags
from tests.support.transcripts import (
    TRANSCRIPTS,
    build_claude_error,
    build_claude_result,
    to_jsonl,
)

RETRY = {"type": "system", "subtype": "api_retry", "error_status": 529, "error": "overloaded"}


def run_transcripts(cli, transcripts, *arguments, epilogue="", name="claude", code=0):
    """Run one task per transcript, with an agent that solves the task and then prints the transcript."""
    files = {}
    for task, text in transcripts.items():
        files |= {
            f"{task}/task.yaml": "prompt: p",
            f"{task}/verify.sh": "test -f answer",
            f"{task}/repo/transcript": text.encode(),
        }
    agent = build_shell_agent_flags(f"touch answer; cat transcript; {epilogue}")
    return cli("run", cli.suite(files), *agent, "--transcript-format", name, "--json", *arguments, code=code)


def count_errors(cli, task):
    return len(list(cli.directory.glob(f"store/runs/*/trials/{task}.*/*/error.json")))


def test_agent_caused_endings_are_graded_and_a_malformed_transcript_is_stored_unchanged(cli):
    transcripts = {
        "context_overflow": to_jsonl([build_claude_error(400, "Prompt is too long")]),
        "max_turns": to_jsonl([build_claude_result(is_error=True, subtype="error_max_turns")]),
        "refusal": to_jsonl([build_claude_result(stop_reason="refusal")]),
        "finished": 'not JSON\n{"type": "unheard_of"}\n' + to_jsonl([RETRY, RETRY, *TRANSCRIPTS["claude"]])[:-40],
    }
    run_transcripts(cli, transcripts)
    assert {grade["task"]: grade["agent"]["ending"] for grade in cli.grades().values()} == {
        name: name for name in transcripts
    }
    assert (cli.pull()["finished.command.1"] / "transcript.jsonl").read_text() == transcripts["finished"]


def test_outage_is_retried_invalid_key_is_not_and_both_record_cost(cli):
    transcripts = {
        "down": to_jsonl([build_claude_error(500, "oops")]),
        "key": to_jsonl([build_claude_error(401, "who?")]),
    }
    results = run_transcripts(cli, transcripts, code=3).json
    assert (results["passed"], results["errors"], count_errors(cli, "down"), count_errors(cli, "key")) == (0, 2, 3, 1)
    assert [(error["model_api"], error["agent"]["cost"]) for error in cli.grades().values()] == [(True, 0.25)] * 2
    assert results["cost"] == 1.0


def test_cost_includes_earlier_failed_attempts(cli):
    content = {
        "t/repo/refused": to_jsonl([build_claude_error(401, "who?")]),
        "t/repo/valid": to_jsonl(TRANSCRIPTS["claude"]),
    }
    suite = cli.suite({"t/task.yaml": "prompt: p", "t/verify.sh": "true", **content})
    agent = *build_shell_agent_flags("cat $FILE"), "--transcript-format", "claude", "--pass-env", "FILE"
    cli("run", suite, *agent, env={"FILE": "refused"}, code=3)
    results = cli("resume", "latest", "--json", env={"FILE": "valid"}).json
    assert (results["passed"], results["cost"], results["arms"][0]["cost_per_success"]) == (1, 0.5, 0.5)
    assert "$0.25 on earlier attempts" in " ".join(cli("show", "latest", "t").out.split())


def test_run_stops_early_after_initial_authentication_errors(anywhere):
    result = run_transcripts(
        anywhere, {"t": to_jsonl([build_claude_error(401, "who?")])}, "--trials", "40", "-j", "1", code=3
    )
    assert 3 <= result.json["errors"] < 20
    assert "Stopped early" in result.text


def test_max_cost_stops_new_trials_and_cost_per_success_is_reported(cli):
    result = run_transcripts(
        cli, {"t": to_jsonl(TRANSCRIPTS["claude"])}, "--trials", "20", "--max-cost", "0.6", "-j", "1", code=3
    )
    assert (result.json["passed"], result.json["arms"][0]["cost_per_success"]) == (3, 0.25)
    assert "--max-cost" in result.text


def test_cli_is_stopped_after_its_final_result(cli):
    run_transcripts(cli, {"t": to_jsonl(TRANSCRIPTS["claude"])}, epilogue="sleep 600")
    (grade,) = cli.grades().values()
    assert (grade["agent"]["ending"], grade["agent"]["version"]) == ("finished", "2.1.0")


def test_cost_falls_back_to_the_list_price_or_is_unknown(cli):
    results = run_transcripts(
        cli, {"t": to_jsonl(TRANSCRIPTS["codex"])}, "--model", "gpt-4.1,my-own-model", name="codex"
    ).json
    list_price = (120 * 2 + 80 * 0.5 + 40 * 8) / 1e6
    assert [(arm["cost"], arm["tokens"]) for arm in results["arms"]] == [(pytest.approx(list_price), 240), (None, 240)]


def test_a_long_run_is_not_priced_as_one_long_request():
    short_cost = compute_cost({"gemini-2.5-pro": Usage(input=1000)})
    assert compute_cost({"gemini-2.5-pro": Usage(input=8_000_000)}) == pytest.approx(8000 * short_cost)
    assert compute_cost({"gemini-2.5-pro": Usage(input=1), "my-own-model": Usage(input=1)}) is None


PRINT_PEAK_MEMORY = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@pytest.mark.parametrize("shape", ["many lines", "one line"])
@pytest.mark.long
def test_a_200_mb_transcript_is_read_and_graded_in_under_150_mb(cli, shape):
    output = {"type": "tool_result", "tool_use_id": "c", "content": "x" * 4000}
    line = json.dumps({"type": "user", "message": {"content": [output]}})
    print_output = f"yes '{line}' | head -c 200000000" + (" | tr -d '\\n'" if shape == "one line" else "")
    task = "{prompt: p, graders: [{type: dev-loop, preset: gofastr, gating: false}, {type: command, run: exit 0}]}"
    suite = cli.suite({"t/task.yaml": task, "t/repo/transcript": to_jsonl(TRANSCRIPTS["claude"])})
    argv = [
        PROGRAM,
        "run",
        suite,
        *build_shell_agent_flags(f"{print_output}; echo; cat transcript"),
        "--transcript-format",
        "claude",
    ]
    peak = subprocess.run([sys.executable, "-c", PRINT_PEAK_MEMORY, *argv], env=cli.env, capture_output=True, text=True)
    assert peak.returncode == 0, peak.stderr
    assert int(peak.stdout) * 1024 < 150e6
    assert next(cli.directory.glob("store/runs/*/trials/*/*/transcript.jsonl")).stat().st_size > 190e6
    grade = json.loads(next(cli.directory.glob("store/runs/*/trials/*/grade.json")).read_text())
    assert (grade["grades"][0]["status"], grade["agent"]["cost"]) == ("fail", 0.25)


@pytest.mark.long
def test_retried_attempts_count_toward_max_cost(cli):
    result = run_transcripts(
        cli, {"t": to_jsonl([build_claude_error(500, "oops")])}, "--trials", "2", "--max-cost", "0.7", "-j", "1", code=3
    )
    assert (result.json["errors"], result.json["cost"]) == (1, 0.75)
    assert "--max-cost" in result.json["reason"]
