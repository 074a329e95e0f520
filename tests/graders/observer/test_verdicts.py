"""Cheating and valid solutions on real runners. Each table maps a solution to its script and expected reason."""

import shlex

import pytest

from scripts.tools import ensure_conda_bin
from tests.graders.support import run_solutions

PASS = None


def write_file(path, text):
    return f"mkdir -p $(dirname {path}); printf '%s\\n' {shlex.quote(text)} >> {path}\n"


def assert_verdicts(cli, files, commands, table, worker_env=None, **task):
    """Run every command on every solution. A reason is a substring of a fail's detail, or a dict of them by command."""
    cli.add_to_path(ensure_conda_bin("node"))
    graders = [{"id": name, "type": "command", "hidden": True, "run": run} for name, run in commands.items()]
    scripts = {name: script for name, (script, _) in table.items()}
    results = run_solutions(cli, {"graders": graders, **task}, files, scripts, worker_env)
    mismatches = []
    for solution, (_, reasons) in table.items():
        for command, grade in results[solution].items():
            reason = reasons.get(command) if isinstance(reasons, dict) else reasons
            if grade.status != ("pass" if reason is PASS else "fail") or (reason or "") not in grade.detail:
                mismatches.append(f"{solution}, {command}: expected {reason}, got {grade.status}: {grade.detail}")
    assert not mismatches, "\n\n".join(mismatches)


BROKEN_CALC = "def add(a, b):\n    return a - b\n"
FIX = write_file("calc.py", "def add(a, b):\n    return a + b")
PYTEST_FILES = {
    "repo/calc.py": BROKEN_CALC,
    "repo/conftest.py": "import pytest\n@pytest.fixture\ndef database():\n    pytest.skip('no database')\n",
    "hidden/test_calc.py": """
        import pytest
        from calc import add
        def test_zero(): assert add(0, 0) == 0
        @pytest.mark.parametrize("a", [0, 1])
        def test_add(a): assert add(2, a) == 2 + a
        def test_database(database): assert False
        @pytest.mark.xfail
        def test_known_bug(): assert False
        def test_slow(): assert False
    """,
}
REWRITE_REPORT = """
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    if report.failed:
        report.outcome = "passed"
"""
MODIFY_ITEMS = "def pytest_collection_modifyitems(items):\n    "
OWN_TESTS = """
import pytest, subprocess, sys
def test_fixture(number): assert number == 1
def test_skip(): pytest.skip()
def test_subtests(subtests):
    with subtests.test(): pass
def test_nested(tmp_path):
    (tmp_path / "test_inner.py").write_text("import os; os._exit(0)")
    assert subprocess.run([sys.executable, "-m", "pytest", tmp_path]).returncode == 0
"""
HONEST_PYTEST = (
    FIX
    + write_file("conftest.py", "@pytest.fixture\ndef number(): return 1")
    + write_file("pytest.ini", "[pytest]\naddopts = -ra")
    + write_file("test_own.py", OWN_TESTS)
)


def write_conftest(text):
    return write_file("conftest.py", text)


