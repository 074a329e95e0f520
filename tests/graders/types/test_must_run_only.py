from tests.graders.support import run_solutions


def test_only_the_listed_tests_decide(cli):
    run = 'echo "<testsuite>$(cat cases)</testsuite>" > r.xml; exit 1'
    grader = {"type": "command", "run": run, "junit": "r.xml", "must_run": ["c::a"], "must_run_only": True}
    case = '<testcase classname="c" name="{}">{}</testcase>'.format
    reports = {
        "other-fails": case("a", "") + case("a[1]", "<failure/>"),
        "fails": case("a", "<failure/>") + case("b", ""),
        "skipped": case("a", "<skipped/>") + case("b", ""),
        "missing": case("b", ""),
    }
    grades = run_solutions(
        cli, {"graders": [grader]}, {}, {name: f"echo '{xml}' > cases" for name, xml in reports.items()}
    )
    assert [name for name in reports if grades[name]["command"].status == "pass"] == ["other-fails"]
