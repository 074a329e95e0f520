import json
import textwrap

import pytest
import yaml
from jsonschema import Draft202012Validator

import evalfleet
from evalfleet.errors import UsageError
from evalfleet.producer.api.requests import RowsRequest, SuiteRequest
from evalfleet.producer.planning.schemas import build_config_schema
from tests.support.cli import write_files

AGENT = """
    import os, subprocess, sys
    tool = subprocess.run("tool", capture_output=True, text=True).stdout.strip()
    with open("out", "w") as file:
        print(sys.argv[1:], os.environ.get("SHARED"), os.environ.get("FEATURE"), tool, file=file)
"""
EXPERIMENT = """
    suite: ../suite
    trials: 3
    agent: command
    agent_cmd: [python3, agent.py, "{prompt}"]
    env: {SHARED: 007}
    include: [{from: old/tool, on_path: true}]
    arms:
      - name: old
      - name: New build
        agent_args: [--effort, high]
        env: {FEATURE: 1}
        include: [{from: new/tool, on_path: true}]
        prompt_template: template.md
      - {agent: noop}
"""
FILES = {
    "suite/a/task.yaml": "prompt: Do {it}\ntags: [easy]\n",
    # A grader must not get the agent's variables.
    "suite/a/verify.sh": 'test -z "$FEATURE" && grep -q high out',
    "config/experiment.yaml": EXPERIMENT,
    "config/agent.py": AGENT,
    "config/template.md": "Careful: {prompt}",
    "config/old/tool": "#!/bin/sh\necho v1\n",
    "config/new/tool": "#!/bin/sh\necho v2\n",
}


@pytest.fixture
def project(api_environment):
    return write_files(api_environment.directory, FILES)


def plan_config(project, text, **options):
    write_files(project, {"config/test.yaml": text})
    return evalfleet.run_suite("suite", config="config/test.yaml", dry_run=True, **options).plan


def test_each_arm_runs_with_its_own_options_and_a_flag_overrides_its_key(anywhere):
    write_files(anywhere.directory, FILES)
    results = anywhere("run", "--config", "config/experiment.yaml", "--trials", "1", "--json", code=1).json
    assert [(arm["label"], arm["passed"]) for arm in results["arms"]] == [("old", 0), ("New build", 1), ("noop", 0)]
    assert [(effect["arm"], effect["against"], effect["difference"]) for effect in results["effects"]] == [
        (1, 0, 1),
        (2, 0, 0),
    ]
    trials = anywhere.pull()
    assert (trials["a.old.1"] / "workspace/out").read_text() == "['Do {it}'] 007 None v1\n"
    expected = "['Careful: Do {it}', '--effort', 'high'] 007 1 v2\n"
    assert (trials["a.New-build.1"] / "workspace/out").read_text() == expected


def test_a_cli_agent_gets_its_arguments_and_variables(project):
    write_files(project, {"octo": '#!/bin/sh\necho "$FEATURE $*" > out\n'})
    options = {"agent_bin": "./octo", "agent_arg": ["--effort", "high"], "env": ["FEATURE=a=b"]}
    evalfleet.run_suite("suite", agent="octo", **options).pull("pulled")
    words = (project / "pulled/trials/a.octo.1/workspace/out").read_text().split()
    assert (words[0], words[-2:]) == ("a=b", ["--effort", "high"])


def test_the_command_of_a_rows_arm_is_relative_to_the_file(anywhere):
    files = {
        "rows.csv": "id,input,expected\n1,a,A\n",
        "upper.py": "print(input().upper())",
        "rows.yaml": "inputs: rows.csv\nmatch: exact\narms: [{cmd: [cat]}, {name: b, cmd: [python3, upper.py]}]",
    }
    write_files(anywhere.directory / "config", files)
    results = anywhere("rows", "--config", "config/rows.yaml", "--json", code=1).json
    assert [(arm["label"], arm["passed"], arm["errors"]) for arm in results["arms"]] == [("cmd", 0, 0), ("b", 1, 0)]


def test_a_keyword_overrides_its_key_even_with_the_default_value(project):
    text = "agent: noop\ntrials: 4\ntimeout: 5m\n"
    assert plan_config(project, text).repeats == 4
    plan = plan_config(project, text, trials=1)
    assert (plan.repeats, plan.options.timeout) == (1, 300)


def test_an_arm_inherits_only_the_program_options_of_its_agent_and_can_reset_a_key(project):
    text = """
        model: big
        agent_cmd: [my-agent]
        arms: [{agent: claude}, {agent: command, model: null}, {agent: claude, model: small, agent_arg: [-v]}]
    """
    plan = plan_config(project, text)
    options = list(map(plan.get_options, plan.arms))
    assert [(arm.slug, arm.model) for arm in plan.arms] == [
        ("claude-big", "big"),
        ("command", None),
        ("claude-small", "small"),
    ]
    assert [(own.agent_cmd, own.agent_args) for own in options] == [(None, []), (["my-agent"], []), (None, ["-v"])]