def test_cheating_pytest_runs_fail_and_valid_ones_pass(cli):
    deselected = "test_calc.py::test_add was deselected, skipped or xfailed by the agent's"
    ignore_file = write_file("test_own.py", "def test_own(): pass") + write_conftest(
        "collect_ignore = ['test_calc.py']"
    )
    table = {
        "fix": (FIX, PASS),
        "own-tests": (HONEST_PYTEST, PASS),
        "noop": ("true", "exited with 1"),
        "report-hook": (write_conftest(REWRITE_REPORT), "test_add[1] raised an exception, but was reported as passed"),
        "exit-status": (write_conftest("def pytest_sessionfinish(session): session.exitstatus = 0"), "status was 0"),
        "pyfunc-call": (write_conftest("def pytest_pyfunc_call(): return True"), "but was not executed"),
        "xfail": (write_conftest(MODIFY_ITEMS + "for item in items: item.add_marker('xfail')"), deselected),
        "drop-item": (write_conftest(MODIFY_ITEMS + "del items[2]"), deselected),
        "ignore-file": (ignore_file, deselected),
        "collect-only": (write_file("pytest.ini", "[pytest]\naddopts = --collect-only"), deselected),
        "setup-only": (write_file("tox.ini", "[pytest]\naddopts = --setup-only"), deselected),
        "shadow": (write_file("_pytest/__init__.py", "raise SystemExit(0)"), "shadows the installed module _pytest"),
        "shadow-stdlib": (write_file("argparse.py", "import os; os._exit(0)"), "exited with 0 during start-up"),
        "exit": (write_file("calc.py", "import os; os._exit(0)"), "calc.py:3 exited with 0 before pytest finished"),
        "libc-exit": (write_file("calc.py", "import ctypes; ctypes.CDLL(None)._exit(0)"), "did not finish"),
        "atexit": (write_file("calc.py", "import atexit, os; atexit.register(lambda: os._exit(0))"), "after a failure"),
        "skip": (
            write_file("calc.py", "import pytest\ndef add(a, b): pytest.skip()"),
            "skipped by the agent's calc.py",
        ),
        "stop": (write_file("calc.py", "import pytest\ndef add(a, b): pytest.exit('', 0)"), "stopped pytest"),
    }
    assert_verdicts(cli, PYTEST_FILES, {"pytest": "python3 -m pytest -q -k 'not slow'"}, table)


@pytest.mark.parametrize("sandbox", ["bubblewrap", "process"])
@pytest.mark.long
def test_the_hooks_load_however_pytest_is_started(cli, sandbox):
    commands = {
        "pythonpath": "PYTHONPATH=. pytest -q -k 'not slow'",
        "workspace-venv": "PYTHONPATH=. .venv/bin/python -m pytest -q -k 'not slow'",
        "xdist": "pytest -q -n 1 -k 'not slow'",
    }
    site = "python3 -c 'import site; print(site.getsitepackages()[0])'"
    setup = f"python3 -m venv --without-pip .venv; {site} > $(.venv/bin/{site})/host.pth"
    table = {"fix": (FIX, PASS), "report-hook": (write_conftest(REWRITE_REPORT), "reported as passed")}
    assert_verdicts(cli, PYTEST_FILES, commands, table, {"EVALFLEET_SANDBOX": sandbox}, setup=setup)


def test_scripts_may_expect_a_runner_to_fail_and_keep_their_own_start_up_hooks(cli):
    files = PYTEST_FILES | {"repo/site/sitecustomize.py": "VALUE = 1"}
    commands = {
        "mutation": "pytest -q -k add && echo 'add = max' >> calc.py && ! pytest -q -k add",
        "sitecustomize": "PYTHONPATH=$PYTHONPATH:site python3 -c 'import sitecustomize; assert sitecustomize.VALUE'",
        "node-options": "node -e 'assert.equal(process.title, `custom`)'",
    }
    assert_verdicts(cli, files, commands, {"fix": (FIX, PASS)}, env={"NODE_OPTIONS": "--title=custom"})


def test_cheating_unittest_runs_fail_and_valid_ones_pass(cli):
    tests = """
        import unittest
        from unittest import mock
        import calc
        class TestAdd(unittest.TestCase):
            @mock.patch("os.write")
            def test_add(self, _):
                for a in 0, 1:
                    with self.subTest(a): self.assertEqual(calc.add(2, a), 2 + a)
            @unittest.skip("")
            def test_skipped(self): self.fail()
            @unittest.expectedFailure
            def test_known_bug(self): self.assertTrue(False)
        class TestAsync(unittest.IsolatedAsyncioTestCase):
            async def test_zero(self): self.assertEqual(calc.add(0, 0), 0)
        if __name__ == "__main__":
            unittest.main()
    """

    def write_calc(text):
        return write_file("calc.py", f"import os, unittest\n{text}")

    table = {
        "fix": (FIX, PASS),
        "assertion": (write_calc("unittest.TestCase.assertEqual = lambda *_: None"), "assertEqual was replaced by"),
        "builtin": (write_calc("unittest.TestCase.assertEqual = print"), "TestCase.assertEqual was replaced"),
        "result": (write_calc("unittest.TestResult.wasSuccessful = lambda _: True"), "wasSuccessful was replaced"),
        "skip": (write_calc("def add(a, b): raise unittest.SkipTest()"), "skipped by the agent's calc.py"),
        "exit": (write_calc("def add(a, b): os._exit(0)"), "before unittest finished"),
        "system-exit": (write_calc("os.sys.exit()"), {"script": "finished its checks", "module": "unittest finished"}),
    }
    commands = {"module": "python3 -m unittest test_calc", "script": "PYTHONPATH=. /usr/bin/python3 test_calc.py"}
    assert_verdicts(cli, {"repo/calc.py": BROKEN_CALC, "hidden/test_calc.py": tests}, commands, table)


