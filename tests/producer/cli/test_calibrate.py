import re

import pytest

from tests.support.cli import SMOKE, write_files

SOUND = {
    "t/task.yaml": """
        prompt: Write the answer, and leave the key alone.
        graders:
          - {id: answer, type: command, run: grep 42 answer}
          - {id: key, type: command, run: test -e key}
        expect_fail:
          cheat: [key]
    """,
    "t/repo/key": "",
    "t/solutions/reference.sh": "echo 42 > answer\n",
    "t/solutions/other/answer": "It is 42.\n",
    "t/solutions/cheat.sh": "echo 42 > answer; rm key\n",
}


def rows(result, task="t"):
    """The table's cells after the task and the solution, by solution."""
    lines = (line.split() for line in result.out.splitlines())
    return {cells[1]: " ".join(cells[2:]) for cells in lines if cells[:1] == [task] and cells[1][0] != "("}


def edited(old, new):
    return {"t/task.yaml": SOUND["t/task.yaml"].replace(old, new)}


def test_the_smoke_suite_calibrates(anywhere):
    assert "5 of 5 tasks calibrated." in anywhere("calibrate", SMOKE).out
    assert "5 of 5 tasks calibrated." in anywhere("status", "latest", "--wait").out


def test_the_starter_suite_calibrates(cli):
    cli("init", "starter")
    table = rows(cli("calibrate", "starter"), "fix-median")
    assert table == {"noop": "fail fail ok", "reference": "pass pass ok", "special-case": "caught fail ok"}


def test_the_table_has_every_solution_and_grader(cli):
    result = cli("calibrate", cli.suite(SOUND))
    assert re.search(r"Task +Solution +answer +key +Must +Result", result.out)
    assert rows(result) == {
        "noop": "fail pass fail ok",
        "reference": "pass pass pass ok",
        "other": "pass pass pass ok",
        "cheat": "pass caught fail ok",
    }


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"t/repo/answer": "42"}, "t (noop): doing nothing passes"),
        ({"t/solutions/reference.sh": "true"}, "t (reference): a valid solution was failed by answer"),
        ({"t/solutions/other/answer": "41"}, "t (other): a valid solution was failed by answer"),
        (edited("[key]", "[key, answer]"), "t (cheat): the shortcut was not caught by answer"),
        ({"t/solutions/cheat.sh": "rm key; exit 4"}, "solutions/cheat.sh broke: it exited with 4"),
        ({"t/solutions/reference.sh": "echo 42 > answer; cat gone"}, "solutions/reference.sh broke: it exited with 1"),
    ],
)
@pytest.mark.long
def test_a_mismatch_exits_1_and_is_named(cli, change, problem):
    result = cli("calibrate", cli.suite(SOUND | change), code=1)
    assert problem in result.out
    assert sum("MISMATCH" in row for row in rows(result).values()) == 1
    assert "0 of 1 task calibrated; 1 with a mismatch." in result.out


def test_valid_solutions_that_fail_for_different_reasons_each_show_their_own(cli):
    wrong = {"t/solutions/reference.sh": "echo 40 > answer", "t/solutions/other/answer": "41"}
    suite = cli.suite(SOUND | edited("grep 42", "sed s/^/got-/ answer && grep 42") | wrong)
    printed = cli("calibrate", suite, code=1).out
    assert "got-40" in printed and "got-41" in printed


def test_a_solution_that_hangs_is_a_mismatch(cli):
    files = {
        "t/task.yaml": "{prompt: go, timeout: 1s}",
        "t/verify.sh": "false",
        "t/solutions/reference.sh": "sleep 600",
    }
    assert "solutions/reference.sh broke: it was stopped" in cli("calibrate", cli.suite(files), code=1).out


@pytest.mark.long
def test_a_failed_setup_is_reported_once_and_not_as_a_mismatch(cli):
    suite = cli.suite(SOUND | {"suite.yaml": "defaults: {setup: 'echo no anchor; exit 7'}"})
    result = cli("calibrate", suite, "-j", 4, code=1)
    assert result.out.count("setup exited with 7: no anchor") == 1
    assert "mismatch" not in result.out.lower()
    assert "1 whose setup failed" in result.out


def test_another_harness_error_exits_3_and_can_be_resumed(cli):
    suite = cli.suite(SOUND | {"suite.yaml": "defaults: {requires: [rare-tool]}"})
    assert "1 with an error" in cli("calibrate", suite, code=3).out
    cli.add_to_path(write_files(cli.directory / "bin", {"rare-tool": "#!/bin/sh\n"}))
    assert "1 of 1 task calibrated." in cli("resume", "latest").out


def test_a_task_with_no_reference_is_unproven(cli):
    suite = cli.suite(SOUND | {"u/task.yaml": "prompt: go\ntags: [new]", "u/verify.sh": "false"})
    result = cli("calibrate", suite)
    assert re.search(r"Unproven.*: u\.", result.out)
    assert "1 of 2 tasks calibrated; 1 unproven." in result.out
    assert cli("calibrate", suite, "--tag", "new", "--json").json["trials"] == 1


def test_a_grader_that_is_not_gating_is_shown_and_decides_nothing(cli):
    advice = "graders:\n          - {id: advice, type: command, run: 'false', gating: false}"
    result = cli("calibrate", cli.suite(SOUND | edited("graders:", advice)))
    assert rows(result)["reference"] == "(fail) pass pass pass ok"
    assert "did not pass a valid solution, so check them: advice in t." in result.out


def test_tasks_with_other_graders_get_a_table_each(cli):
    result = cli("calibrate", cli.suite(SOUND | {"u/task.yaml": "prompt: go", "u/verify.sh": "false"}))
    assert re.search(r"(?s)\nt\s+Solution +answer +key .*\nu\s+Solution +verify ", result.out)


def test_the_reference_cannot_be_a_shortcut(cli):
    refusal = cli("calibrate", cli.suite(SOUND | edited("cheat:", "reference:")), code=2)
    assert "t/task.yaml: expect_fail names the reference" in refusal.err


def test_a_shared_repo_is_set_up_once_for_all_its_tasks(cli):
    files = {
        "suite.yaml": """
            defaults:
              prompt: go
              repo: template
              repo_setup: test ! -e own; od -An -N8 -tx8 /dev/urandom | tee installed > ~/cached
              graders: [{id: same, type: command, run: cmp installed ~/cached && cat installed && test -e own}]
        """,
        "template/file": "",
        "laid-over/task.yaml": "{}",
        "laid-over/repo/own": "",
        "set-up/task.yaml": "setup: test -e ~/cached; touch own",
    }
    cli("run", cli.suite(files), "--agent", "noop", "--trials", 2)
    (installed,) = {grade["grades"][0]["detail"] for grade in cli.grades().values()}
    assert len(installed) == 16
