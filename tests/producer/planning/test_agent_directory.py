import pytest

import evalfleet
from tests.support.cli import write_files

SUITE = {"t/task.yaml": "prompt: p", "t/verify.sh": "grep -qx 42 answer"}
AGENT = {"agent.py": "import tools\nopen('answer', 'w').write(tools.ANSWER)", "tools.py": "ANSWER = '42'"}


@pytest.fixture
def run_agent(api_environment):
    write_files(api_environment.directory / "my agent", AGENT)
    return lambda **options: evalfleet.run_suite(api_environment.suite(SUITE), **{"agent": "command"} | options)


@pytest.mark.long
def test_the_directory_is_reached_by_placeholder_by_local_path_or_through_a_variable(run_agent):
    arms = [
        {"name": "placeholder", "agent_cmd": ["python3", "{agent_dir}/agent.py"]},
        {"name": "path", "agent_cmd": ["python3", "my agent/agent.py"]},
        {"name": "module", "agent_cmd": ["python3", "-m", "agent"], "env": {"PYTHONPATH": "{agent_dir}"}},
        {"name": "one file", "agent_cmd": ["python3", "my agent/agent.py"], "agent_dir": None},
    ]
    run = run_agent(agent_dir="my agent", arms=arms)
    assert [row["status"] for row in run.iter_trials()] == ["pass", "pass", "pass", "error"]


@pytest.mark.parametrize(
    "options",
    [
        {"agent_cmd": ["python3", "{agent_dir}/agent.py"]},
        {"agent_cmd": ["python3", "{agent_dir}/agent.py"], "agent_dir": "missing"},
        {"agent_cmd": ["python3", "{agent_dir}/missing.py"], "agent_dir": "my agent"},
        {"agent_cmd": ["{agent_dir}/agent.py"], "agent_dir": "my agent"},
        {"agent_cmd": ["python3", "agent.py"], "agent_dir": "my agent"},
        {"agent_cmd": ["ls", "{agent_dir}"], "agent_dir": "."},
        {"agent": "claude", "agent_dir": "my agent"},
    ],
)
def test_a_directory_that_cannot_work_or_would_reveal_the_suite_is_a_usage_error(run_agent, options):
    with pytest.raises(evalfleet.UsageError, match="agent"):
        run_agent(**options)
