import pytest

import evalfleet
from evalfleet.records.evidence import Grade
from evalfleet.store import layout

GRADERS = """
    def half(trial): return {"passed": False, "score": 0.5}
    def quarter(trial): return {"passed": True, "score": 0.25}
    def binary(trial): return True
    def crash(trial): return open("missing")
    def excessive(trial): return {"passed": True, "score": 7}
"""
REPORT = (
    '<testsuite><testcase name="a"/><testcase name="b"/><testcase name="c"/>'
    '<testcase name="d"><failure/></testcase><testcase name="e"><skipped/></testcase></testsuite>'
)
JUNIT = "{type: command, junit: report.xml, run: 'cp $SUITE/report.xml .; exit 1'%s}"


def format_python_grader(function, keys=""):
    return f"{{id: {function}, type: python, file: graders.py, function: {function}, {keys}}}"


# The graders of each task, and its expected status and score.
TASKS = {
    "unscored": ([format_python_grader("binary")], "pass", 1),
    "weighted": (
        [format_python_grader("half", "weight: 3"), format_python_grader("quarter"), format_python_grader("binary")],
        "fail",
        (3 * 0.5 + 0.25) / 4,
    ),
    "opt-in": ([format_python_grader("quarter"), format_python_grader("binary", "weight: 1")], "pass", 0.625),
    "opt-out": ([format_python_grader("quarter", "weight: 0")], "pass", 1),
    "crashed": ([format_python_grader("quarter"), format_python_grader("crash")], "fail", 0.125),
    "invalid": ([format_python_grader("excessive")], "error", None),
    "unknown": (
        [format_python_grader("quarter"), format_python_grader("excessive", "gating: false, weight: 1")],
        "pass",
        None,
    ),
    "junit": ([JUNIT % ""], "fail", 0.75),
    "must-run": ([JUNIT % ", must_run: [e, f]"], "fail", 0.5),
    "no-report": (["{type: command, junit: report.xml, run: 'true'}", format_python_grader("quarter")], "fail", 0.125),
}


def test_a_trials_score_is_the_weighted_mean_of_its_scoring_graders(api_environment):
    files = {f"{name}/task.yaml": f"prompt: x\ngraders: [{', '.join(task[0])}]" for name, task in TASKS.items()}
    run = evalfleet.run_suite(
        api_environment.suite(files | {"graders.py": GRADERS, "report.xml": REPORT}), agent="noop"
    )
    expected = {name: (status, pytest.approx(score)) for name, (_, status, score) in TASKS.items()}
    assert {trial["case"]: (trial["status"], trial["score"]) for trial in run.iter_trials()} == expected
    (arm,) = evalfleet.load_run().results.arms
    assert {case.id: case.mean_score for case in arm.cases} == {name: score for name, (_, score) in expected.items()}
    known_sum = sum(score or 0 for *_, score in TASKS.values())
    assert (arm.mean_score, arm.bounds["mean_score"]) == (None, pytest.approx((known_sum / 10, known_sum / 10 + 0.2)))
    stored = run.store.get(layout.get_trial_key(run.id, "weighted.noop.1", layout.GRADE))
    assert b'"score":0.4375' in stored
    assert [result.score for result in Grade.model_validate_json(stored).grades] == [0.5, 0.25, None]
