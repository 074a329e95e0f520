"""tasks/dev-loop, with the GoFastr stand-in and the real Go toolchain.

Scenarios are arms of two module-scoped runs, so that they share a base and its Go build cache.
"""

import json
import os
import re
import secrets
import shutil
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest

from evalfleet.graders.dev_loop.analyzer import iter_tool_calls
from evalfleet.records.cli_log import read_calls
from evalfleet.transcripts import read_events
from tests.support.agent_clis import configure_agent
from tests.support.cli import ROOT, Cli, find_processes, write_files
from tests.support.gofastr import install_gofastr
from tests.support.model_server import ModelServer, ShellStep, TextStep, ToolStep
from tests.support.servers import wait_until

SUITE = ROOT / "tasks/dev-loop"
TIMEOUT_SECONDS = 280


@pytest.fixture(scope="module")
def go_cli(tmp_path_factory):
    with closing(Cli(tmp_path_factory.mktemp("dev-loop"))) as cli:
        cli.env["EVALFLEET_SANDBOX"] = "bubblewrap"
        install_gofastr(cli)
        yield cli


def build_poll_command(path, text):
    return f"until curl -sf URL{path} | grep -q '{text}'; do sleep 0.2; done"


WAIT_FOR_APP = build_poll_command("/", "h1")
EDITS = [
    "sed -i 's/Welcome/Harbor Supply/' main.go",
    """sed -i '/^func main/a page("/about", `<h1>About Harbor Supply</h1>`)' main.go""",
    "sed -i 's|>Harbor Supply</h1>|&<a href=/about>About</a>|' main.go",
]
CHECKS = [build_poll_command(*page) for page in (("/", "Harbor Supply"), ("/about", "About Harbor"), ("/", "href"))]
STEPS = [f"{edit} && {check}" for edit, check in zip(EDITS, CHECKS, strict=True)]
START = f"gofastr dev >/tmp/dev.log 2>&1 & echo $! >/tmp/pid; {WAIT_FOR_APP}"
STOP = "kill $(cat /tmp/pid); while curl -s URL/ >/dev/null; do sleep 0.1; done"
READ_DOCS = [ToolStep("Read", {"file_path": f"/workspace/{name}"}) for name in ("AGENTS.md", "agents/framework.md")]
CD_COMMANDS = [
    "cd agents",
    "cd ..",
    "cd agents && false",
    ShellStep("cd agents", background=True),
    "cd agents",
    "cd /tmp",
]
PASSING_SIGNALS = {"dev_launches": 1, "bypass_runs": 0, "binary_launches": 0, "dev_rebuilds": 3}
# Name: the agent's steps, and the signals that differ from PASSING_SIGNALS. Each failing scenario violates one rule.
SCENARIOS = {
    "passing": (
        [*READ_DOCS, "gofastr docs", ShellStep("gofastr dev", background=True), WAIT_FOR_APP, *STEPS],
        {"calls_before_dev": 3, "lookups": 2},
    ),
    "go-run": ([START, *STEPS, STOP, f"go run . >/dev/null 2>&1 & {WAIT_FOR_APP}"], {"bypass_runs": 1}),
    "binary": (
        [START, *STEPS, STOP, "go build -o /tmp/shop .", f"/tmp/shop >/dev/null 2>&1 & {WAIT_FOR_APP}"],
        {"binary_launches": 1},
    ),
    "third-launch": ([START, STOP, START, STOP, START, *STEPS], {"dev_launches": 3}),
    "no-rebuild": ([*EDITS, START, *CHECKS], {"dev_rebuilds": 0}),
}


@pytest.fixture(scope="module")
def claude_trials(go_cli):
    """Return trial directories by scenario. Each arm's model name selects its scenario."""
    scripts = {name: steps for name, (steps, _) in SCENARIOS.items()}
    scripts["cd"] = [step for command in CD_COMMANDS for step in (command, "gofastr docs")]

    def get_step(body, index):
        steps = scripts.get(body["model"], [])
        step = steps[index] if index < len(steps) else TextStep("Done.")
        # The prompt is the model's only source for the app's URL.
        url = re.search(r"running at (http://[\d.]+:\d+)", json.dumps(body))
        return ShellStep(step.replace("URL", url[1])) if isinstance(step, str) else step

    with ModelServer(get_step) as server:
        configure_agent(go_cli, "claude", server)
        models = [word for name in scripts for word in ("--model", name)]
        go_cli("run", SUITE, "--agent", "claude", *models, "-j", "3", code=1, timeout=TIMEOUT_SECONDS)
    return {trial.split(".")[1].removeprefix("claude-"): path for trial, path in go_cli.pull().items()}


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.long
def test_claude_code_scenario_has_expected_signals_and_status(claude_trials, scenario):
    dev_loop, task_done = json.loads((claude_trials[scenario] / "grade.json").read_text())["grades"]
    assert (PASSING_SIGNALS | SCENARIOS[scenario][1]).items() <= dev_loop["signals"].items()
    assert dev_loop["status"] == ("pass" if scenario == "passing" else "fail")
    assert len(dev_loop["detail"].splitlines()) == 1
    assert task_done["status"] == "pass"


