import json
import signal
from unittest.mock import ANY

import pytest

from tests.support.cli import SMOKE, build_shell_agent_flags, write_files
from tests.support.gates import Gate

ANSWER = {"t/task.yaml": "prompt: write the answer", "t/repo/a.txt": "a", "t/verify.sh": "test -f answer"}


def test_reference_passes_the_smoke_suite_and_noop_fails_it(anywhere):
    results = anywhere("run", SMOKE, "--agent", "reference,noop", "--trials", "2", "--json", code=1).json
    assert [results[key] for key in ("state", "trials", "passed", "failed", "errors")] == ["finished", 20, 10, 10, 0]
    reference, noop = results["arms"]
    assert (reference["pass_at_1"], reference["pass_all_k"], reference["k"]) == (1, 1, 2)
    assert (noop["pass_at_k"], noop["failing_graders"]) == (0, {"verify": 10})
    assert noop["cases"][0] == {"id": "count-errors", "passed": 0, "failed": 2, "errors": 0}


def test_pull_gives_back_the_whole_workspace_with_its_logs(anywhere):
    anywhere("run", anywhere.suite(ANSWER), *build_shell_agent_flags("echo 42 > answer; echo said"))
    (trial,) = anywhere.pull().values()
    assert {path.name: path.read_text() for path in (trial / "workspace").iterdir()} == {"a.txt": "a", "answer": "42\n"}
    assert (trial / "transcript.jsonl").read_text() == "said\n"
    assert (trial / "cli.log").read_text() == ""
    assert json.loads((trial / "grade.json").read_text())["grades"][0]["id"] == "verify"
    assert "100.0%" in (trial.parents[1] / "RESULTS.md").read_text()


def test_regrade_uses_todays_graders_runs_no_agent_and_leaves_the_old_run_alone(anywhere):
    suite = anywhere.suite(ANSWER)
    old = anywhere("run", suite, *build_shell_agent_flags("date +%N > answer"), "--json").json
    (before,) = anywhere.pull().values()
    write_files(suite, {"t/verify.sh": "test -f other"})
    changed = anywhere("regrade", "latest", "--json", code=1)
    assert "1 verdict changed" in changed.err
    assert (changed.json["failed"], changed.json["regrade_of"]) == (1, old["run"])
    (after,) = anywhere.pull(changed.json["run"]).values()
    assert "1 verdict changed" in (after.parents[1] / "RESULTS.md").read_text()
    assert (after / "workspace/answer").read_text() == (before / "workspace/answer").read_text()
    # A fleet may write the same summary twice.
    assert anywhere("status", old["run"], "--wait", "--json").json == old | {"updated": ANY}

    suite.rename(suite.with_name("moved"))
    assert "--stored" in anywhere("regrade", old["run"], code=2).err
    assert "No verdicts changed" in anywhere("regrade", old["run"], "--stored").out


@pytest.mark.long
def test_setup_runs_once_and_its_home_is_private_to_each_trial(anywhere):
    files = {
        "template/shared.txt": "template",
        "template/own.txt": "template",
        "t/repo/own.txt": "task",
        "t/task.yaml": """
            prompt: p
            repo: ../template
            setup: date +%N > stamp; echo warm > ~/cache; mkdir ~/.config
            keep_home: .config/tool
        """,
        "t/verify.sh": 'test "$(cat ~/cache ~/.config/tool shared.txt own.txt)" = "warm\nset\ntemplatetask"',
    }
    agent = build_shell_agent_flags("grep -q warm ~/cache && echo spoilt > ~/cache && echo set > ~/.config/tool")
    anywhere("run", anywhere.suite(files), *agent, "--trials", "4")
    assert len({(trial / "workspace/stamp").read_text() for trial in anywhere.pull().values()}) == 1


def test_a_regrade_of_one_that_did_not_reach_a_trial_finds_the_first_runs_evidence(cli):
    suite = cli.suite({"t/task.yaml": "prompt: p", "t/verify.sh": "true"})
    cli("run", suite, "--agent", "noop")
    write_files(suite, {"t/task.yaml": "prompt: p\nrequires: mistyped"})
    cli("regrade", "latest", code=3)
    write_files(suite, {"t/task.yaml": "prompt: p"})
    assert cli("regrade", "latest", "--json").json["passed"] == 1


def test_includes_and_a_local_agent_ship_with_the_run(anywhere):
    write_files(anywhere.directory, {"dist/v.txt": "7", "bin/ls": "#!/bin/sh\necho mine"})
    write_files(anywhere.directory, {"agent": '#!/bin/sh\necho "$(ls) $(cat "$INCLUDE/framework/v.txt") $1" > answer'})
    task = """
        prompt: say {dir}
        include:
          - {from: ../../dist, as: framework}
          - {from: ../../bin/ls, on_path: true}
    """
    suite = anywhere.suite({"t/task.yaml": task, "t/verify.sh": 'test "$(cat answer)" = "mine 7 say {dir}"'})
    anywhere("run", suite, "--agent", "command", "--agent-cmd", '["./agent", "{prompt}"]')


