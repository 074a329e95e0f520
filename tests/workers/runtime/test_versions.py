"""A run is pinned to one sandbox type and one version of each program."""

import json
import shutil

import pytest

from evalfleet.workers.runtime.versions import parse_version
from tests.support.cli import write_files
from tests.support.gates import Gate
from tests.support.servers import wait_until

TASK = {"t/task.yaml": "prompt: p\nrequires: [tool]", "t/verify.sh": "tool --version"}


def install_tool(cli, script, directory="bin"):
    """Return variables that put a program named `tool` on PATH."""
    return {"PATH": f"{write_files(cli.directory / directory, {'tool': f'#!/bin/sh\n{script}'})}:{cli.env['PATH']}"}


def delete_first_trials(cli):
    for path in list(cli.directory.glob("store/runs/*/trials/*.1")):
        shutil.rmtree(path)
    for name in ("results.json", "trials.jsonl"):
        next(cli.directory.glob(f"store/runs/*/{name}")).unlink()


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("v26.1.0", "26.1.0"),
        ("go version go1.26.2 linux/amd64", "1.26.2"),
        ("Python 3.15.0rc1", "3.15.0rc1"),
        ('openjdk version "25.0.1" 2025-10-21', "25.0.1"),
        ("tool 7", "7"),
        ("1799403180", None),
        ("", None),
    ],
)
def test_parse_version_returns_only_the_version_number(output, expected):
    assert parse_version("tool", output) == expected


def test_a_local_resume_with_another_version_gives_an_error(cli):
    cases = {  # program: its first script, its second script and the prefix of its pinned value
        "flag": ("echo tool 1.0.0", "echo tool 2.0.0", "1.0.0"),
        "subcommand": ('[ "$1" != version ] || echo go1.25', '[ "$1" != version ] || echo go1.26', "1.25"),
        "silent": ("true", ":", "sha256:"),
    }

    def install_programs(index):
        return write_files(cli.directory / "bin", {name: f"#!/bin/sh\n{case[index]}" for name, case in cases.items()})

    cli.add_to_path(install_programs(0))
    files = {f"{name}/task.yaml": f"prompt: p\nrequires: [{name}]" for name in cases}
    cli("run", cli.suite(files | {f"{name}/verify.sh": "true" for name in cases}), "--agent", "noop", "--trials", 2)
    environments = {grade["task"]: grade["environment"] for grade in cli.grades().values()}
    for name, (*_, expected_prefix) in cases.items():
        assert environments[name]["sandbox type"] == "bubblewrap"
        assert environments[name][name].startswith(expected_prefix)
    delete_first_trials(cli)
    install_programs(1)
    assert cli("resume", "latest", "--json", code=3).json["errors"] == 3
    messages = {record["task"]: record["message"] for record in cli.grades().values() if record["status"] == "error"}
    assert all(environments[name][name] in messages[name] for name in cases)
    install_programs(0)
    assert cli("resume", "latest", "--json").json["passed"] == 6


def test_a_run_without_pins_resumes_and_a_regrade_has_its_own(cli):
    cli.env |= install_tool(cli, "echo tool 1.0")
    cli("run", cli.suite(TASK), "--agent", "noop", "--trials", 2)
    delete_first_trials(cli)
    shutil.rmtree(next(cli.directory.glob("store/runs/*/environment")))
    assert cli("resume", "latest", "--json").json["passed"] == 2
    install_tool(cli, "echo tool 2.0")
    cli("regrade", "latest")
    assert [grade["environment"]["tool"] for grade in cli.grades().values()] == ["2.0", "2.0"]


def test_a_tool_can_be_replaced_while_the_run_has_no_evidence(cli):
    cli.env |= install_tool(cli, "echo tool 1.0") | {"EVALFLEET_LEASE": "1s"}  # shortens the retry delays
    cli(
        "run",
        cli.suite(TASK | {"t/task.yaml": "prompt: p\nrequires: [tool]\nsetup: tool | grep 2.0"}),
        "--agent",
        "noop",
        code=3,
    )
    install_tool(cli, "echo tool 2.0")
    assert cli("resume", "latest", "--json").json["passed"] == 1


@pytest.mark.parametrize("item", ["tool", "sandbox type"])
@pytest.mark.long
def test_a_worker_that_differs_takes_no_trial_and_is_named(fleet, registry, item):
    gate = Gate(fleet)
    first_env = install_tool(fleet, "echo tool 1.0")
    second_env = install_tool(fleet, "echo tool 2.0", "other") if item == "tool" else {"EVALFLEET_SANDBOX": "process"}
    fleet.worker("--name", "first", env=first_env)
    suite = fleet.suite(TASK | {"t/verify.sh": gate.name})
    run = fleet("run", suite, "--agent", "noop", "--trials", 4, "--detach", "--json").json["run"]
    gate.wait_for_blocked()
    second = fleet.worker("--name", "second", env=first_env | second_env)
    wait_until(
        lambda: (
            any(worker.differences for worker in registry.list_workers()) and "gave up" in second.log_path.read_text()
        )
    )
    (warning,) = fleet("status", run, "--json").json["warnings"]
    expected_values = ("1.0", "2.0") if item == "tool" else ("bubblewrap", "process")
    assert all(term in warning for term in ("second", item, *expected_values))
    gate.open()
    assert fleet("status", run, "--wait", "--json").json["passed"] == 4
    evidence = [json.loads((path / "evidence.json").read_text()) for path in fleet.pull().values()]
    assert {(record["worker"], record["environment"]["tool"]) for record in evidence} == {("first", "1.0")}
