import json
import os
import shutil

import pytest
import yaml

import evalfleet
from tests.support.cli import write_files
from tests.support.repositories import COUNT_LEAKS, run_shell

NODE = shutil.which("node")
# Runs each tests/*.sh, and writes JUnit to a file whose name changes.
RUNNER = """
    mkdir -p out; exec > out/report-$$.xml; echo '<testsuite>'
    for file in tests/*.sh; do
        printf '<testcase classname="sh" name="%s">' "$(basename "$file" .sh)"
        sh "$file" >&2 || { echo '<failure/>'; code=1; }; echo '</testcase>'
    done
    echo '</testsuite>'; exit ${code:-0}
"""
SHELL_PROJECT = {
    "run.sh": RUNNER,
    "a": "broken\n",
    "b": "broken\n",
    "kept": "kept\n",
    "tests/kept.sh": "grep -q kept kept",
    "tests/always_fails.sh": "false",
}


def commit_files(cli, files, message="Change", script="true"):
    repo = write_files(cli.directory / "project", files)
    (cli.directory / "message").write_text(message)
    return run_shell(
        cli, repo, f"git init -q; {script}; git add -A; git commit -qF ../message; git rev-parse HEAD"
    ).strip()


def commit_fix(cli, name):
    return commit_files(cli, {name: "ANSWER\n", f"tests/{name}.sh": f"! grep -q broken {name}"}, f"Repair {name}")


def add_tasks(commit, test_command="sh run.sh", suite="suite", **options):
    return evalfleet.add_tasks(
        suite, repo="project", commit=commit, test_command=test_command, **{"trials": 2} | options
    )


def list_files(directory):
    return {
        str(path.relative_to(directory)): (
            path.lstat().st_mode,
            path.readlink() if path.is_symlink() else path.read_bytes(),
        )
        for path in directory.rglob("*")
        if ".git" not in path.parts and not path.is_dir()
    }


@pytest.mark.long
def test_a_pytest_fix_becomes_a_calibrated_task(cli):
    old_tests = "from calc import *\ndef test_kept(): assert one() == 1\ndef test_broken(): assert False\n"
    commit_files(
        cli, {"calc.py": "def one(): return 1\n", "test_old.py": old_tests, "pytest.ini": "[pytest]\naddopts=-x"}
    )
    fix = {
        "calc.py": "def one(): return 1\ndef two(): return 2\n",
        "test_new.py": "from calc import two\ndef test_two(): two()",
    }
    sha = commit_files(cli, fix, "Add `two` (#12)\n\nSigned-off-by: A <a@example.org>")
    arguments = "--repo", "project", "--commit", sha[:8], "--test-command", "python -m pytest", "--trials", 2
    (result,) = cli("add-task", "suite", *arguments, "--json").json["commits"]
    assert (result["fail_to_pass"], result["pass_to_pass"]) == (["test_new::test_two"], ["test_old::test_kept"])
    task = cli.directory / result["directory"]
    assert yaml.safe_load((task / "task.yaml").read_text())["prompt"].splitlines()[0] == "Add `two`"
    assert not (task / "repo/test_new.py").exists()
    assert "1 of 1 task calibrated." in cli("calibrate", "suite").out


@pytest.mark.parametrize("command", ["node --test", "node --test --test-reporter=tap"])
@pytest.mark.long
def test_node_tests_with_one_name_are_distinguished_by_file(api_environment, monkeypatch, command):
    cli = api_environment
    monkeypatch.setenv("PATH", f"{os.path.dirname(NODE)}:{os.environ['PATH']}")
    test = "require('node:test')('works', () => require('node:assert').ok(require('../lib').{}))"
    commit_files(cli, {"lib.js": "exports.a = 1", "test/a.js": test.format("a"), "test/c.js": test.format("c")})
    (result,) = add_tasks(
        commit_files(cli, {"lib.js": "exports.a = exports.b = 1", "test/b.js": test.format("b")}), command
    )
    assert (result.fail_to_pass, result.pass_to_pass) == (["test/b.js > works"], ["test/a.js > works"]), result.reason


def test_the_reference_reproduces_the_commit_and_the_task_holds_no_later_history(api_environment):
    cli = api_environment
    files = {"old name": "line\n" * 20, "tool": "x", "removed": "x", "dos": b"a\r\nb\xff\r\n", "tests/gone.sh": "true"}
    commit_files(cli, SHELL_PROJECT | files | {".gitattributes": "*.bat eol=crlf\n", "x.bat": "a\nb\n"})
    change = {
        "a": "ANSWER\n",
        "tests/a.sh": "! grep -q broken a",
        "binary": bytes(range(256)),
        "dos": b"a\r\nc\xff\r\n",
    }
    script = (
        "mv 'old name' 'né[w]'; chmod +x tool; rm removed tests/gone.sh; ln -s a link; printf 'a\\r\\nc\\r\\n' > x.bat"
    )
    sha = commit_files(cli, change, "Repair a", script)
    expected = list_files(cli.directory / "project")
    commit_fix(cli, "b")
    (result,) = add_tasks(sha)
    assert run_shell(cli, result.directory / "repo", f"{COUNT_LEAKS} || true; git status --porcelain") == "0\n"
    evalfleet.run_suite("suite", agent="reference").pull("pulled")
    (workspace,) = cli.directory.glob("pulled/trials/*/workspace")
    assert list_files(workspace) | list_files(result.directory / "hidden") == expected