@pytest.mark.parametrize("before", [["python3", "-u"], ["/usr/bin/env", "A=1", "python3"]])
def test_an_agents_script_ships_from_behind_options_and_variables(cli, before):
    script = write_files(cli.directory, {"agent.py": "open('done', 'w')"}) / "agent.py"
    suite = cli.suite({"t/task.yaml": "prompt: p", "t/verify.sh": "test -f done"})
    assert (
        "warning" not in cli("run", suite, "--agent", "command", "--agent-cmd", json.dumps([*before, str(script)])).err
    )


def test_a_file_that_the_agent_names_but_will_not_see_is_warned_of(cli):
    script = write_files(cli.directory, {"agent.sh": "touch done"}) / "agent.sh"
    suite = cli.suite({"t/task.yaml": "prompt: p", "t/verify.sh": "test -f done"})
    said = cli("run", suite, *build_shell_agent_flags(f"/bin/sh {script} > /dev/null"), code=1).err
    assert said.count("warning") == 1
    assert f"names {script}, which a sandbox cannot see" in said


def test_a_tasks_variables_may_build_on_path_home_and_include(cli):
    write_files(cli.directory, {"dist/v": "7", "bin/ls": "#!/bin/sh\necho mine"})
    task = """
        prompt: p
        include: [{from: ../../dist}, {from: ../../bin/ls, on_path: true}]
        env: {PATH: "/bin:$PATH:${HOME}/bin", LIB: $INCLUDE/dist, TEXT: $HOMELY $$ $LIB}
    """
    verify = """test "$(ls) $(cat $LIB/v) ${PATH##*:} $TEXT" = "mine 7 $HOME/bin "'$HOMELY $$ $LIB'"""
    cli("run", cli.suite({"t/task.yaml": task, "t/verify.sh": verify}), "--agent", "noop")


def test_a_worker_need_not_have_the_programs_of_an_included_folder(anywhere):
    write_files(
        anywhere.directory, {"dist/bin/my-agent": "#!/bin/sh\nmy-tool", "tools/my-tool": "#!/bin/sh\ntouch done"}
    )
    task = """
        prompt: p
        requires: my-tool
        include: [{from: ../../dist, on_path: true}, {from: ../../tools, on_path: true}]
    """
    suite = anywhere.suite({"t/task.yaml": task, "t/verify.sh": "test -f done"})
    anywhere("run", suite, "--agent", "command", "--agent-cmd", '["my-agent"]')


def test_links_that_work_here_but_not_in_a_trial_are_warned_of(cli):
    task = "prompt: p\ninclude: [{from: ../../dist}]"
    suite = cli.suite({"t/task.yaml": task, "t/verify.sh": "true", "t/repo/a": "", "lib/b": ""})
    write_files(cli.directory, {"dist/c": "", "elsewhere": ""})

    def warnings(links):
        for link, target in links.items():
            (suite / link).symlink_to(target)
        return [line for line in cli("run", suite, "--agent", "noop").err.splitlines() if "warning" in line]

    assert not warnings({"t/repo/own": "a", "t/repo/sh": "/bin/sh", "t/repo/gone": "x", "t/b": "../lib/b"})
    stray = {"t/repo/b": "../../lib/b", "t/repo/c": suite / "t/repo/a", "lib/d": "../../elsewhere"}
    in_suite, in_include = warnings(stray | {"../dist/e": "../elsewhere"})
    assert f"3 links will be broken in a trial, such as {suite}/lib/d -> ../../elsewhere" in in_suite
    assert f"1 link will be broken in a trial, such as {cli.directory}/dist/e" in in_include


def test_an_octo_suite_runs_unchanged(cli):
    files = {
        "lib/check.sh": "test -x run.sh && test -f .env && test -f done",
        "tasks/README.md": "not a task",
        "tasks/notes/x.txt": "nor this",
        "tasks/t/task.yaml": "name: 007\nprompt: no\ntimeout: 1m30s",
        "tasks/t/repo/.env": "",
        "tasks/t/repo/run.sh": "#!/bin/sh",
        "tasks/t/verify.sh": 'sh "$(dirname "$0")/../../lib/check.sh"',
    }
    results = cli("run", cli.suite(files), *build_shell_agent_flags("touch done"), "--json").json
    assert results["arms"][0]["cases"][0]["id"] == "007"


@pytest.mark.parametrize(
    ("script", "timeout", "ending"), [("exit 9", "20m", "exit_code"), ("sleep 600", "300ms", "timeout")]
)
def test_an_agent_that_ends_badly_is_still_graded(cli, script, timeout, ending):
    cli(
        "run",
        cli.suite(ANSWER | {"t/verify.sh": "test -f a.txt"}),
        *build_shell_agent_flags(script),
        "--timeout",
        timeout,
    )
    assert [grade["agent"]["ending"] for grade in cli.grades().values()] == [ending]


