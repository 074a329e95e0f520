import csv
import io
from typing import get_args
from xml.etree import ElementTree

import pytest

from evalfleet.producer.cli.terminal import print_blocks
from evalfleet.records.evidence import TerminationReason
from evalfleet.records.plan import Arm, Gate
from evalfleet.records.results import Effect
from evalfleet.reports.analysis.gate import evaluate_gate
from evalfleet.reports.formats.junit import render_junit
from evalfleet.reports.formats.markdown import render_markdown
from evalfleet.reports.formats.numbers import ENDING_DESCRIPTIONS, format_dollars, format_percent, format_range
from evalfleet.reports.formats.spreadsheet import write_csv
from evalfleet.reports.views.full_report import build_full_report
from evalfleet.reports.views.run_list import ArmCard, RunCard, build_run_list
from tests.support.results import make_results, make_run

FULL, BARE = Arm(agent="claude", model="opus"), Arm(agent="claude", model="opus", ablation="bare")
DEV_LOOP = dict.fromkeys("dev_launches bypass_runs binary_launches dev_rebuilds calls_before_dev lookups".split(), 1)


def render_report(run):
    return render_markdown(build_full_report(None, *run).to_page_blocks("directory"))


def test_page_starts_with_the_gate_result_and_lists_failure_reasons():
    run = make_run({"a": "pp", "b": "pf"}, ending="timeout")
    run[1].arms[0].intervals["pass_at_1"] = 0.123, 0.987
    text = render_report(run)
    assert text.split("\n\n")[2] == "**Gate failed (exit 1): claude: 1 of 4 trials failed.**"
    assert "| claude | 75.0% (12-99%) |" in text
    assert "| claude | hidden (1) | timed out (4) |" in text
    assert "- b.claude.2 (failed 1 of 2): the agent timed out; hidden: 2 tests failed" in text
    assert f"evalfleet show {run[1].run} b.claude.2\n" in text


@pytest.mark.parametrize("ending", sorted({*get_args(TerminationReason)} - {"finished"}))
def test_every_abnormal_ending_is_described_in_markdown_and_junit(ending):
    run, prefix = make_run({"a": "f"}, ending=ending), f"the agent {ENDING_DESCRIPTIONS[ending]}; "
    assert f"{prefix}hidden: 2 tests failed" in render_report(run)
    assert ElementTree.fromstringlist(render_junit(*run[1:])).find(".//failure").get("message").startswith(prefix)


def test_failure_names_its_arm_if_arms_differ_only_by_model():
    run = make_run((FULL, {"a": "pp"}), (Arm(agent="claude", model="haiku"), {"a": "pf"}))
    assert "(claude haiku, failed 1 of 2): hidden" in render_report(run)


def test_errors_are_listed_separately_and_an_unknown_rate_shows_its_bounds():
    run = make_run({"a": "pp", "b": "pe"})
    text = render_report(run)
    assert "| unknown (50-100%) | unknown (50-100%) | 1 |" in text
    assert "- b.claude.2: API down" in text
    assert "Failures" not in text
    assert f"evalfleet resume {run[1].run}" in text


def test_an_ablation_is_shown_with_its_reading_and_is_not_gated():
    run = make_run((FULL, {"a": "pp"}), (BARE, {"a": "pf"}))
    run[1].effects = [Effect(arm=1, against=0, cases=1, difference=-0.5, interval=(-1, 0.9), reading="Too few.")]
    assert "| claude opus bare | claude opus | -50.0 points (-100.0 to +90.0) |" in (text := render_report(run))
    assert text.index("claude opus bare against claude opus: undecided. Too few.") < text.index("| Errors |")
    assert "Gate passed: no trial failed in an unablated arm" in text


def test_signals_are_shown_for_each_trial_with_medians():
    run = make_run({"a": "ppf"}, signals={"lookups": 2, "task_done": True})
    run[2][2].signals = {"lookups": 9, "task_done": False}
    text = render_report(run)
    assert "| claude | median | 2 | 2 of 3 |" in text
    assert "| a.claude.3 | fail | 9 | no |" in text


def test_unknown_cost_is_not_zero_and_a_partial_cost_is_a_lower_bound():
    assert "| claude | unknown | unknown | unknown |" in render_report(make_run({"a": "pf"}))
    assert r"| claude | 2,000 | \$0.50 | \$0.50 |" in render_report(make_run({"a": "pf"}, cost=0.25, tokens=1000))
    assert r"| \$0.50 | no success |" in render_report(make_run({"a": "ff"}, cost=0.25))
    plan, results, outcomes = make_run({"a": "pf"})
    outcomes[0].cost = 0.25
    assert r"| at least \$0.25 | unknown |" in render_report((plan, results, outcomes))


