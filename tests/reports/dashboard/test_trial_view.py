"""The trial view: on the sample store, and while a fleet runs the trial."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.browser import start_dashboard
from tests.support.cli import build_shell_agent_flags
from tests.support.gates import Gate


def open_tab(page, name):
    page.get_by_role("button", name=name, exact=True).click()


@pytest.mark.long
def test_each_result_is_with_its_call_and_a_subagent_is_nested(page, open_view):
    open_view("run/{formats}/trial/notes.claude.1")
    entries = page.locator(".entry")
    texts = [
        "make check4✕ Failed",
        "notes.txt3Resultone two",
        "Find the cause.6Result",
        "git log9Result",
        "Found",
        "Wait",
    ]
    expect(entries).to_contain_text(texts)
    assert [entry.get_attribute("aria-level") for entry in entries.all()] == list("1112211")
    expect(page.locator(".nested .event-label")).to_have_text(["Bash", "Result", "Subagent"])

    open_tab(page, "Went wrong")
    page.get_by_role("searchbox").fill("make check")
    expect(entries.locator("mark")).to_have_text(["make check"])
    expect(entries).to_contain_text(["row 2999"])
    page.get_by_role("searchbox").fill("needle")
    expect(page.locator("mark")).to_have_count(3)
    expect(entries).not_to_contain_text("row 900")
    page.get_by_role("button", name="Show more").first.click()
    expect(entries).to_contain_text(["row 900"])
    expect(page.locator("mark")).to_have_count(3)


@pytest.mark.long
def test_an_event_link_marks_that_event_and_keeps_the_focus(page, open_view):
    open_view("run/{formats}/trial/notes.opencode.1")
    page.get_by_role("link", name="Event 4").press("Enter")
    expect(page.locator(".event[aria-current]")).to_have_text("4✕ Failed0")
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Event 5")).to_be_focused()
    page.reload()
    expect(page.locator(".event[aria-current]")).to_have_text("4✕ Failed0")


def test_a_trial_shows_its_score_line_endings_environment_and_model_calls(sample_runs, page, open_view):
    open_view("run/{formats}/trial/notes.claude.1?tab=changes")
    expect(page.locator(".fields").first).to_contain_text("Score0.750")
    expect(page.locator(".patch :is(del, ins)")).to_have_text(["-one^M", "-two^M", "+one", "+two"])
    expect(page.locator(".file summary")).to_contain_text("line endings CRLF to LF")
    open_tab(page, "Environment")
    expect(page.locator(".tab tbody")).to_contain_text("bubblewrap")
    open_view("run/{formats}/trial/notes.bare.1?tab=model_calls")
    expect(page.locator(".tab td")).to_contain_text(["gpt-4.1", "429 → 200", "60", "40", "0", "20", "$0.0003"])
    expect(page.locator('td[data-label="Waited"]')).not_to_have_text("0s")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    command = (
        f"evalfleet shell {sample_runs.ids['formats']} notes.bare.1 --store {sample_runs.cli.env['EVALFLEET_STORE']}"
    )
    assert page.evaluate("navigator.clipboard.readText()") == command


@pytest.mark.long
def test_moving_between_trials_keeps_the_tab_and_the_search(page, open_view):
    open_view("run/{regressed}/trial/change-port.command.1")
    open_tab(page, "cli.log")
    page.get_by_role("searchbox").fill("settings.ini")
    page.locator(".others .mark").last.click()
    expect(page.locator(".fields .id")).to_have_text("change-port.command.2")
    expect(page.locator(".tab tbody mark")).to_have_text("settings.ini")


@pytest.mark.long
def test_two_trials_open_side_by_side_where_they_diverge(page, open_view):
    page.set_viewport_size({"width": 1280, "height": 400})
    open_view("compare/{baseline}/{regressed}")
    page.get_by_role("link", name="Side by side").first.click()
    expect(page.locator(".divergence")).to_be_in_viewport()
    expect(page.locator(".steps:not(.different) .command")).to_have_text(["cat settings"] * 2)
    expect(page.locator(".divergence + .steps .command")).to_contain_text(["sed -i", "urlopen"])
    open_view("run/{regressed}/trial/change-port.command.1")
    page.get_by_role("link", name="Side by side").click()
    expect(page.get_by_role("note")).to_have_text("Both trials took the same steps.")


def test_a_run_and_a_transcript_on_a_fleet_update_under_the_cursor(fleet, page):
    first_gate, second_gate = Gate(fleet), Gate(fleet)
    suite = fleet.suite({"one/task.yaml": "prompt: Work.", "one/verify.sh": "true"})
    agent = build_shell_agent_flags(f"echo step 1; {first_gate.name}; echo step 2; {second_gate.name}")
    submission = fleet.start("run", suite, *agent, "--detach", "--json")
    fleet.worker("--slots", "1")
    url = f"{start_dashboard(fleet)}#/run/{json.loads(submission.communicate()[0])['run']}"
    page.goto(url)
    expect(page.locator(".rate")).to_have_text("unknownwithin 0% to 100%")
    expect(page.locator(".grid .mark.pending")).to_have_count(1)
    page.get_by_role("searchbox").fill("one")

    trial_page = page.context.new_page()
    trial_page.goto(page.locator(".running a").evaluate("link => link.href"))
    expect(trial_page.locator(".heading .badge")).to_have_text("Running")
    trial_page.get_by_role("searchbox").fill("step")
    expect(trial_page.locator(".event pre")).to_have_text(["step 1"])
    first_gate.open()
    expect(trial_page.locator(".event pre")).to_have_text(["step 1", "step 2"])
    second_gate.open()
    expect(trial_page.locator(".heading .badge")).to_have_text("✓ Passed")
    expect(trial_page.locator(".fields").first).to_contain_text("Costunknown")
    expect(trial_page.get_by_role("searchbox")).to_be_focused()

    expect(page.locator(".gate.pass")).to_be_visible()
    expect(page.locator(".rate strong")).to_have_text("100%")
    expect(page.locator(".grid .mark")).to_have_text(["✓"])
    expect(page.get_by_role("searchbox")).to_be_focused()
    expect(page.get_by_role("searchbox")).to_have_value("one")
