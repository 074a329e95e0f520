import io

import pytest

from evalfleet.filesystem.trees import Entry
from evalfleet.graders.execution.junit import find_cases, read_cases
from evalfleet.graders.files.contents import UnreadableError
from tests.graders.support import run_solutions


def parse_cases(xml):
    return read_cases(Entry("r.xml", "file", size=len(xml), open=lambda: io.BytesIO(xml.encode())))


def test_a_failure_outside_any_test_counts_and_a_failing_todo_does_not():
    todo = '<testcase name="a"><skipped type="todo"/><failure/></testcase>'
    assert [case.outcome for case in parse_cases(f"<testsuite>{todo}<error>hook</error></testsuite>")] == [
        "skipped",
        "failed",
    ]


def test_a_large_report_is_parsed_completely():
    assert (
        len(parse_cases("<testsuites><testsuite>" + "<testcase name='a'/>" * 20_000 + "</testsuite></testsuites>"))
        == 20_000
    )


@pytest.mark.parametrize("xml", ["", "<html><testcase/></html>", "<testsuite><testcase/>", "<testsuite>" * 9999])
def test_an_invalid_report_is_rejected(xml):
    with pytest.raises(UnreadableError):
        parse_cases(xml)


@pytest.mark.parametrize(
    ("query", "is_match"),
    [
        ("TestUrl::test_join", True),
        ("tests/test_url.py::TestUrl::test_join", True),
        ("tests/test_url.py::TestUrl::test_join[a/b]", True),
        ("tests/test_url.py::TestUrl", True),
        ("tests/test_url.py::TestUrl::test_join[c]", False),
        ("tests/test_other.py::TestUrl::test_join", False),
    ],
)
def test_a_parametrized_test_matches_its_pytest_ids(query, is_match):
    (case,) = parse_cases('<testsuite><testcase classname="tests.test_url.TestUrl" name="test_join[a/b]"/></testsuite>')
    assert find_cases([case], [query], "/workspace") == {query: [case] * is_match}


def test_a_report_from_pytest_is_parsed(cli):
    tests = "class TestAdd:\n    def test_small(self):\n        import add\n        assert add.SUM == 3"
    names = ["test_small", "TestAdd::test_small", "test_add.TestAdd.test_small", "test_add.py::TestAdd::test_small"]
    grader = {"type": "command", "run": "pytest -q --junitxml=r.xml", "junit": "r.xml", "must_run": names}
    solutions = {"fix": "echo SUM=3 > add.py", "exit": "echo 'import os; os._exit(0)' > add.py"}
    grades_by_solution = run_solutions(cli, {"graders": [grader]}, {"repo/test_add.py": tests}, solutions)
    assert [grades["command"].detail.splitlines()[0] for grades in grades_by_solution.values()] == [
        "1 test passed",
        "the command wrote no report at r.xml",
    ]