def test_rounding_never_produces_a_false_zero_or_100_percent():
    assert [format_percent(rate) for rate in (0, 1e-5, 0.99999, 1, None)] == [
        "0.0%",
        "0.1%",
        "99.9%",
        "100.0%",
        "unknown",
    ]
    assert [format_dollars(cost) for cost in (0, 1e-6, 0.002, 1234.5)] == [
        "$0.00",
        "under $0.0001",
        "$0.0020",
        "$1,234.50",
    ]
    assert [format_range(limits) for limits in ((0.9998, 0.9999), (0.9999, 1))] == ["99.9-99.9%", "99.9-100.0%"]


def test_page_size_is_bounded_for_a_large_run_with_long_text():
    cases = {f"{n}{'x' * 500}": "fe" for n in range(3000)}
    text = render_report(make_run(cases, detail="<" * 5000, signals={f"s{n}": n for n in range(30)}))
    assert len(text.encode()) < 60_000
    assert "And 2,980 more" in text


def test_a_full_report_fits_80_columns_without_breaking_an_id(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    arms = (FULL, {"dev-loop": "ppf"}), (BARE, {"dev-loop": "pfe"})
    run = make_run(*arms, signals=DEV_LOOP, cost=1.5, tokens=1_234_567, seconds=90, detail="a long reason " * 20)
    print_blocks(build_full_report(None, *run).to_terminal_blocks(None))
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    assert sum("dev-loop.claude-bare.2 " in line for line in lines) == 3
    arms = [ArmCard(label="claude claude-sonnet-4-5-20250929", pass_at_1=0.5)]
    card = RunCard(
        run="20270102-131045-ab12", name="payments-api", state="incomplete", passed=100, failed=100, arms=arms
    )
    print_blocks(build_run_list([card.model_copy(update={"known_cost": 12.5})]))
    assert {card.run, card.name, card.state, "100/200", "$12.50", "50.0%"} <= {*capsys.readouterr().out.split()}


@pytest.mark.parametrize(
    ("statuses", "gate", "code"),
    [
        ("ppp", Gate(), 0),
        ("ppf", Gate(), 1),
        ("pfe", Gate(), 3),
        ("pp-", Gate(fail_under=0), 3),
        ("ppf", Gate(fail_under=2 / 3), 0),
        ("ppf", Gate(fail_under=0.67), 1),
        ("ppf", Gate(floors={"pass^3": 0.5}), 1),
        ("ppf", Gate(fail_under=0.1, floors={"pass@1": 0.9}), 1),
        ("ppp", Gate(floors={"recall@3": 0}), 1),
    ],
)
def test_each_gate_gives_the_documented_exit_code(statuses, gate, code):
    assert evaluate_gate(gate, make_results({"a": statuses})).exit_code == code


def test_junit_distinguishes_errors_and_reports_an_unfinished_run_as_an_error():
    _, results, outcomes = make_run((FULL, {"a": "pf"}), (BARE, {"a": "ep"}))
    root = ElementTree.fromstringlist(render_junit(results, outcomes))
    totals = [[node.get(key) for key in ("tests", "failures", "errors")] for node in (root, *root)]
    assert totals == [["4", "1", "1"], ["2", "1", "0"], ["2", "0", "1"]]
    assert [[child.tag for child in case] for case in root.iter("testcase")] == [[], ["failure"], ["error"], []]
    stopped = ElementTree.fromstringlist(render_junit(*make_run({"a": "p-"}, state="cancelled")[1:]))
    assert "cancelled: 1 of 2" in stopped.find(".//error").get("message")


def test_csv_has_one_row_per_trial_with_numeric_values_and_empty_unknowns():
    write_csv(*make_run({"a": "pf"}, signals={"calls_before_dev": -1, "cost": 3})[1:], file := io.StringIO())
    lines = list(csv.DictReader(io.StringIO(file.getvalue())))
    selected = [[line[key] for key in ("trial", "status", "cost", "calls_before_dev", "signal.cost")] for line in lines]
    assert selected == [["a.claude.1", "pass", "", "-1", "3"], ["a.claude.2", "fail", "", "-1", "3"]]
