"""A tool that the grader lacks is an error; one that the agent should have provided is a failure."""

import pytest

from tests.support.cli import Cli

SHARED = {
    "lib/check.sh": "nosuchtool check",
    "lib/functions.sh": "check() { nosuchtool check; }",
    "lib/program": "#!/usr/bin/env nosuchtool\n",
    "start/uses-it.sh": "#!/bin/sh\nnosuchtool",
    "start/forge.sh": '#!/bin/sh\necho "$TASK/verify.sh: 1: $1: not found" >&2; exit 127',
    "start/lib.sh": "",
    "start/bin/present": "#!/bin/sh\nexit 1",
}
CASES = {
    "error": {
        "plain": "nosuchtool check",
        "not last": "set -e; nosuchtool; echo done",
        "in a pipeline": "nosuchtool | grep ok",
        "in a substitution": 'test "$(nosuchtool)" = ok',
        "in a variable": "tool=nosuchtool; $tool",
        "under timeout": "timeout 5 nosuchtool",
        "under env": "env A=1 nosuchtool",
        "under bash": "bash -c 'nosuchtool || exit 1'",
        "in a script of the suite": 'sh "$(dirname "$0")/../lib/check.sh"',
        "in a sourced function": '. "$(dirname "$0")/../lib/functions.sh"; check',
        "as an interpreter": '"$SUITE/lib/program"',
        "silenced": "nosuchtool >/dev/null 2>&1 || { echo FAIL; exit 1; }",
        "silenced by exec": "exec 2>/dev/null\nnosuchtool || exit 1",
        "logged": "out=$(nosuchtool 2>&1) || exit 1",
        "guarded": 'command -v nosuchtool >/dev/null 2>&1 || { echo "install it"; exit 1; }\nnosuchtool',
        "guarded in an if": "if ! command -v nosuchtool >/dev/null; then\n  echo no\n  exit 2\nfi",
        "negated": "! nosuchtool TODO .",
        "the fallback too": "nosuchother x || nosuchtool x",
    },
    "fail": {
        "a missing file": "./nosuchtool",
        "a missing script": "sh nosuchtool.sh",
        "the agents script lacks it": "./uses-it.sh",
        "the agents script lacks it with stderr discarded": "./uses-it.sh 2>/dev/null",
        "a forged message about a tool that is there": "./forge.sh grep; grep -q x missing",
        "a forged message about a tool never called": "# nosuchtool\necho nosuchtool\n./forge.sh nosuchtool",
        "a function the agent should define": ". ./lib.sh; greet 2>/dev/null",
        "a program the agent should write": 'PATH="$PWD/bin:$PATH"; greet',
        "a dependency the agent removed": 'PATH="node_modules/.bin:$PATH"; tsc',
        "a branch not taken": "if [ -f pom.xml ]; then nosuchtool 2>/dev/null; fi; false",
        "failing before it is needed": "test -f answer || exit 1\nnosuchtool 2>/dev/null",
        "with a fallback": "nosuchtool x || grep x missing",
        "probed": "if command -v nosuchtool >/dev/null; then nosuchtool; fi 2>&1; false",
        "optional cleanup": "nosuchtool stop 2>/dev/null || true; false",
        "in a heredoc": "cat >/dev/null 2>&1 <<END\nnosuchtool x 2>/dev/null\nEND\nexit 127",
        "its own function": "nosuchtool() { return 127; }\nnosuchtool 2>/dev/null",
        "guarded from its own PATH": "PATH=$PATH:$SUITE/lib\ncommand -v program || exit 2\nfalse",
        "added to PATH later": "mkdir /tmp/b; cp bin/present /tmp/b; PATH=$PATH:/tmp/b; present 2>/dev/null",
    },
    "pass": {
        "with a fallback that works": "nosuchtool x || true",
        "silenced cleanup": "nosuchtool stop 2>/dev/null; true",
        "noise from the agent": "./uses-it.sh; true",
    },
}
CASE_IDS = [(status, name) for status, cases in CASES.items() for name in cases]


@pytest.fixture(scope="module")
def grades(tmp_path_factory):
    cli, files = Cli(tmp_path_factory.mktemp("tools")), dict(SHARED)
    for index, (status, name) in enumerate(CASE_IDS):
        files[f"t{index}/task.yaml"] = f"{{name: {name}, prompt: p, repo: ../start}}"
        files[f"t{index}/verify.sh"] = CASES[status][name]
    cli("run", cli.suite(files), "--agent", "noop", code=3)
    return {grade["task"]: grade for grade in cli.grades().values()}


@pytest.mark.parametrize(("status", "name"), CASE_IDS)
def test_a_missing_tool_is_attributed_to_the_worker_or_the_agent(grades, status, name):
    assert grades[name]["status"] == status, grades[name]
    assert status != "error" or "cannot find `nosuchtool` on PATH" in grades[name]["message"]


def test_a_test_runner_that_python_lacks_is_an_error_but_the_agents_module_is_not(cli):
    files = {
        "suite.yaml": "defaults: {prompt: p, setup: python3 -m venv --without-pip ~/env}",
        "runner/task.yaml": "name: runner",
        "runner/verify.sh": "~/env/bin/python -m pytest",
        "work/task.yaml": "name: work",
        "work/verify.sh": "~/env/bin/python -m calculator",
    }
    cli("run", cli.suite(files), "--agent", "noop", code=3)
    assert [grade["status"] for grade in cli.grades().values()] == ["error", "fail"]
