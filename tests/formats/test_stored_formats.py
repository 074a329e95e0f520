"""Stores that earlier versions wrote, without report.html. Never regenerate one.

1/ has a task run and a rows run. 1-resumable/ has a suite, its include, and two runs by commit 8da928f. The second was
edited to be unfinished: trial 1 is graded, 2 has only evidence, 3 has not started and 4 has an error.
"""

import json
import shutil
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parent
FINISHED_RUN, UNFINISHED_RUN = "20270108-105434-9bf3", "20270108-105437-685c"


def get_counts(results):
    return results["passed"], results["failed"], results["errors"]


@pytest.fixture
def resumable_cli(cli):
    shutil.copytree(FIXTURES / "1-resumable", cli.directory, dirs_exist_ok=True)
    return cli


def test_format_1_task_and_rows_runs_open_and_regrade(cli):
    shutil.copytree(FIXTURES / "1", cli.directory / "store")
    task_run, rows_run = sorted(path.name for path in (FIXTURES / "1/runs").iterdir())

    workspace = cli.pull(task_run)["t.command.1"] / "workspace"
    assert {path.name: path.read_text() for path in workspace.iterdir()} == {"answer.txt": "old\n"}
    assert "moved" in cli("show", task_run, "t.command.1").out
    for run, regrade_flags in ((task_run, ["--stored"]), (rows_run, ["--match", "exact"])):
        for command in (["status", run, "--wait"], ["regrade", run, *regrade_flags]):
            assert get_counts(cli(*command, "--json", code=1).json) == (1, 1, 0)
        assert cli("diff", run, "latest", "--json").json["regressions"] == []


def test_an_unfinished_run_resumes_without_repeating_stored_attempts(resumable_cli):
    trials = resumable_cli.directory / "store/runs" / UNFINISHED_RUN / "trials"
    evidence = {path: path.read_bytes() for path in trials.glob("*/evidence.json")}
    assert get_counts(resumable_cli("resume", UNFINISHED_RUN, "--json").json) == (4, 0, 0)
    assert len(evidence) == 2
    for path, data in evidence.items():
        assert path.read_bytes() == data
        assert [attempt.name for attempt in path.parent.glob("*/")] == [json.loads(data)["attempt"]]


def test_a_finished_run_pulls_regrades_and_matches_a_new_run_of_its_suite(resumable_cli):
    cli = resumable_cli
    pulled = {trial: {path.name for path in root.glob("workspace/*")} for trial, root in cli.pull(FINISHED_RUN).items()}
    assert pulled == {
        "greet.reference.1": {"AGENTS.md", "name.txt", "greeting.txt"},
        "greet.reference-no-agents-md.1": {"name.txt"},
    }
    expected_diff = cli("diff", FINISHED_RUN, FINISHED_RUN, "--json").json
    assert [pair["differences"] for pair in expected_diff["pairs"]] == [{}, {}]
    for command in (
        ["regrade", FINISHED_RUN, "--suite", "suite"],
        ["run", "suite", "--agent", "reference", "--ablation", "full,no-agents-md"],
    ):
        results = cli(*command, "--json").json
        assert get_counts(results) == (1, 1, 0)
        assert cli("diff", FINISHED_RUN, results["run"], "--json").json == expected_diff | {"new": results["run"]}
