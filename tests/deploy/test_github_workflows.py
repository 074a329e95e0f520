import subprocess

import pytest
import yaml

from scripts.tools import ensure_conda_bin
from tests.support.cli import ROOT

WORKFLOWS = ROOT / "deploy/github"


def read_scripts(name):
    (job,) = yaml.safe_load((WORKFLOWS / name).read_text())["jobs"].values()
    return {step["name"]: step["run"] for step in job["steps"] if "run" in step}


@pytest.mark.parametrize("name", ["calibrate.yml", "live-agents.yml"])
def test_a_workflow_passes_actionlint_and_interpolates_nothing_into_a_script(name):
    shellcheck = ensure_conda_bin("shellcheck=0.11") / "shellcheck"
    argv = [ensure_conda_bin("actionlint") / "actionlint", "-shellcheck", shellcheck, WORKFLOWS / name]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert not [script for script in read_scripts(name).values() if "${{" in script]


@pytest.mark.parametrize("name", ["calibrate.yml", "live-agents.yml"])
def test_a_workflow_uses_the_projects_python_and_node_without_a_package_cache(name):
    (job,) = yaml.safe_load((WORKFLOWS / name).read_text())["jobs"].values()
    inputs = {step["uses"].partition("@")[0]: step.get("with") for step in job["steps"] if "uses" in step}
    assert inputs["actions/setup-python"] == {"python-version": (ROOT / ".python-version").read_text().strip()}
    assert inputs["actions/setup-node"] == {"node-version": 26, "package-manager-cache": False}


def test_live_agents_run_only_on_manual_dispatch_in_a_protected_environment():
    workflow = yaml.load((WORKFLOWS / "live-agents.yml").read_text(), yaml.BaseLoader)
    assert list(workflow["on"]) == ["workflow_dispatch"]
    assert workflow["jobs"]["evaluate"]["environment"] == "agent-evals"


def test_the_live_script_runs_every_suite_and_exits_with_the_highest_code(cli):
    for name, verify in ("failing", "false"), ("passing", "true"):
        cli.suite({"t/task.yaml": "prompt: p", "t/verify.sh": verify}, name)
    inputs = {"AGENT": "noop", "MODEL": "", "SUITES": "failing, passing", "ABLATIONS": "full", "TRIALS": "1"}
    script = ["bash", "-ec", read_scripts("live-agents.yml")["Run the suites"]]
    result = subprocess.run(script, cwd=cli.directory, env=cli.env | inputs, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("Gate failed"), result.stdout.count("Gate passed")) == (1, 1, 1)
