"""The dashboard in real Chromium. Every test also fails on a console error, a dialog or a request to another host."""

import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.support.sample_runs import UNTRUSTED_HTML


@pytest.fixture
def urls(sample_runs):
    """The URLs of `sample_runs`, plus the export under a path prefix on a static web server."""
    handler = partial(SimpleHTTPRequestHandler, directory=sample_runs.cli.directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield sample_runs.urls | {"hosted": f"http://127.0.0.1:{server.server_port}/site/"}
        server.shutdown()


def get_failed_trial_url(sample_runs, source):
    return f"{sample_runs.urls[source]}#/run/{sample_runs.regressed}/trial/change-port.command.1"


def open_tab(page, name):
    page.get_by_role("button", name=name, exact=True).click()


@pytest.mark.parametrize("source", ["server", "export", "hosted"])
def test_drop_badge_links_through_the_comparison_to_the_failing_event(sample_runs, urls, page, source):
    page.goto(f"{urls[source]}#/?suite=shop")
    expect(page.locator("table.runs .id")).to_have_text([sample_runs.regressed, sample_runs.baseline])
    expect(page.locator("figure")).to_contain_text("Cost of a run")
    page.get_by_role("link", name="▼ \u221233.3").click()
    regression = page.locator("table.grid tbody tr").first
    expect(regression).to_contain_text(re.compile("^change-port.*Unconfirmed regression"))
    assert sample_runs.baseline in regression.locator("a.mark.pass").first.get_attribute("href")
    regression.locator("a.mark.fail").first.click()
    expect(page.locator(".grader")).to_contain_text("the port is not 8080")
    page.locator(".event.failed .number").click()
    page.wait_for_url(lambda url: "event=" in url)
    page.reload()
    expect(page.locator(".event[aria-current]")).to_contain_text("settings.ini: No such file")
    expect(page.locator(".event[aria-current]")).to_be_in_viewport()


@pytest.mark.parametrize("source", ["server", "export", "report"])
@pytest.mark.long
def test_a_run_shows_its_rates_cost_and_a_mark_for_each_trial(sample_runs, page, source):
    page.goto(sample_runs.urls[source] + ("" if source == "report" else f"#/run/{sample_runs.regressed}"))
    expect(page.locator(".rate strong")).to_have_text(["33.3%"] * 3)
    expect(page.locator(".rate small").first).to_contain_text("% to ")
    expect(page.locator('td[data-label="Cost"]')).to_have_text("$0.12")
    expect(page.locator(".grid .case")).to_have_text(["change-port", "hostile", "add-readme"])
    expect(page.locator(".grid .mark")).to_have_text(["✕"] * 4 + ["✓"] * 2)
    page.get_by_role("link", name="verify", exact=True).click()
    expect(page.locator(".grid .case")).to_have_text(["change-port", "hostile"])
    page.locator(".grid .mark").first.click()
    expect(page.locator(".event.failed")).to_contain_text("settings.ini")
    expect(page.locator(".others .mark")).to_have_count(2)
    page.get_by_role("link", name="Next case that went wrong").click()
    expect(page.locator("h1")).to_have_text("hostile")


@pytest.mark.parametrize("source", ["server", "export"])
@pytest.mark.long
def test_a_trial_shows_its_prompt_diff_calls_and_blocked_hosts(sample_runs, page, source):
    page.goto(get_failed_trial_url(sample_runs, source))
    expect(page.locator("main")).to_contain_text("Make the service listen on port 8080.")
    open_tab(page, "Changes")
    expect(page.locator(".patch ins")).to_have_text(["+port=9090"])
    open_tab(page, "cli.log")
    expect(page.locator(".tab tbody")).to_contain_text("sed -i 's/80$/8080/' settings.ini")
    open_tab(page, "Network")
    page.wait_for_url(lambda url: "tab=hosts" in url)
    page.reload()
    expect(page.locator(".tab tbody")).to_contain_text(f"127.0.0.1:{sample_runs.blocked_port}✕ Blocked")


@pytest.mark.parametrize("source", ["server", "hosted"])
def test_a_download_is_the_stored_file(sample_runs, urls, page, source):
    page.goto(f"{urls[source]}#/run/{sample_runs.regressed}/trial/hostile.command.1?tab=files")
    with page.expect_download() as download:
        page.get_by_role("link", name="transcript.jsonl").click()
    stored = sample_runs.cli.directory / "pulled/trials/hostile.command.1/transcript.jsonl"
    assert download.value.suggested_filename == "hostile.command.1.transcript.jsonl"
    assert download.value.path().read_bytes() == stored.read_bytes()


@pytest.mark.parametrize("source", ["server", "export", "report"])
@pytest.mark.long
def test_agent_and_task_text_is_not_interpreted_as_html(sample_runs, page, source):
    page.goto(f"{sample_runs.urls[source]}#/run/{sample_runs.regressed}")
    expect(page.locator(".grid")).to_contain_text(UNTRUSTED_HTML)
    page.locator("a.reason").last.click()
    for selector in (".grader .collapsible", "section .padded .prose", ".event.message", ".event.tool_result"):
        expect(page.locator(selector)).to_contain_text(UNTRUSTED_HTML)
    assert "\x1b" not in page.locator("main").text_content()
    page.get_by_role("searchbox").fill("<img src=x onerror=alert(1)")
    expect(page.locator("mark").first).to_have_text("<img src=x onerror=alert(1)")
    open_tab(page, "Changes")
    expect(page.locator(".tab")).to_contain_text("left out" if source == "report" else "<img src=x onerror=alert(3)>")
    assert page.locator("main img, main script").count() == 0


def test_export_contains_no_html_file_except_the_index(sample_runs):
    files = [path for path in (sample_runs.cli.directory / "site").rglob("*") if path.is_file()]
    assert [path.name for path in files if path.suffix not in (".js", ".txt", ".zst")] == ["index.html"]


def test_comparison_missing_from_an_export_suggests_the_view_command(sample_runs, page):
    page.goto(f"{sample_runs.urls['export']}#/compare/{sample_runs.regressed}/{sample_runs.baseline}")
    expect(page.get_by_role("alert")).to_contain_text("`evalfleet view` compares any two")


def test_trial_is_reachable_by_keyboard(sample_runs, page):
    page.goto(f"{sample_runs.urls['server']}#/run/{sample_runs.regressed}")
    expect(page.locator(".grid")).to_be_visible()
    page.keyboard.type("/readme")
    expect(page.locator(".grid .case")).to_have_text(["add-readme"])
    for _ in range(page.locator(".segments button").count() + 1):
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".heading .line")).to_contain_text("add-readme✓ Passed")


