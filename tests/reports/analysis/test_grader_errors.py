"""A non-gating grader's error changes no trial status, but appears in every report."""

TASK = """
    prompt: p
    graders:
      - {type: command, run: exit 0}
      - {id: style, type: command, run: no-such-linter, gating: false}
"""


def test_a_non_gating_graders_error_is_a_red_flag(cli):
    suite = cli.suite({"t/task.yaml": TASK})
    terminal = cli("run", suite, "--agent", "noop", "--trials", "2").out
    results = cli("report", "latest", "--json").json
    (flag,) = results["red_flags"]
    assert (results["passed"], results["errors"]) == (2, 0)
    assert all(part in flag for part in ("style", "2 trials", "no-such-linter"))
    (markdown,) = cli.directory.glob("store/runs/*/RESULTS.md")
    assert "no-such-linter" in terminal and "no-such-linter" in markdown.read_text()
