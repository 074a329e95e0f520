"""Options, and programs given with --agent-bin."""

import json

import pytest
import yaml

from evalfleet.errors import UsageError
from evalfleet.records.plan import Arm, RunOptions
from evalfleet.workers.agents import check_options, get_agent
from tests.support.cli import write_files

TASK = {"t/task.yaml": "prompt: the prompt", "t/verify.sh": "true"}
OCTO = """
    #!/bin/sh
    [ "$1" = --version ] && exec echo "octo v1.4.1 (abc)"
    echo "$@" > arguments; env > variables; cp ~/.octo/permissions.yml .
    while [ "$1" != --prompt-file ]; do shift; done; cp "$2" prompt
"""


@pytest.mark.parametrize(
    ("agents", "model", "options", "expected"),
    [
        ("codex", None, {"max_turns": 3}, "codex does not support --max-turns"),
        ("claude,opencode", "claude-x", {"max_turns": 3}, "opencode does not support --max-turns"),
        ("gemini", None, {"max_tokens": 3}, "gemini does not support --max-tokens"),
        ("command", None, {"agent_cmd": ["true"], "max_turns": 3}, "command does not support --max-turns"),
        ("command", None, {"agent_cmd": ["true"], "transcript_format": "claud"}, "did you mean 'claude'"),
        ("command", None, {"agent_cmd": ["a\0"]}, "NUL character"),
        ("claude", None, {"transcript_format": "codex"}, "claude does not support --transcript-format"),
        ("claude", None, {"provider": "openai"}, "unknown provider 'openai'"),
        ("claude,codex", None, {"agent_bin": "/bin/true"}, "--agent-bin names one program"),
        ("opencode", "antropic/claude-x", {}, "did you mean 'anthropic'"),
    ],
)
def test_unsupported_option_is_a_usage_error(agents, model, options, expected):
    arms = [Arm(name=agent, agent=agent, model=model) for agent in agents.split(",")]
    with pytest.raises(UsageError, match=expected):
        check_options(arms, RunOptions(**options))
        get_agent(arms[0].agent).validate_options(RunOptions(**options), [])


def test_run_command_checks_agent_options(cli):
    assert "--max-turns" in cli("run", cli.suite(TASK), "--agent", "codex", "--max-turns", "3", code=2).err


def test_agent_bin_is_uploaded_and_receives_its_options_and_only_its_key(cli):
    write_files(cli.directory, {"build/octo": OCTO, "home/.octo/config.yml": "model: the operator's"})
    options = "--model", "m", "--provider", "openai", "--max-turns", "7", "--max-tokens", "99"
    env = {"OPENAI_API_KEY": "its-own", "ANTHROPIC_API_KEY": "another"}
    cli("run", cli.suite(TASK), "--agent", "octo", "--agent-bin", "build/octo", *options, env=env)
    (trial,) = cli.pull().values()
    files = {path.name: path.read_text() for path in (trial / "workspace").iterdir()}
    assert files["arguments"].endswith("--max-turns 7 --max-tokens 99 --model m --provider openai\n")
    assert files["prompt"] == "the prompt"
    assert "OPENAI_API_KEY=placeholder-" in files["variables"] and "ANTHROPIC" not in files["variables"]
    assert "its-own" not in files["variables"]
    assert yaml.safe_load(files["permissions.yml"])["kill_shell"] == [{"allow": {"pattern": ""}}]
    assert json.loads((trial / "grade.json").read_text())["agent"]["version"] == "1.4.1"


def test_cli_crash_is_graded_only_after_it_has_started_work(cli):
    scripts = {
        "a": "echo 'flag provided but not defined' >&2; exit 2",
        "b": "touch work; echo 'error: HTTP 401 (authentication_error): bad key' >&2; exit 1",
        "c": "touch work; echo 'panic: nil map' >&2; exit 2",
    }
    write_files(cli.directory, {"octo": "#!/bin/sh\n. ./script"})
    files = {}
    for name, script in scripts.items():
        files |= {f"{name}/task.yaml": "prompt: p", f"{name}/verify.sh": "true", f"{name}/repo/script": script}
    cli("run", cli.suite(files), "--agent", "octo", "--agent-bin", "./octo", code=None)
    startup_crash, invalid_key, late_crash = cli.grades().values()
    assert (startup_crash["status"], startup_crash["model_api"]) == ("error", False)
    assert (invalid_key["status"], invalid_key["model_api"]) == ("error", True)
    assert (late_crash["status"], late_crash["agent"]["ending"]) == ("pass", "exit_code")


def test_missing_cli_or_key_is_not_graded(cli):
    result = cli("run", cli.suite(TASK), "--agent", "octo", code=None)
    assert result.exit_code in (2, 3)
    assert "install `octo`" in " ".join(result.text.split()) and "ANTHROPIC_API_KEY" in result.text


def test_copilot_receives_only_the_first_token_variable(cli):
    write_files(cli.directory, {"copilot": "#!/bin/sh\nenv | grep TOKEN"})
    env = {"COPILOT_GITHUB_TOKEN": "narrow", "GITHUB_TOKEN": "broad"}
    cli("run", cli.suite(TASK), "--agent", "copilot", "--agent-bin", "./copilot", env=env)
    (transcript,) = cli.directory.glob("store/runs/*/trials/*/*/transcript.jsonl")
    assert [line.rpartition("-")[0] for line in transcript.read_text().splitlines()] == [
        "COPILOT_GITHUB_TOKEN=placeholder"
    ]


def test_opencode_keeps_a_slash_in_a_local_model_name_and_a_non_numeric_version(cli):
    write_files(
        cli.directory, {"opencode": '#!/bin/sh\n[ "$1" = --version ] && exec echo "opencode dev (abc)"\necho "$@"'}
    )
    agent = "--agent", "opencode", "--agent-bin", "./opencode", "--model", "Qwen/Qwen3-8B"
    results = cli("run", cli.suite(TASK), *agent, "--json", env={"OPENAI_BASE_URL": "http://localhost:8123/v1"}).json
    (transcript,) = cli.directory.glob("store/runs/*/trials/*/*/transcript.jsonl")
    assert transcript.read_text().endswith("-m compatible/Qwen/Qwen3-8B\n")
    assert results["arms"][0]["versions"] == ["dev (abc)"]
