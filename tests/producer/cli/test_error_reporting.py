"""Runs that meet a damaged store, odd names or a machine that shuts down."""

import subprocess
import sys
from pathlib import Path

import pytest

from evalfleet.records.results import OutcomeCounts
from evalfleet.runs.lookup import find_run, load_progress
from evalfleet.runs.progress import start_progress
from evalfleet.store import open_store
from evalfleet.workers import aggregate
from tests.support.cli import build_shell_agent_flags, write_files
from tests.support.gates import Gate

TASK = {"t/task.yaml": "prompt: p", "t/verify.sh": "test -f answer"}


@pytest.fixture
def run(cli):
    """The directory of a finished run of two trials."""
    cli("run", cli.suite(TASK), *build_shell_agent_flags("touch answer"), "--trials", "2")
    return next(cli.directory.glob("store/runs/*"))


def test_resume_grades_again_a_trial_whose_grade_is_gone(cli, run):
    (run / "trials/t.command.1/grade.json").unlink()
    assert cli("resume", "latest", "--json").json["passed"] == 2
    assert (run / "trials/t.command.1/grade.json").exists()
    assert len(list(run.glob("trials/*/*/workspace.tar.zst"))) == 2


def test_a_damaged_grade_costs_one_trial_and_damaged_summaries_are_made_anew(cli, run):
    for name in ("trials/t.command.1/grade.json", "trials.jsonl", "results.json"):
        (run / name).write_text('{"form')
    results = cli("resume", "latest", "--json", code=3).json
    assert (results["passed"], results["errors"]) == (1, 1)
    assert "grade.json cannot be read" in next(iter(results["error_messages"]))


def test_pull_saves_the_trials_that_are_sound(cli, run):
    next(run.glob("trials/t.command.1/*/workspace.tar.zst")).write_text("rot")
    assert "1 trial could not be pulled" in cli("pull", "latest", "out", code=3).err
    assert [path.parts[-3] for path in cli.directory.glob("out/trials/*/workspace/answer")] == ["t.command.2"]


def test_a_slow_summary_does_not_end_a_run_that_was_resumed_meanwhile(cli, run, monkeypatch):
    store, report_files = open_store(str(cli.directory / "store")), aggregate.render_report_files
    plan = find_run(store, "latest")

    def resumed_meanwhile(*arguments):
        start_progress(store, plan, OutcomeCounts(), fleet=True)
        return report_files(*arguments)

    monkeypatch.setattr(aggregate, "render_report_files", resumed_meanwhile)
    aggregate.aggregate_run(store, plan)
    assert load_progress(store, plan.run).state == "running"


@pytest.mark.parametrize("name", ["hidden", "tasks/solutions"])
def test_a_task_may_have_the_name_of_a_folder_that_graders_never_see(cli, name):
    script = 'test -f check -a ! -e "$TASK/hidden" -a -w /var/tmp'
    files = {f"{name}/task.yaml": "prompt: p", f"{name}/hidden/check": "", f"{name}/verify.sh": script}
    cli("run", cli.suite(files), "--agent", "noop")


def test_a_sandbox_that_is_killed_from_outside_is_not_the_agents_failure(cli):
    gate = Gate(cli)
    running = cli.start("run", cli.suite(TASK), *build_shell_agent_flags(f"{gate.name}; touch answer"))
    (held,) = gate.wait_for_blocked()
    bwrap = [parent for parent in held.parents() if parent.name() == "bwrap"][-1]
    bwrap.terminate()
    bwrap.wait()
    gate.open()
    assert running.wait() == 0


def test_a_read_only_suite_gives_a_workspace_that_the_agent_can_change(cli):
    suite = cli.suite(TASK | {"t/repo/src/a": "", "t/hidden/src/check": "", "t/verify.sh": "test -s src/a -a -w src"})
    subprocess.run(["chmod", "-R", "a-w", suite], check=True)
    cli("run", suite, *build_shell_agent_flags("echo fixed > src/a"))
    subprocess.run(["chmod", "-R", "u+w", suite], check=True)
    (suite / "t/repo/src/a").chmod(0o444)
    cli("run", suite, *build_shell_agent_flags("echo fixed > src/a"), code=1)


@pytest.mark.parametrize("flag", ["--task", "--tag"])
def test_an_empty_selection_does_not_run_everything(cli, flag):
    assert "names nothing" in cli("run", cli.suite(TASK), "--agent", "noop", flag, "", code=2).err


def test_an_empty_name_is_no_prefix_of_the_only_run(cli, run):
    cli("cancel", "", code=2)


@pytest.mark.parametrize("sandbox", ["bubblewrap", "process"])
def test_a_tool_installed_with_pip_user_finds_its_package(cli, sandbox):
    site = f".local/lib/python3.{sys.version_info.minor}/site-packages"
    script = f"#!{Path(sys.executable).resolve()}\nimport checker"
    home = write_files(cli.directory / "home", {f"{site}/checker.py": "", ".local/bin/checker": script})
    cli.add_to_path(home / ".local/bin")
    suite = cli.suite({"t/task.yaml": "prompt: p\nsetup: checker", "t/verify.sh": "checker"})
    cli("run", suite, "--agent", "noop", env={"EVALFLEET_SANDBOX": sandbox})
