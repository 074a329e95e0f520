import json

import pytest

import evalfleet
from evalfleet.errors import HarnessError
from tests.graders.support import grade_change
from tests.support.agent_clis import configure_agent
from tests.support.cli import write_files
from tests.support.model_server import ModelServer, ToolStep
from tests.support.transcripts import TRANSCRIPTS, to_jsonl

CODEX_CALL = {"id": "1", "type": "mcp_tool_call", "server": "docs", "tool": "search", "arguments": {"query": "retry"}}


def grade_events(directory, events, transcript_format, **keys):
    files = {"transcript.jsonl": to_jsonl(events)}
    return grade_change(
        directory, {"type": "tool-call", **keys}, {}, {}, files=files, transcript_format=transcript_format
    )


@pytest.mark.parametrize(
    ("keys", "expected_count"),
    [
        ({"tool": "Read"}, 1),
        ({"tool": ["Web*", "Ba?h", "Read"]}, 2),
        ({"tool": "read"}, 0),
        ({"tool": "Rea"}, 0),
        ({"tool": "*", "arguments": "grep -c"}, 1),
        ({"tool": "Read", "arguments": "grep -c"}, 0),
    ],
)
@pytest.mark.parametrize("called", [True, False])
def test_calls_are_matched_by_name_and_arguments(tmp_path, keys, expected_count, called):
    verdict = grade_events(tmp_path, TRANSCRIPTS["claude"], "claude", **keys, called=called)
    assert (verdict.passed, verdict.signals) == (bool(expected_count) == called, {"matching_calls": expected_count})


def test_a_codex_mcp_call_has_the_same_name_as_in_claude_and_counts_once(tmp_path):
    events = [{"type": kind, "item": CODEX_CALL} for kind in ("item.started", "item.completed")]
    verdict = grade_events(tmp_path, events, "codex", tool="mcp__docs__search", arguments='^{"query": "retry"}$')
    assert verdict.signals == {"matching_calls": 1}


@pytest.mark.parametrize("called", [True, False])
def test_a_plain_text_agent_is_an_error_whatever_it_prints(tmp_path, called):
    grader, files = {"type": "tool-call", "tool": "x", "called": called}, {"transcript.jsonl": "tool-call: x"}
    with pytest.raises(HarnessError):
        grade_change(tmp_path, grader, {}, {}, files=files)


def test_a_solution_declares_its_calls_so_that_the_task_calibrates(api_environment):
    suite = {
        "t/task.yaml": "prompt: p\ngraders: [{type: tool-call, tool: Skill, arguments: pdf}]",
        "t/solutions/reference.sh": """echo 'tool-call: Skill {"skill": "pdf"}'""",
    }
    run = evalfleet.calibrate_suite(api_environment.suite(suite))
    assert (run.exit_code, run.results.passed, run.results.failed) == (0, 1, 1)


MCP_SERVER = """
    import json, sys

    for request in map(json.loads, sys.stdin):
        results = {
            "initialize": {
                "protocolVersion": request.get("params", {}).get("protocolVersion"),
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "docs", "version": "1"},
            },
            "tools/list": {"tools": [{"name": "search", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": [{"type": "text", "text": "7 retries are allowed"}]},
        }
        if "id" in request:
            error = {"error": {"code": -32601, "message": "unknown method"}}
            reply = {"result": results[request["method"]]} if request["method"] in results else error
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)
    """


@pytest.mark.long
def test_claude_calls_an_included_mcp_server_and_a_skill_as_the_docs_describe(cli):
    server_entry = {"command": "python3", "args": ["${INCLUDE}/docs-server/server.py"]}
    write_files(cli.directory, {"docs-server/server.py": MCP_SERVER})
    suite = {
        "t/task.yaml": """
            prompt: p
            include: [{from: ../../docs-server, as: docs-server}]
            graders:
              - {id: used-server, type: tool-call, tool: mcp__docs__search}
              - {id: used-skill, type: tool-call, tool: Skill, arguments: release-notes}
              - {id: offline, type: tool-call, tool: Web*, called: false}
            """,
        "t/repo/.mcp.json": json.dumps({"mcpServers": {"docs": server_entry}}),
        "t/repo/.claude/skills/release-notes/SKILL.md": "---\nname: release-notes\ndescription: Notes.\n---\nBe brief.",
    }
    steps = [ToolStep("mcp__docs__search", {"query": "retries"}), ToolStep("Skill", {"skill": "release-notes"})]
    with ModelServer(steps) as server:
        cli("run", cli.suite(suite), *configure_agent(cli, "claude", server))
    assert all(text in json.dumps(server.requests) for text in ("7 retries are allowed", "Be brief."))
    assert [call["status"] for call in cli("show", "latest", "t", "--json").json["model_calls"]] == [200] * 3
