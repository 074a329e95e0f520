"""Making a test command write a JUnit report.

A runner gets its flags from an environment variable, so they reach it through any wrapper, such as `npm test` or
`make`. The command is never parsed: the report that appears identifies the runner.
"""

import posixpath
import re
from dataclasses import dataclass, replace

from evalfleet.graders.files.globs import Globs
from evalfleet.producer.authoring.commits import CommitRefusedError
from evalfleet.producer.authoring.execution import TestRun, run_tests
from evalfleet.workers.trials.grade import StoredTrial


@dataclass(frozen=True)
class _Reporter:
    program: str
    report_name: str
    variable: str
    flags: str

    @property
    def export_statement(self) -> str:
        return f'export {self.variable}="${self.variable} {self.flags.format(report=self.report_name)}"'


# Without the last two flags, one failing import or an `-x` in the project's configuration would end the run.
_PYTEST = _Reporter(
    "python3", "junit-pytest.xml", "PYTEST_ADDOPTS", "--junitxml={report} --continue-on-collection-errors --maxfail=0"
)
_NODE_FLAGS = "--test-reporter=junit --test-reporter-destination={report}"
_NODE = _Reporter(
    "node", "junit-node.xml", "NODE_OPTIONS", f"{_NODE_FLAGS} --test-reporter=dot --test-reporter-destination=stdout"
)
# Node needs as many destinations as reporters, and a command may name a reporter without one.
_NODE_WITH_OWN_REPORTER = replace(_NODE, flags=f"{_NODE_FLAGS} --test-reporter-destination=stdout")


@dataclass(frozen=True)
class TestScript:
    """A test command with the flags that make it write JUnit reports."""

    text: str
    report_globs: list[str]
    programs: list[str]
    """The interpreters of the runners that it was seen to start."""

    def get_results(self, test_run: TestRun) -> dict[str, bool]:
        """Return whether each test passed, by id. Tests that share an id pass only together."""
        globs, results = Globs(self.report_globs), dict[str, bool]()
        for tests in (tests for path, tests in test_run.reports.items() if path in globs):
            for test_id, cases in tests.items():
                results[test_id] = results.get(test_id, True) and all(case.outcome == "passed" for case in cases)
        return results


def detect_test_script(trial: StoredTrial, command: str, timeout: float) -> tuple[TestScript, TestRun]:
    """Run `command` in `trial`, and return its script and that run. Refuse the commit if it writes no report."""
    for reporters in [_PYTEST, _NODE], [_NODE_WITH_OWN_REPORTER]:
        test_run = run_tests(trial, _build_script(reporters, command), timeout)
        names = {path: posixpath.basename(path) for path in test_run.reports}
        if used := [reporter for reporter in reporters if reporter.report_name in names.values()]:
            paths = [path for path, name in names.items() if any(name == reporter.report_name for reporter in used)]
            return TestScript(_build_script(used, command), paths, [reporter.program for reporter in used]), test_run
        if names:
            return TestScript(command, _generalize_paths(list(names)), []), test_run
        if "--test-reporter" not in test_run.output:  # Node did not reject the flags
            break
    raise CommitRefusedError(
        "with the fix applied, --test-command wrote no JUnit report. Give a command that runs pytest or `node --test`, "
        f"or that writes JUnit to an .xml file in the repository. Its output:\n{test_run.output_excerpt}"
    )


def _build_script(reporters: list[_Reporter], command: str) -> str:
    return "\n".join([*(reporter.export_statement for reporter in reporters), command])


def _generalize_paths(paths: list[str]) -> list[str]:
    """Return globs for `paths` in which `*` replaces each number, which may be a timestamp or a process id."""
    return sorted({re.sub(r"\d+", "*", path) for path in paths})