def test_grader_link_scrolls_to_its_cases_and_back_restores_the_scroll_position(sample_runs, page):
    page.set_viewport_size({"width": 1280, "height": 300})
    page.goto(f"{sample_runs.urls['server']}#/run/{sample_runs.regressed}")
    page.get_by_role("link", name="verify", exact=True).click()
    expect(page.locator(".grid .case")).to_have_count(2)
    expect(page.get_by_role("searchbox")).to_be_in_viewport()
    page.locator(".legend").scroll_into_view_if_needed()
    mark = page.locator(".grid .mark").last
    mark.focus()
    scroll_y = page.evaluate("scrollY")
    page.keyboard.press("Enter")
    expect(page.locator(".timeline")).to_be_visible()
    assert page.evaluate("scrollY") == 0
    page.go_back()
    expect(mark).to_be_in_viewport()
    assert page.evaluate("scrollY") == scroll_y > 0


@pytest.mark.long
def test_every_view_fits_a_narrow_viewport_and_supports_the_dark_theme(sample_runs, page):
    trial = f"run/{sample_runs.regressed}/trial/hostile.command.1"
    views = {
        "": ".runs",
        f"run/{sample_runs.regressed}": ".grid",
        f"compare/{sample_runs.baseline}/{sample_runs.regressed}": "main:has(.pair) .reason",
        f"run/{sample_runs.ids['arms']}": ".groups",
        f"run/{sample_runs.ids['formats']}?tab=ablations": ".patch",
        f"trials/{sample_runs.baseline}/hostile.command.1/{sample_runs.regressed}/hostile.command.1": ".steps",
        trial: ".entry:not(.steps *)",
        f"{trial}?tab=changes": ".patch",
    }
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    for view, content in views.items():
        page.goto(f"{sample_runs.urls['server']}#/{view}")
        expect(page.locator(content).last).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, view
    expect(page.locator("html")).to_have_css("background-color", "rgb(15, 18, 24)")
    page.get_by_role("button", name="Switch between light and dark").click()
    expect(page.locator("html")).to_have_attribute("data-theme", "light")
    page.reload()
    expect(page.locator("html")).to_have_css("background-color", "rgb(246, 247, 249)")
