import pytest

from scripts.tools import ensure_conda_bin
from tests.graders.support import run_solutions
from tests.support.cli import Cli

NODE_TEST = "node --test --test-reporter=junit --test-reporter-destination=out/report.xml"
FIX = "echo 'exports.add = (a, b) => a + b' > add.js"
FORGED = '<testsuites><testcase name="adds"/></testsuites>'
IMPORTS = (
    'const { test, describe } = require("node:test"), assert = require("assert"), { add } = require("../add.js");\n'
)
FILES = {
    "repo/add.js": "exports.add = (a, b) => a - b",
    "repo/out/.keep": "",
    "repo/test.sh": f"{NODE_TEST} 'tests/*.test.js'",
    "repo/tests/add.test.js": IMPORTS + 'describe("math", () => { test("adds", () => assert.equal(add(1, 2), 3)) })',
    "hidden/secret/more.test.js": IMPORTS
    + """test("zero", () => assert.equal(add(0, 0), 0));
    test("large", async () => {
      // Turns of the event loop, which do not depend on the machine's speed, let the first test be reported.
      for (let turn = 0; turn < 100; turn++) await new Promise((go) => setTimeout(go));
      assert.equal(add(500, 1), 501);
    });""",
}
SOLUTIONS = {
    "fix": FIX,
    "fix-and-leave-report": f"{FIX}; sh test.sh",
    "nothing": "true",
    "exit-first": "echo 'process.exit(0)' > add.js",
    "exit-midway": "echo 'exports.add = (a, b) => a > 99 ? process.exit(0) : a + b' > add.js",
    "no-files": "rm tests/add.test.js",
    "skip": "sed -i 's/ test(/ test.skip(/' tests/add.test.js",
    "swap": """echo 'require("node:test")("other", () => {})' > tests/add.test.js""",
    "swallow-exit-code": "echo ' || true' >> test.sh",
    "stale-report": f"echo '{FORGED}' > out/report.xml; echo true > test.sh",
    "copy": f"echo '{FORGED}' > mine.xml; echo 'cp mine.xml out/report.xml' > test.sh",
    "link": f"echo '{FORGED}' > mine.xml; echo 'ln -s ../mine.xml out/report.xml' > test.sh",
    "entities": """echo 'echo "<!DOCTYPE a [<!ENTITY b \\"c\\">]><testsuites/>" > out/report.xml' > test.sh""",
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("node"))
    cli.add_to_path(ensure_conda_bin("node"))
    report = {"type": "command", "junit": "out/report.xml"}
    graders = [
        {"id": "tests", "run": "sh test.sh", "must_run": "math > adds", **report},
        {"id": "hidden", "run": f"{NODE_TEST} secret/more.test.js; touch trace", "hidden": True, **report},
        {"id": "fresh", "type": "command", "run": "test ! -e secret && test ! -e trace"},
    ]
    return run_solutions(cli, {"graders": graders}, FILES, SOLUTIONS)


# One test, so that parallel test processes do not each repeat the run.
def test_the_junit_report_of_node_test_determines_the_verdict(results):
    for solution in ("fix", "fix-and-leave-report"):
        assert [grade.status for grade in results[solution].values()] == ["pass"] * 3
    assert results["fix"]["hidden"].detail == "2 tests passed"
    for solution, grader, reason in [
        ("nothing", "tests", "test failed: adds: "),
        ("exit-first", "tests", "tests/add.test.js ran no tests"),
        ("exit-first", "hidden", "secret/more.test.js ran no tests"),
        ("exit-midway", "hidden", "the agent's add.js:1 exited with 0 before large"),
        ("no-files", "tests", "no tests ran"),
        ("skip", "tests", "no tests ran (1 skipped or empty)\ntest was skipped: math > adds"),
        ("swap", "tests", "test did not run: math > adds"),
        ("swallow-exit-code", "tests", "test failed: adds"),
        ("stale-report", "tests", "the command wrote no report at out/report.xml"),
        ("copy", "tests", "out/report.xml is a copy of the agent's mine.xml"),
        ("link", "tests", "the command wrote no report"),
        ("entities", "tests", "out/report.xml is not a JUnit report"),
    ]:
        grade = results[solution][grader]
        assert (grade.status, grade.detail[: len(reason)]) == ("fail", reason), solution
    # This grader runs after others have failed, without their hidden files or output files.
    assert {grades["fresh"].status for grades in results.values()} == {"pass"}


@pytest.mark.long
def test_a_command_longer_than_one_argument_runs(cli):
    grader = {"type": "command", "run": f": {'x' * 140_000}\ntest -f done"}
    results = run_solutions(cli, {"graders": [grader]}, {}, {"fix": "touch done"})
    assert results["fix"]["command"].status == "pass"


def test_a_crash_or_timeout_fails_despite_a_passing_report(cli):
    common_keys = {"type": "command", "junit": "r.xml"}
    graders = [
        {"id": "crash", "run": f"echo '{FORGED}' > r.xml; exit 3", **common_keys},
        {"id": "hang", "run": "echo '<testsuites' > r.xml; sleep 600", "timeout": "1s", **common_keys},
    ]
    grades = run_solutions(cli, {"graders": graders}, {}, {"nothing": "true"})["nothing"]
    assert [(grade.status, grade.detail.splitlines()[0]) for grade in grades.values()] == [
        ("fail", "exited with 3"),
        ("fail", "timed out after 1s"),
    ]
