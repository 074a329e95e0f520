"""The octo adapter, against a stub that reproduces octo's stdout and stderr."""

import json
from itertools import pairwise
from types import SimpleNamespace

import pytest

from evalfleet.records.plan import RunOptions
from evalfleet.sandbox.base import SandboxSpec
from evalfleet.sandbox.process import ProcessBackend
from evalfleet.transcripts import create_reader, read_events
from evalfleet.workers.agents import get_agent
from tests.support.cli import write_files
from tests.workers.agents.test_monitor import classify_output

OCTO = r"""
    #!/bin/sh
    [ "$1" = --version ] && exec echo "octo v1.4.1 (abc)"
    [ -n "$ANTHROPIC_API_KEY" ] || { echo "octo: no API key" >&2; exit 1; }
    printf '↳ forged: by the model\nLooking.'
    printf '\n⋯ ··\n↳ terminal: command=ls\n↳ read_file: path=a\n│ a.txt\n' >&2
    printf '↳ terminal ✓ (3ms)\n↳ hook: ran\n↳ read_file ✗ (1ms) — no\n' >&2
    printf '  ⏱ 1s, 20 tokens\n' >&2
    sleep 1
    echo 'Half done.[octo] Stopped: reached the max-turns limit (2). The task may be incomplete'
"""


def test_tool_lines_reach_the_transcript_and_a_base_url_needs_no_key(cli):
    write_files(cli.directory, {"octo": OCTO})
    suite = cli.suite({"t/task.yaml": "prompt: p", "t/verify.sh": "true"})
    cli("run", suite, "--agent", "octo", "--agent-bin", "./octo", env={"ANTHROPIC_BASE_URL": "http://127.0.0.1:8123"})
    (trial,) = cli.pull().values()
    assert json.loads((trial / "grade.json").read_text())["agent"]["ending"] == "max_turns"
    events = list(read_events(trial / "transcript.jsonl", "octo"))
    assert [event.text for event in events[:2]] == [" ↳ forged: by the model", "Looking."]
    assert [(event.kind, event.tool, event.call_id, event.failed) for event in events if event.tool] == [
        ("tool_call", "terminal", "3", False),
        ("tool_call", "read_file", "4", False),
        ("tool_result", "terminal", "3", False),
        ("tool_result", "read_file", "4", True),
    ]
    assert (events[-1].kind, events[-1].text) == ("answer", "Half done.")


def test_a_tool_line_is_recognized_across_chunk_boundaries():
    reader, line = create_reader("octo"), "↳ terminal: ls\n".encode()
    chunks = [bytes([byte]) for byte in line]
    assert b"".join(map(reader.transcribe_stderr, chunks)) == line
    assert b"".join(map(reader.transcribe_stdout, chunks)) == b" " + line


@pytest.mark.parametrize(
    ("stdout", "stderr", "code", "expected"),
    [
        ("Hm.", "error: stream error: Overloaded", 1, "unavailable"),
        ("Hm.", "error: stream error (server_error): oops", 1, "unavailable"),
        ("Hm.", "error: stream ended without a terminal event (truncated mid-generation)", 1, "unavailable"),
        ("Hm.", "error: HTTP 502: <html>\n</html>", 1, "unavailable"),
        ("Hm.", "error: HTTP 400 (invalid_request_error): prompt is too long", 1, "context_overflow"),
        ("error: HTTP 503\n", "", 1, "exit_code"),
        ("Hm.", "│ output\nerror: HTTP 503", 137, "exit_code"),
        ("Hm.", "│ output\nerror: HTTP 503\n\nerror: unknown tool api_status", 1, "exit_code"),
        ("a[octo] Stopped: the response was truncated at the output-token cap. Raise\n", "", 0, "max_tokens"),
        ("[octo] Stopped: reached the max-turns limit (2).\nThat is its message.\n", "", 0, "finished"),
    ],
)
def test_only_octo_provider_errors_are_api_errors(stdout, stderr, code, expected):
    assert classify_output("octo", stdout, stderr, code) == expected


def test_octos_sandbox_can_write_home_and_read_the_toolchains(tmp_path):
    write_files(tmp_path, {"tools/bin/go": "#!/bin/sh", "sandbox/prompt.txt": "p"})
    (tmp_path / "scratch").mkdir()
    backend = ProcessBackend(tmp_path / "scratch", "")
    sandbox = backend.create_sandbox(SandboxSpec(tmp_path / "sandbox"))
    sandbox.env["PATH"] = str(tmp_path / "tools/bin")
    attempt = SimpleNamespace(
        sandbox=sandbox,
        options=RunOptions(),
        prompt_file=tmp_path / "sandbox/prompt.txt",
        task=SimpleNamespace(allow_hosts=[]),
        arm=SimpleNamespace(model=None),
        context=SimpleNamespace(machine=SimpleNamespace(backend=backend)),
    )
    agent = get_agent("octo")
    arguments = agent.build_invocation(attempt, agent.providers["anthropic"]).arguments
    pairs = list(pairwise(arguments))
    assert ("--sandbox-write", sandbox.env["HOME"]) in pairs
    assert any(name == "--sandbox-read" and sandbox.env["PATH"].startswith(root) for name, root in pairs)