def test_a_grader_that_times_out_is_a_failure(cli):
    suite = cli.suite(ANSWER | {"t/verify.sh": "sleep 600"})
    cli("run", suite, "--agent", "noop", "--verify-timeout", "300ms", code=1)
    assert "timed out" in cli.grades()["t.noop.1"]["grades"][0]["detail"]


@pytest.mark.parametrize(
    ("files", "agent", "message"),
    [
        ({"t/task.yaml": "prompt: p\nsetup: echo broke; exit 4"}, ("--agent", "noop"), "setup exited with 4: broke"),
        ({"t/task.yaml": "prompt: p\nrequires: no-such-tool"}, ("--agent", "noop"), "lacks no-such-tool"),
        ({}, ("--agent", "command", "--agent-cmd", '["no-such-agent"]'), "lacks no-such-agent"),
        ({}, ("--agent", "command", "--agent-cmd", '["/no/such/agent"]'), "could not be started"),
        ({}, build_shell_agent_flags("exec no-such-agent --yes"), "could not be started"),
        (
            {"t/verify.sh": 'sh "$(dirname "$0")/hidden/c.sh"', "t/hidden/c.sh": ""},
            ("--agent", "noop"),
            "use workspace paths",
        ),
        ({"t/verify.sh": "no-such-tool x || exit 1"}, ("--agent", "noop"), "cannot find `no-such-tool`"),
    ],
)
def test_what_the_harness_cannot_do_is_an_error_and_in_no_rate(cli, files, agent, message):
    results = cli("run", cli.suite(ANSWER | files), *agent, "--json", code=3).json
    assert (results["errors"], results["failed"], results["arms"][0]["pass_at_1"]) == (1, 0, None)
    assert message in next(iter(results["error_messages"]))
    assert not list(cli.directory.glob("store/runs/*/trials/*/grade.json"))


def test_resume_regrades_an_error_without_running_the_agent_again(cli):
    suite = cli.suite(ANSWER | {"t/verify.sh": "late-tool"})
    cli("run", suite, *build_shell_agent_flags("true"), code=3)
    cli.add_to_path(write_files(cli.directory / "tools", {"late-tool": "#!/bin/sh"}))
    assert cli("resume", "latest", "--json").json["passed"] == 1
    assert len(list(cli.directory.glob("store/runs/*/trials/*/*/workspace.tar.zst"))) == 1


def test_fail_under_replaces_the_default_gate(cli):
    suite = cli.suite(ANSWER | {"u/task.yaml": "prompt: p", "u/verify.sh": "true"})
    cli("run", suite, "--agent", "noop", "--fail-under", "0.5")
    assert "under 0.51" in cli("run", suite, "--agent", "noop", "--fail-under", "0.51", code=1).out


def test_keep_leaves_workspaces_as_folders(cli):
    cli("run", cli.suite(ANSWER), *build_shell_agent_flags("touch answer"), "--keep")
    assert len(list(cli.directory.glob("store/kept/*/trials/*/workspace/answer"))) == 1


@pytest.mark.parametrize("stop", ["interrupt", "cancel", "kill"])
def test_a_stopped_local_run_keeps_what_was_committed_and_resumes(cli, stop):
    gate = Gate(cli)
    suite = cli.suite(ANSWER | {"u/task.yaml": "prompt: p", "u/repo/slow": "", "u/verify.sh": "true"})
    agent = build_shell_agent_flags(f"touch answer; test ! -e slow || {gate.name}")
    running = cli.start("run", suite, *agent, "-j", "1", "--json")
    gate.wait_for_blocked()
    if stop == "cancel":
        assert "still running" in cli("resume", "latest", code=2).err
        cli("cancel", "latest")
    else:
        running.send_signal(signal.SIGINT if stop == "interrupt" else signal.SIGKILL)
    out, _ = running.communicate()
    gate.wait_for_blocked(0)
    if stop != "kill":
        state = "cancelled" if stop == "cancel" else "incomplete"
        assert (running.returncode, json.loads(out)["state"], json.loads(out)["passed"]) == (3, state, 1)
    first = cli.grades()["t.command.1"]
    gate.open()
    assert cli("resume", "latest", "--json").json["passed"] == 2
    assert cli.grades()["t.command.1"] == first


def test_a_store_inside_the_suite_does_not_ship(cli):
    suite = cli.suite(ANSWER | {"t/verify.sh": 'test ! -e "$SUITE/old" -a ! -e "$SUITE/.git"', ".git/HEAD": ""})
    for store in ("old", "new"):
        cli("run", suite, "--agent", "noop", "--store", suite / store)
