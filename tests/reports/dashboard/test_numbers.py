"""The dashboard shows the same numbers as the terminal report, including when some are unknown."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.browser import start_dashboard
from tests.support.cli import build_shell_agent_flags

RESULT = {"type": "result", "subtype": "success", "total_cost_usd": 0.0123, "usage": {"input_tokens": 1500}}
RESULT["modelUsage"] = {"a-model": {"inputTokens": 1500}}
PARTLY_PRICED_SUITE = {
    "priced/task.yaml": "prompt: Work.",
    "priced/verify.sh": "true",
    "priced/repo/transcript": json.dumps(RESULT),
    "crashed/task.yaml": "prompt: Work.",
    "crashed/verify.sh": "false",
}


def run_partly_priced(cli, *arguments):
    agent = *build_shell_agent_flags(" ".join(["cat transcript #", *arguments])), "--transcript-format", "claude"
    return cli("run", cli.suite(PARTLY_PRICED_SUITE), *agent, "--json", code=1).json["run"]


def run_rows(cli, outputs):
    """Run sixteen rows that expect "yes". A row without an output is an error."""
    rows = [{"id": f"r{index}", "input": "Well?", "expected": "yes"} for index in range(16)]
    output_lines = [{"id": f"r{index}", "output": output} for index, output in enumerate(outputs)]
    cli.suite(
        {"in.jsonl": "\n".join(map(json.dumps, rows)), "out.jsonl": "\n".join(map(json.dumps, output_lines))}, name="."
    )
    return cli("rows", "in.jsonl", "--outputs", "out.jsonl", "--match", "exact", "--json", code=None).json["run"]


@pytest.mark.long
def test_partial_cost_is_a_lower_bound_and_long_settings_are_truncated_at_their_difference(cli, page):
    base, run = (run_partly_priced(cli, "the same " * 30, argument) for argument in ("before", "after"))
    assert "at least 1,500  at least $0.0123" in cli("report", run).out
    assert "at least $0.0123" in cli("runs").out
    url = start_dashboard(cli)
    for address in (f"{url}#/run/{run}", (cli.directory / "store/runs" / run / "report.html").as_uri()):
        page.goto(address)
        expect(page.locator('td[data-label="Cost"]')).to_have_text("≥ $0.0123")
        expect(page.locator('td[data-label="Tokens"]')).to_have_text("≥ 1,500")
        expect(page.locator(".fields").first).to_contain_text("Cost≥ $0.0123")
        expect(page.locator("section", has_text="did not finish")).to_contain_text("exited with an error1")
    page.goto(url)
    expect(page.locator('.runs td[data-label="Cost"]')).to_have_text(["≥ $0.0123"] * 2)
    expect(page.locator(".costs .dot")).to_have_count(2)
    page.goto(f"{url}#/compare/{base}/{run}")
    expect(page.locator(".pair")).to_contain_text("the same before'")


@pytest.mark.long
def test_errored_row_does_not_hide_a_drop_and_ties_round_as_in_the_terminal(cli, page):
    run_rows(cli, ["yes"] * 16)
    run = run_rows(cli, ["yes"] + [""] * 14)
    assert "unknown (6.2-12.5%)" in cli("report", run).out
    url = start_dashboard(cli)
    page.goto(url)
    expect(page.locator(".arm").first).to_have_text("6.2% to 12.5%outputs▼ \u221287.5 or more")
    expect(page.locator(".rates .dot")).to_have_count(2)
    page.goto(f"{url}#/run/{run}/trial/r1.1")
    expect(page.locator(".columns section").last).to_have_text("Outputempty")


@pytest.mark.long
def test_killed_run_counts_grades_stored_after_its_last_progress(cli, page):
    run = run_partly_priced(cli)
    directory = cli.directory / "store/runs" / run
    (directory / "results.json").unlink()
    (directory / "progress.json").write_text('{"state": "running", "trials": 2, "updated": "2020-01-01T00:00:00Z"}')
    page.goto(start_dashboard(cli))
    expect(page.locator(".runs .progress")).to_have_text("1 passed · 1 failed")
    expect(page.locator(".arm strong")).to_have_text("50%")
    page.locator("a.title").click()
    expect(page.locator(".fields .progress")).to_have_text("1 passed · 1 failed")