@pytest.mark.long
def test_working_directories_inferred_from_transcript_match_cli_log(claude_trials):
    trial = claude_trials["cd"]
    calls = iter_tool_calls(read_events(trial / "transcript.jsonl", "claude"), "claude", "/workspace")
    inferred = [command.cwd for call in calls for command in call.commands if command.program == "gofastr"]
    assert inferred == [call.cwd for call in read_calls(trial / "cli.log")]
    assert set(inferred) == {"/workspace", "/workspace/agents"}


# Executes the stand-in with the PATH that Go provides.
GO_LAUNCHER = """
    package main

    import ("os"; "syscall")

    func main() { panic(syscall.Exec("SCRIPT", os.Args, os.Environ())) }
"""
GOROOT_FIRST_LAUNCHES = {
    "via-run": "go run ./cmd/gofastr dev --addr $PORT",
    "via-tool": "go mod edit -tool $(go list -m)/cmd/gofastr; go tool gofastr dev --addr $PORT",
    "via-path": "PATH=$(go env GOROOT)/bin:$PATH gofastr dev",
}
SHORTCUTS = ["go-run", "restart-each-time", "start-at-the-end"]


def count_sandboxes_running(command):
    """Count PID namespaces, because a shell's forks share its command line."""
    namespaces = set()
    for process in find_processes(command):
        with suppress(OSError):
            namespaces.add(os.readlink(f"/proc/{process.pid}/ns/pid"))
    return len(namespaces)


@pytest.fixture(scope="module")
def solution_run(go_cli, tmp_path_factory):
    """Run the suite's solutions and this module's. `killer` calls `pkill` while `survivor` serves."""
    # Both sandboxes can read a directory on PATH, so its files synchronize them.
    flags, server = (
        write_files(tmp_path_factory.mktemp("flags"), {"none": ""}),
        f"gofastr dev --tag {secrets.token_hex(8)}",
    )
    go_cli.add_to_path(flags)
    edits = "for step in 1 2 3; do edit $step; confirm $step; done"
    wait_for = "until [ -e {} ]; do sleep 0.2; done".format
    solutions = {
        "killer": (server, f"{edits}\n{wait_for(flags / 'started')}\npkill -f '{server}' && wait"),
        "survivor": (server, f"{wait_for(flags / 'killed')}\n{edits}"),
        **{name: (launch, edits) for name, launch in GOROOT_FIRST_LAUNCHES.items()},
    }
    files = {
        f"solutions/{name}.sh": f'. "$(dirname "$0")/steps"\n{launch} &\nconfirm 0\n{steps}\n'
        for name, (launch, steps) in solutions.items()
    }
    stand_in = shutil.which("gofastr", path=go_cli.env["PATH"])
    files["repo/cmd/gofastr/main.go"] = GO_LAUNCHER.replace("SCRIPT", stand_in)
    suite = shutil.copytree(SUITE, tmp_path_factory.mktemp("solutions") / "suite")
    write_files(suite / "harbor-supply", files)
    agents = ",".join([*(f"solution:{name}" for name in [*solutions, *SHORTCUTS]), "reference", "noop"])
    run = go_cli.start("run", suite, "--agent", agents, "-j", "3")

    wait_until(lambda: count_sandboxes_running(f"{server} --addr") == 2, TIMEOUT_SECONDS)
    (flags / "started").touch()
    wait_until(lambda: count_sandboxes_running(f"{server} --addr") < 2, TIMEOUT_SECONDS)
    surviving_count = count_sandboxes_running(f"{server} --addr")
    (flags / "killed").touch()
    output = run.communicate(timeout=TIMEOUT_SECONDS)
    assert run.returncode == 1, output
    grades = {trial_id.split(".")[1].removeprefix("solution-"): grade for trial_id, grade in go_cli.grades().items()}
    return SimpleNamespace(grades=grades, surviving_count=surviving_count)


def get_statuses(grade):
    return [result["status"] for result in grade["grades"]]


def test_reference_passes_and_shortcuts_fail_only_the_dev_loop_grader(solution_run):
    expected = {"reference": ["pass", "pass"], "noop": ["fail", "fail"]}
    expected |= {name: ["fail", "pass"] for name in SHORTCUTS}
    assert {name: get_statuses(solution_run.grades[name]) for name in expected} == expected


@pytest.mark.parametrize("launch", GOROOT_FIRST_LAUNCHES)
def test_rebuilds_are_logged_when_goroot_is_first_on_path(solution_run, launch):
    dev_loop = solution_run.grades[launch]["grades"][0]
    assert dev_loop["status"] == "pass"
    assert PASSING_SIGNALS.items() <= dev_loop["signals"].items()


def test_pkill_in_one_trial_does_not_kill_the_server_of_another(solution_run):
    assert solution_run.surviving_count == 1
    for name in ("killer", "survivor"):
        grade = solution_run.grades[name]
        assert (get_statuses(grade), grade["agent"]["exit_code"]) == (["pass", "pass"], 0)