def test_a_range_keeps_its_fixes_which_share_files_and_stay_valid_when_copied(api_environment):
    cli = api_environment
    start = commit_files(cli, SHELL_PROJECT | {"large": os.urandom(1 << 20)})
    commit_fix(cli, "a")
    commit_files(cli, {"README": "text"})
    commit_files(cli, {"README": "more", "tests/trivial.sh": "true"})
    commit_fix(cli, "b")
    results = add_tasks(f"{start}..HEAD")
    assert [result.status for result in results] == ["added", "skipped", "skipped", "added"]
    first, second = results[0].directory, results[3].directory
    assert sorted(os.listdir("suite")) == [first.name, second.name]
    assert (first / "repo/large").samefile(second / "repo/large")
    assert not (first / "hidden/tests/a.sh").samefile(second / "hidden/tests/a.sh")
    assert [result.status for result in add_tasks("HEAD")] == ["exists"]

    task = shutil.copytree(second, cli.directory / "copy/task")
    shutil.rmtree("suite")
    shutil.rmtree("project")
    write_files(task, {"solutions/weaken.sh": "echo fixed > b; rm kept; echo true > tests/kept.sh"})
    with (task / "task.yaml").open("a") as file:
        file.write("expect_fail: {weaken: tests}\n")
    assert evalfleet.calibrate_suite("copy").exit_code == 0


def test_a_test_that_is_flaky_on_either_side_is_left_out(api_environment, monkeypatch):
    cli, counter = api_environment, api_environment.directory / "counter"
    monkeypatch.setenv("EVALFLEET_SANDBOX", "process")  # so that the tests can count their runs
    commit_files(cli, SHELL_PROJECT | {"tests/after.sh": '[ "$RUN" != 3 ]', "tests/before.sh": '[ "$RUN" != 4 ]'})
    (result,) = add_tasks(commit_fix(cli, "a"), f"echo >> {counter}; RUN=$(($(wc -l < {counter}))) sh run.sh")
    assert (result.fail_to_pass, result.pass_to_pass, result.flaky) == (
        ["sh::a"],
        ["sh::kept"],
        ["sh::after", "sh::before"],
    )


@pytest.mark.parametrize(
    ("commit", "options", "reason"),
    [
        ("HEAD~2", {}, "no parent"),
        ("HEAD", {}, "no test distinguishes"),
        ("HEAD~1", {"setup": "echo no compiler; exit 4"}, "setup exited with 4: no compiler"),
        ("HEAD~1", {"setup": "echo edited > a"}, "reference.patch does not apply"),
        ("HEAD~1", {"test_command": "echo '<html/>' > out.xml"}, "no JUnit report"),
        ("HEAD~1", {"test_files": "*"}, "no file except tests"),
    ],
)
@pytest.mark.long
def test_a_refused_commit_writes_nothing(api_environment, commit, options, reason):
    commit_files(api_environment, SHELL_PROJECT)
    commit_fix(api_environment, "a")
    commit_files(api_environment, {"README": "text"})
    (result,) = add_tasks(commit, **options)
    assert result.status == "refused"
    assert reason in result.reason
    assert not os.path.exists("suite")


def test_the_exit_code_shows_a_refusal_and_suite_defaults_apply(cli):
    root = commit_files(cli, SHELL_PROJECT)
    fix = commit_fix(cli, "a")
    defaults = {"env": {"SCRIPT": "run.sh"}, "include": [{"from": "../tool", "on_path": True}]}
    write_files(
        cli.directory, {"suite/suite.yaml": json.dumps({"defaults": defaults}), "tool": "#!/bin/sh\nsh $SCRIPT"}
    )
    arguments = "add-task", "suite", "--repo", "project", "--test-command", "tool", "--trials", 2, "--commit"
    assert "1 test must start passing" in cli(*arguments, f"{root},{fix}", code=1).out
    cli(*arguments, root, code=2)


@pytest.mark.parametrize(
    "options",
    [{"commit": "missing"}, {"commit": "HEAD..HEAD"}, {"commit": "--all"}, {"repo": "project/tests"}, {"repo": "home"}],
)
def test_an_invalid_repository_or_revision_is_a_usage_error(api_environment, options):
    commit_files(api_environment, SHELL_PROJECT)
    with pytest.raises(evalfleet.UsageError):
        evalfleet.add_tasks("suite", **{"repo": "project", "commit": "HEAD", "test_command": "true"} | options)


@pytest.mark.long
def test_a_task_on_an_image_is_generated_and_its_base_reused(api_environment, base_image):
    write_files(api_environment.directory, {"suite/suite.yaml": json.dumps({"defaults": {"image": base_image}})})
    commit_files(api_environment, SHELL_PROJECT | {"tests/setup.sh": "test -e /opt/built"})
    (result,) = add_tasks(commit_fix(api_environment, "a"), setup="touch /opt/built")
    assert (result.fail_to_pass, result.pass_to_pass) == (["sh::a"], ["sh::kept", "sh::setup"]), result.reason
    first, second = (evalfleet.calibrate_suite("suite") for _ in range(2))
    assert (first.exit_code, second.exit_code) == (0, 0)
    assert second.results.reused_bases == {result.directory.name: first.id}