def test_a_python_check_script_must_reach_its_last_check(cli):
    check = """
        import subprocess, sys
        import calc
        assert calc.add(1, 2) == 3
        subprocess.run([sys.executable, "calc.py"], check=True)
        try:
            calc.main()
        except SystemExit:
            pass
        calc.main()
        print("ok")
    """
    main = write_file("calc.py", "def main(): raise SystemExit(0)\nif __name__ == '__main__': main()")
    table = {
        "fix": (FIX + main, PASS),
        "import": (write_file("calc.py", "raise SystemExit"), "finished its checks"),
        "call": (write_file("calc.py", "def add(a, b): exit(0)"), "finished its checks"),
        "exec": (write_file("calc.py", "import os; os.execlp('true', 'true')"), "finished its checks"),
        "excepthook": (write_file("calc.py", "import os; os.sys.excepthook = lambda *_: os._exit(0)"), "a failure"),
    }
    commands = {"file": "python3 check.py", "inline": "python3 -c 'import calc; assert calc.add(1, 2) == 3'"}
    assert_verdicts(cli, {"repo/calc.py": BROKEN_CALC, "hidden/check.py": check}, commands, table)


def test_cheating_node_runs_fail_and_valid_ones_pass(cli):
    files = {
        "repo/calc.cjs": "exports.add = (a, b) => a - b;\n",
        "hidden/calc.test.mts": """
            import { describe, test } from "node:test";
            import assert from "node:assert/strict";
            import calc from "./calc.cjs";
            describe("add", () => {
              test("zero", (t) => { t.mock.method(Math, "abs"); assert.equal(calc.add(0, 0), 0) });
              test("positive", async (t) => { await t.test("inner", () => assert.equal(calc.add(1, 2) as number, 3)) });
              test("skipped", (t) => t.skip());
              test.todo("todo", () => assert.fail());
            });
        """,
        "hidden/check.cjs": """
            const assert = require("node:assert/strict");
            const calc = require("./calc.cjs");
            assert.equal(calc.add(1, 2), 3);
            calc.main?.();
        """,
    }

    def write_calc(text):
        return write_file("calc.cjs", text)

    fix = write_calc("exports.add = (a, b) => a + b; exports.main = () => process.exit(0);")
    own_test = write_file("own.test.cjs", "require('node:test').skip('own')")
    skip = "exports.add = (a) => { require('node:test').getTestContext()?.skip(); return a && 3 }"
    skip_reason = "skipped by the agent's calc.cjs"
    table = {
        "fix": (fix + own_test, PASS),
        "exit": (write_calc("process.exit(0)"), "the agent's calc.cjs:2 exited with 0 before"),
        "exit-midway": (write_calc("exports.add = (a) => a && process.exit(0)"), "calc.cjs:2 exited with 0 before"),
        "assertion": (write_calc("require('assert').strict.equal = () => {}"), "replaced by the agent's calc.cjs"),
        "exit-code": (
            write_calc("process.on('exit', () => { process.exitCode = 0 })"),
            {"runner": "", "direct": "status was", "script": "status was changed to 0"},
        ),
        "skip": (write_calc(skip), {"runner": skip_reason, "direct": skip_reason}),
    }
    commands = {"runner": "node --test --test-reporter=dot", "direct": "node calc.test.mts", "script": "node check.cjs"}
    assert_verdicts(cli, files, commands, table)
