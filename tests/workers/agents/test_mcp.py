"""An MCP server that the task declares and that does not start makes the trial an error."""

import json

import pytest

from evalfleet.workers.agents.mcp import McpServers
from evalfleet.workers.agents.monitor import TranscriptMonitor
from tests.support.agent_clis import configure_agent
from tests.support.model_server import ModelServer, ShellStep
from tests.support.transcripts import build_claude_message, to_jsonl

SERVER = """
    import json, sys
    for line in sys.stdin:
        request = json.loads(line)
        if "id" in request:
            result = {"tools": []}
            if request["method"] == "initialize":
                result = request["params"] | {"capabilities": {"tools": {}}}
                result["serverInfo"] = {"name": "s", "version": "1"}
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""
ENTRIES = {
    "invalid": {"comand": "true"},
    "late_crash": {"command": "sleep", "args": ["4"]},  # `pending` unless the CLI waits for it
    "working": {"command": "python3", "args": ["server.py"]},
}


@pytest.mark.parametrize("agent", ["claude", pytest.param("copilot", marks=pytest.mark.long)])
@pytest.mark.long
def test_a_server_that_does_not_start_is_an_error_that_names_it(cli, agent):
    files = {}
    for name, entry in ENTRIES.items():
        files |= {
            f"{name}/task.yaml": "prompt: p",
            f"{name}/verify.sh": "test -f answer",
            f"{name}/repo/server.py": SERVER,
            f"{name}/repo/.mcp.json": json.dumps({"mcpServers": {name: entry}}),
        }
    with ModelServer([ShellStep("touch answer; rm server.py")]) as server:
        cli("run", cli.suite(files), *configure_agent(cli, agent, server), code=3)
    invalid, late_crash, working = cli.grades().values()
    assert "`invalid` (not loaded)" in invalid["message"] and "`late_crash` (failed)" in late_crash["message"]
    assert working["status"] == "pass"


def build_init(**statuses):
    servers = [{"name": name, "status": status} for name, status in statuses.items()]
    return {"type": "system", "subtype": "init", "mcp_servers": servers}


@pytest.mark.parametrize(
    ("events", "should_stop"),
    [
        ([build_init(db="failed")], True),
        ([build_init(db="needs-auth")], True),
        ([build_init(db="pending")], False),
        ([build_init(db="connected", undeclared="failed")], False),
        ([build_init(db="connected"), build_init(db="failed")], False),
        ([*build_claude_message(1, {"type": "text", "text": "Hm."}), build_init(db="failed")], False),
    ],
)
def test_only_the_initial_status_of_a_declared_server_stops_the_agent(events, should_stop):
    monitor = TranscriptMonitor("claude", None, McpServers(frozenset({"db"})))
    monitor.feed_stdout(to_jsonl(events).encode())
    assert monitor.should_stop() == should_stop
