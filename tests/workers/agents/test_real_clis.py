"""The real CLIs, in bubblewrap, against a scripted model. `-m long` runs those that CI skips."""

import json

import pytest

from evalfleet.records.cli_log import read_calls
from evalfleet.transcripts import read_events
from scripts.tools import ensure_conda_bin
from tests.support.agent_clis import MODELS, PINNED_PACKAGES, configure_agent, install_agent
from tests.support.model_server import KEY, ErrorStep, ModelServer, NoResponseStep, ShellStep, TextStep, ToolStep
from tests.support.model_wire import CACHED, OUTPUT, UNCACHED

TASK = {
    "t/task.yaml": "{prompt: Write the system's name to answer., shims: [uname]}",
    "t/verify.sh": "grep -q Linux answer",
}
SOLUTION = "uname -s > answer"


def parametrize_agents(*names, in_ci=("claude",)):
    params = [pytest.param(name, marks=[] if name in in_ci else pytest.mark.long) for name in names or PINNED_PACKAGES]
    return pytest.mark.parametrize("agent", params)


def run_agent(cli, agent, script, *arguments, code=0):
    """Return the server, the trial's directory, and its grade or error."""
    with ModelServer(script, tls_directory=cli.directory) as server:
        cli("run", cli.suite(TASK), *configure_agent(cli, agent, server), *arguments, code=code, timeout=280)
    (trial,) = cli.pull().values()
    (record,) = [*trial.glob("grade.json"), *trial.glob("error.json")]
    return server, trial, json.loads(record.read_text())


@parametrize_agents(in_ci=("claude", "codex"))
def test_cli_solves_a_task_through_a_shim_with_exact_usage(cli, agent):
    cli.env["OPENROUTER_API_KEY"] = "another-agents-key"
    script = [
        ShellStep(SOLUTION),
        ShellStep("env > variables"),
        ShellStep("sleep 600", background=True),
        TextStep("It is Linux."),
    ]
    if agent == "opencode":  # its shell tool has no background mode
        script[2] = ShellStep("sleep 600 >/dev/null 2>&1 &")
    server, trial, grade = run_agent(cli, agent, script)
    report, reply_count = grade["agent"], len(script)
    assert server.keys == {KEY}
    assert "Write the system's name" in json.dumps(server.requests[0])
    assert (report["ending"], report["version"]) == ("finished", PINNED_PACKAGES[agent][1])
    counts = {"input": UNCACHED, "output": OUTPUT, "cache_read": CACHED, "cache_write": 0}
    assert report["usage"] == {kind: reply_count * count for kind, count in counts.items()}
    assert report["cost"] > 0
    assert ["-s"] in [call.args for call in read_calls(trial / "cli.log") if call.tool == "uname"]
    events = list(read_events(trial / "transcript.jsonl", agent))
    assert [event.command for event in events if event.command] == [step.command for step in script[:3]]
    assert (events[-1].kind, events[-1].text) == ("answer", "It is Linux.")
    variables = (trial / "workspace/variables").read_text()
    assert "HOME=/home/sandbox" in variables
    assert KEY not in variables and "another-agents-key" not in variables


@parametrize_agents(in_ci=("claude",))
def test_invalid_key_is_an_error_and_is_not_retried(cli, agent):
    _, _, error = run_agent(cli, agent, [ErrorStep(401, "who are you")], code=3)
    assert error["model_api"] and "refused the key" in error["message"]
    assert len(list(cli.directory.glob("store/runs/*/trials/*/*/error.json"))) == 1


def test_prompt_that_claude_runs_as_a_slash_command_is_an_error(cli):
    prompts = {"command": "/login must be rate limited", "route": "/health must say OK"}
    files = {f"{name}/task.yaml": f"prompt: {prompt}" for name, prompt in prompts.items()}
    with ModelServer([]) as server:
        suite = cli.suite(files | {f"{name}/verify.sh": "true" for name in prompts})
        cli("run", suite, *configure_agent(cli, "claude", server), code=3)
    command, route = cli.grades().values()
    assert "`/login` as a slash command" in command["message"] and route["status"] == "pass"


@parametrize_agents(in_ci=())
def test_context_overflow_is_graded(cli, agent):
    messages = {
        "claude": "prompt is too long: 250000 tokens > 200000 maximum",
        "gemini": "The input token count (2000000) exceeds the maximum number of tokens allowed (1048576).",
    }
    overflow = ErrorStep(400, messages.get(agent, "This model's maximum context length is 128000 tokens."))
    steps = iter([ShellStep(SOLUTION)])
    _, _, grade = run_agent(cli, agent, lambda body, index: next(steps, overflow))
    assert (grade["status"], grade["agent"]["ending"]) == ("pass", "context_overflow")