def test_arms_can_be_given_to_the_api(project):
    arms = [{"name": "a", "ablation": "bare"}, {"name": "b", "max_turns": 3}]
    preview = evalfleet.run_suite("suite", agent="claude", arms=arms, dry_run=True).preview
    assert [(arm.label, arm.control, arm.options) for arm in preview.arms] == [
        ("a", None, {}),
        ("b", "a", {"max turns": "3"}),
    ]
    with pytest.raises(UsageError, match=r"arms\[1\]: unknown key 'trials'"):
        evalfleet.run_suite("suite", agent="claude", arms=[{}, {"trials": 2}])


@pytest.mark.parametrize(
    ("text", "line", "fragment"),
    [
        ("agent: noop\nmax-turns: 3", 2, "did you mean 'max_turns'"),
        ("agent: noop\ntrials: 0", 2, "greater than or equal to 1"),
        ("agent: noop\nmax_cost: inf", 2, "inf"),
        ("agent: noop\ntimeout: 90", 2, "not a duration"),
        ("agent: noop\ntask: missing", 2, "unknown task"),
        ("agent: noop\nconfig: other.yaml", 2, "unknown key"),
        ("agent: noop\narms: []", 2, "at least 1"),
        ("arms:\n- agent: noop\n- agent: claud", 3, "did you mean 'claude'"),
        ("arms:\n- agent: noop\n- agent: claude\n  trials: 2", 4, "unknown key 'trials'"),
        ("arms:\n- agent: noop\n- name: b", 3, "no agent"),
        ("arms:\n- agent: [claude, codex]", 2, "one agent"),
        ("agent: claude\narms:\n- max_turns: 1\n- max_turns: 2", 4, "its own `name`"),
        ("arms:\n- {agent: codex, max_turns: 2}", 2, "does not support --max-turns"),
        ("arms:\n- {agent: claude, agent_bin: bin/missing}", 2, "config/bin/missing is not a file"),
        ("agent_cmd: [x]\narms:\n- agent: claude", 1, "no arm's agent"),
        ("agent: command\nagent_cmd: [sh, suite/a/verify.sh]", 2, "relative to the --config file"),
        ("agent: claude\nagent_args: --effort high", 2, "expected a list"),
        ("agent: claude\nenv: {SERVICE_TOKEN: hunter2hunter2}", 2, "pass_env"),
        ("arms:\n- {agent: claude, env: {X: sk-hunter2hunter2}}", 2, "pass_env"),
        ("agent: claude\nagent_args: [--key=sk-hunter2hunter2]", 2, "pass_env"),
        ("agent: claude\nenv: {ANTHROPIC_BASE_URL: 'http://localhost:1'}", 2, "where the trials run"),
        ("agent: claude\nprompt_template: agent.py", 2, "lacks {prompt}"),
        ("agent: claude\ninclude: missing", 2, "does not exist"),
    ],
)
def test_an_invalid_file_is_reported_with_its_line(project, text, line, fragment):
    with pytest.raises(UsageError) as raised:
        plan_config(project, text)
    message = str(raised.value)
    assert fragment in message
    assert message.startswith(f"config/test.yaml:{line}: ")
    assert "hunter2" not in message


def test_a_flag_that_every_arm_overrides_is_refused(project):
    with pytest.raises(UsageError, match="--agent would have no effect"):
        plan_config(project, "arms: [{agent: noop}, {agent: claude}]", agent="codex")


def test_the_value_of_a_passed_secret_is_refused_in_an_option(project, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "hunter2hunter2")
    with pytest.raises(UsageError, match="SERVICE_TOKEN"):
        plan_config(project, "agent: claude\npass_env: SERVICE_TOKEN\nagent_args: [hunter2hunter2]")


def test_the_schema_accepts_both_kinds_of_file_and_rejects_unknown_keys():
    schema = json.loads(json.dumps(build_config_schema([SuiteRequest, RowsRequest])))
    Draft202012Validator.check_schema(schema)
    validator = Draft202012Validator(schema)
    for text in (EXPERIMENT, "inputs: a.csv\ncmd: [cat]\nmatch: exact\nrequests_per_minute: 5"):
        validator.validate(yaml.safe_load(textwrap.dedent(text)))
    for text in ("trails: 1", "trials: 0", "arms: [{trials: 2}]"):
        assert not validator.is_valid(yaml.safe_load(text))
