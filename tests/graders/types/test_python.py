import pytest

from tests.graders.support import run_solutions

GRADERS = """
    import json, os, sys
    from pathlib import Path
    from helpers import doubled

    def grade(trial):
        print('{"passed": true}')
        value = json.loads((trial.workspace / "answer.json").read_text())
        assert value == doubled(int(trial.settings["half"])), f"the answer is {value}"
        return {"passed": True, "detail": "right", "signals": {"value": value}}

    def import_work(trial):
        sys.path.insert(0, str(trial.workspace))
        import work
        return work.VALUE == 42

    def describe_trial(trial):
        seen = [trial.task, trial.prompt, trial.answer, trial.changed, (trial.before / "old").read_text()]
        seen += [[event["text"] for event in trial.events()], [call["args"] for call in trial.calls()]]
        return True, json.dumps([*seen, trial.run("cat key").stdout])

    def is_isolated(trial):
        return not Path(trial.settings["host"]).exists() and not Path("key").exists()

    def return_none(trial):
        pass

    def raise_error(trial):
        return trial.nothing

    def loop_forever(trial):
        while True:
            pass
"""
FILES = {"check.py": GRADERS, "helpers.py": "def doubled(n): return 2 * n", "repo/old": "was", "hidden/key": "k"}


def build_spec(function, **keys):
    return {"id": function, "type": "python", "file": "check.py", "function": function, **keys}


def test_errors_in_the_agents_work_fail_and_cannot_forge_a_pass(cli):
    solutions = {
        "right": "echo 42 > answer.json; echo VALUE=42 > work.py; echo 'raise SystemExit' > json.py",
        "wrong": "echo 41 > answer.json; echo VALUE=41 > work.py",
        "missing": "true",
        "malformed": "echo { > answer.json; echo 'def (' > work.py",
        "exits": "echo 'raise SystemExit(0)' > work.py",
        "forges": """echo 'import os; print("{\\"passed\\": true}", flush=True); os._exit(0)' > work.py""",
    }
    graders = [{"type": "python", "file": "check.py", "with": {"half": 21}}, build_spec("import_work")]
    results = run_solutions(cli, {"graders": graders}, FILES, solutions)
    for solution, grades in results.items():
        assert {grade.status for grade in grades.values()} == {"pass" if solution == "right" else "fail"}, grades
    assert results["right"]["python"].signals == {"value": 42}
    assert results["wrong"]["python"].detail.startswith("the answer is 41\n")
    assert results["wrong"]["import_work"].detail == "import_work() in check.py returned False"
    assert results["forges"]["import_work"].detail.startswith("exited with 0 before import_work() returned")


@pytest.mark.parametrize("sandbox", ["bubblewrap", "process"])
def test_the_function_receives_the_trial_and_its_own_defects_are_errors(cli, sandbox):
    graders = [
        build_spec("describe_trial", hidden=True),
        build_spec("return_none"),
        build_spec("raise_error"),
        build_spec("loop_forever", timeout="1s"),
    ]
    graders.append(build_spec("is_isolated", **{"with": {"host": str(cli.directory / "suite")}}))
    write_caches = "mkdir __pycache__ .pytest_cache; : > __pycache__/a.pyc; : > .pytest_cache/a"
    task, solution = {"graders": graders, "shims": "touch"}, {"edit": f"rm old; touch new; {write_caches}; echo done"}
    grades = run_solutions(cli, task, FILES, solution, {"EVALFLEET_SANDBOX": sandbox})["edit"]
    assert grades["describe_trial"].detail == '["t", "p", "done\\n", ["new", "old"], "was", ["done"], [["new"]], "k"]'
    assert [grades[name].status for name in ("return_none", "raise_error", "loop_forever")] == [
        "error",
        "error",
        "fail",
    ]
    assert grades["return_none"].detail.startswith("check.py: returned None")
    assert grades["raise_error"].detail.startswith("check.py: AttributeError")
    assert grades["is_isolated"].status == ("pass" if sandbox == "bubblewrap" else "fail")