@parametrize_agents("claude", "gemini")
def test_max_turns_is_enforced_and_graded(cli, agent):
    server, _, grade = run_agent(
        cli, agent, [ShellStep(SOLUTION), *(ShellStep(f"echo {n}") for n in range(9))], "--max-turns", "2"
    )
    assert (server.reply_count, grade["status"], grade["agent"]["ending"]) == (2, "pass", "max_turns")


@parametrize_agents("claude", "opencode", in_ci=())
def test_max_tokens_is_sent_to_the_api(cli, agent):
    server, _, _ = run_agent(cli, agent, [ShellStep(SOLUTION)], "--max-tokens", "3333")
    assert {request["max_tokens"] for request in server.requests} == {3333}


@parametrize_agents("claude", "codex", "opencode", in_ci=("codex",))
@pytest.mark.long
def test_a_subagents_tokens_are_counted(cli, agent):
    arguments = {"description": "help", "prompt": "Help out."}
    subagent_calls = {
        "claude": ToolStep("Agent", arguments | {"subagent_type": "general-purpose"}),
        "codex": ToolStep("spawn_agent", {"message": "Help out."}, "multi_agent_v1"),
        "opencode": ToolStep("task", arguments | {"subagent_type": "general"}),
    }

    def script(body, index):
        request_text = json.dumps(body)
        if "Write the system" not in request_text:
            return [ShellStep(SOLUTION), TextStep("Helped.")][index]
        if agent == "codex" and index == 1:  # the others wait for a subagent automatically
            subagent_id = json.loads(body["input"][-1]["output"])["agent_id"]
            return ToolStep("wait_agent", {"targets": [subagent_id], "timeout_ms": 250_000}, "multi_agent_v1")
        return TextStep("Done.") if index else subagent_calls[agent]

    server, _, grade = run_agent(cli, agent, script)
    assert server.reply_count >= 4
    assert grade["agent"]["usage"]["output"] == server.reply_count * OUTPUT


@parametrize_agents(in_ci=())
def test_timeout_is_graded_with_partial_usage(cli, agent):
    _, _, grade = run_agent(cli, agent, [ShellStep(SOLUTION), ShellStep("tail -f /dev/null")], "--timeout", "30s")
    assert (grade["status"], grade["agent"]["ending"]) == ("pass", "timeout")
    assert grade["agent"]["usage"]["input"] == 2 * UNCACHED and grade["agent"]["cost"] > 0


@parametrize_agents(in_ci=())
def test_an_outage_is_an_error_after_three_attempts(cli, agent):
    with ModelServer([]) as server:
        arguments = configure_agent(cli, agent, server)
    cli.env["EVALFLEET_MODEL_RETRY_TIMEOUT"] = "10s"
    result = cli("run", cli.suite(TASK), *arguments, "--timeout", "45s", code=3, timeout=280)
    assert f"cannot connect to 127.0.0.1:{server.server_port}" in " ".join(result.out.split())
    assert len(list(cli.directory.glob("store/runs/*/trials/*/*/error.json"))) == 3


@parametrize_agents(in_ci=())
def test_timeout_on_an_unresponsive_api_is_an_error(cli, agent):
    _, _, error = run_agent(cli, agent, [ShellStep(SOLUTION), NoResponseStep()], "--timeout", "45s", code=3)
    assert error["model_api"] and "then sent nothing" in error["message"]


@parametrize_agents("codex", "claude", in_ci=("codex",))
def test_an_npm_installation_can_be_named_by_its_path(cli, agent):
    with ModelServer([ShellStep(SOLUTION)]) as server:
        cli.add_to_path(ensure_conda_bin("node"))
        cli(
            "run",
            cli.suite(TASK),
            "--agent",
            agent,
            "--agent-bin",
            install_agent(agent) / agent,
            "--model",
            MODELS[agent],
            env=server.build_env(agent),
        )
    assert server.reply_count == 2


@pytest.mark.long
def test_opencode_without_a_model_uses_the_provider_default(cli):
    with ModelServer([ShellStep(SOLUTION), TextStep("Done.")]) as server:
        configure_agent(cli, "opencode", server)
        cli("run", cli.suite(TASK), "--agent", "opencode", "--provider", "anthropic", env=server.build_env("claude"))
    assert server.requests[0]["model"].startswith("claude")
