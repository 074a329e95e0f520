"""Live agents on Harbor tasks: skills, MCP servers, keys, and the cost of steps."""

import json

import pytest

import evalfleet
from evalfleet.errors import UsageError
from tests.support.agent_clis import PINNED_PACKAGES, configure_agent
from tests.support.harbor import build_task_files
from tests.support.model_server import KEY, ModelServer, ShellStep
from tests.support.model_wire import OUTPUT

SERVER = r"""#!/bin/bash
while read -r request; do
    [[ $request =~ \"id\":\ ?([0-9]+|\"[^\"]*\") ]] || continue
    id=${BASH_REMATCH[1]}
    case $request in
        *'"initialize"'*)
            reply='"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},'
            reply+=' "serverInfo": {"name": "s", "version": "1"}}' ;;
        *'tools/list'*)
            touch "$1"
            reply='"result": {"tools": [{"name": "count_herons", "inputSchema": {"type": "object"}}]}' ;;
        *) reply='"error": {"code": -32601, "message": "unknown method"}' ;;
    esac
    echo "{\"jsonrpc\": \"2.0\", \"id\": $id, $reply}"
done
"""
WRITE_REWARD = "echo $((! $?)) >/logs/verifier/reward.txt"
FILES = {
    "opt/server": SERVER,
    "opt/skills/fold-cranes/SKILL.md": "---\nname: fold-cranes\ndescription: Folds paper cranes.\n---\nFold.\n",
}


@pytest.fixture(scope="module")
def image(image_registry):
    return image_registry.push_debian_image("extensions:1", FILES)


def build_task(image, command="/opt/server", name="t"):
    toml = f"""
        [environment]
        docker_image = "{image}"
        network_mode = "no-network"
        skills_dir = "/opt/skills"
        mcp_servers = [{{name = "birds", transport = "stdio", command = "{command}", args = ["/tmp/listed"]}}]
    """
    script = f"test -f /tmp/listed -a -f answer; {WRITE_REWARD}"
    return build_task_files(toml, name=name, **{"tests/test.sh": script})


@pytest.mark.parametrize(
    "agent", [pytest.param(name, marks=[] if name == "claude" else pytest.mark.long) for name in PINNED_PACKAGES]
)
def test_a_cli_loads_the_skills_and_starts_the_servers(cli, image, agent):
    with ModelServer([ShellStep("touch answer")]) as server:
        cli("run", cli.suite(build_task(image)), *configure_agent(cli, agent, server))
    assert "fold-cranes" in json.dumps(server.requests)


def test_a_server_that_does_not_start_is_an_error(cli, image):
    with ModelServer([]) as server:
        cli("run", cli.suite(build_task(image, "/opt/absent")), *configure_agent(cli, "claude", server), code=3)
    (error,) = cli.grades().values()
    assert "`birds` (failed)" in error["message"]


def test_a_command_agent_is_told_where_they_are(api_environment, image):
    script = 'grep -q /opt/server "$MCP_CONFIG" && test -d "$SKILLS_DIR/fold-cranes" && touch /tmp/listed answer'
    suite = api_environment.suite(build_task(image))
    assert evalfleet.run_suite(suite, agent="command", agent_cmd=["sh", "-c", script]).results.passed == 1


def test_an_agent_that_cannot_receive_them_is_refused(api_environment):
    with pytest.raises(UsageError, match="skills for octo, MCP servers for octo"):
        evalfleet.run_suite(api_environment.suite(build_task("unused")), agent="octo")


def test_steps_sum_their_usage_and_no_sandbox_holds_the_key(cli, image):
    toml = f"""
        steps = [{{name = "a"}}, {{name = "b"}}]
        environment = {{docker_image = "{image}", env.AGENT_ALIAS = "${{ANTHROPIC_API_KEY}}"}}
        verifier.env.JUDGE_ALIAS = "${{ANTHROPIC_API_KEY}}"
    """
    script = f"[[ $JUDGE_ALIAS == *placeholder* && $(</tmp/key) == *placeholder* ]]; {WRITE_REWARD}"
    files = {f"steps/{name}/instruction.md": f"Do {name} at {{url}}." for name in "ab"} | {"tests/test.sh": script}
    grants = "--pass-env", "ANTHROPIC_API_KEY", "--grader-env", "ANTHROPIC_API_KEY"
    with ModelServer([ShellStep("echo $AGENT_ALIAS >/tmp/key")]) as server:
        cli("run", cli.suite(build_task_files(toml, **files)), *configure_agent(cli, "claude", server), *grants)
    (trial,) = cli.pull().values()
    trajectory = json.loads((trial / "trajectory.json").read_text())
    assert [(step["source"], step["message"]) for step in trajectory["steps"]] == [
        step
        for name in "ab"
        for step in [("user", f"Do {name} at {{url}}."), ("agent", "Working."), ("agent", "Done.")]
    ]
    assert (trajectory["final_metrics"]["total_completion_tokens"], server.keys) == (4 * OUTPUT, {KEY})
    assert json.loads((trial / "evidence.json").read_text())["prompt"] == "Do a at {url}."
