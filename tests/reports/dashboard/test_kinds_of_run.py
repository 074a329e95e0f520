"""Long, unfinished, corrupt, ablated and rows runs in Chromium."""

import json
import shutil

import pytest
from playwright.sync_api import expect

from evalfleet.records.plan import Arm
from evalfleet.store import open_store
from tests.support.browser import start_dashboard
from tests.support.cli import build_shell_agent_flags
from tests.support.sample_store import store_scripted_run
from tests.support.servers import wait_until

TASK = {"one/task.yaml": "prompt: Work.", "one/verify.sh": "true"}


@pytest.mark.long
def test_long_transcript_is_paginated_and_fully_searchable(cli, page):
    script = "seq -f 'step %g' 20000; head -c 500000 /dev/zero | tr '\\0' x; echo needle"
    run = cli("run", cli.suite(TASK), *build_shell_agent_flags(script), "--json").json["run"]
    page.goto(f"{start_dashboard(cli)}#/run/{run}/trial/one.command.1")
    expect(page.locator(".event")).to_have_count(200)
    page.get_by_role("button", name="Next").click()
    expect(page.locator(".event pre").first).to_have_text("step 201")
    page.get_by_role("button", name="Last").click()
    expect(page.get_by_role("status")).to_contain_text("of 20,001")
    assert len(page.locator(".event").last.text_content()) < 5000
    page.get_by_role("searchbox").fill("NEEDLE")
    expect(page.locator("mark")).to_have_text("needle")
    page.get_by_role("searchbox").fill("step 19876")
    page.get_by_role("link", name="Event 19876").click()
    expect(page.locator(".entry:has([aria-current]) + .entry pre")).to_have_text("step 19877")
    page.goto(
        f"{(cli.directory / 'store/runs' / run / 'report.html').as_uri()}#/run/{run}/trial/one.command.1?from=last"
    )
    expect(page.get_by_role("note")).to_contain_text("only the start")


@pytest.mark.long
def test_a_row_shows_its_input_expected_output_and_reason(cli, page):
    ids = [*(f"r{index}" for index in range(2500)), "../<b>odd?#% id"]
    rows = [{"id": name, "input": f"question {index}", "expected": "yes"} for index, name in enumerate(ids)]
    cli.suite({"in.jsonl": "\n".join(map(json.dumps, rows))}, name=".")
    for last in ("yes", "<i>no</i>"):
        outputs = [{"id": name, "output": last if name == ids[-1] else "yes"} for name in ids]
        cli.suite({"out.jsonl": "\n".join(map(json.dumps, outputs))}, name=".")
        run = cli("rows", "in.jsonl", "--outputs", "out.jsonl", "--match", "exact", "--json", code=None).json["run"]
    reason = cli("show", run, ids[-1], "--json").json["why"]
    cli("view", "--export", "site")
    for url in (start_dashboard(cli), (cli.directory / "site/index.html").as_uri()):
        page.goto(f"{url}#/run/{run}")
        expect(page.locator(".counter")).to_contain_text("of 2,501")
        page.get_by_role("button", name="Failures").click()
        expect(page.locator("table.rows tbody tr")).to_contain_text(["question 2500"])
        page.get_by_role("link", name="Compare with previous").click()
        page.locator("a.mark.fail").click()
        page.wait_for_url(lambda url: "/trial/" in url)
        page.reload()
        expect(page.locator("h1")).to_have_text(f"Row {ids[-1]}")
        expect(page.locator("section pre")).to_have_text([reason, "question 2500", "yes", "<i>no</i>"])
    page.goto((cli.directory / "store/runs" / run / "report.html").as_uri())
    expect(page.locator("table.rows tbody tr").first).to_contain_text("question 2500")


@pytest.mark.long
def test_running_run_is_polled_until_it_ends(cli, page):
    suite = cli.suite(TASK | {"two/task.yaml": "prompt: Wait.", "two/verify.sh": "sleep 600"})
    url = start_dashboard(cli)
    cli.start("run", suite, "--agent", "noop", "--verify-timeout", "20m", "-j", 1)
    wait_until(lambda: list(cli.directory.glob("store/runs/*/trials/*/grade.json")))
    page.goto(url)
    expect(page.locator("table.runs")).to_contain_text("1 of 2 done")
    # The estimate changes at each poll. Re-rendering between mousedown and mouseup would drop the click.
    page.locator("a.title").hover()
    page.mouse.down()
    for _ in range(2):
        page.wait_for_event("requestfinished", lambda request: request.url.endswith("/data/runs"))
    page.mouse.up()
    expect(page.locator(".heading .badge")).to_have_text("running")
    expect(page.locator(".rate")).to_have_text("unknownwithin 50% to 100%")
    expect(page.locator(".grid .mark.pending")).to_have_count(1)
    cli("cancel", "latest")
    expect(page.locator(".heading .badge")).to_have_text("cancelled")


@pytest.mark.long
def test_errors_are_shown_separately_from_failures(cli, page):
    broken = {"two/task.yaml": "prompt: Work.\nsetup: echo no compiler >&2; exit 1", "two/verify.sh": "true"}
    run = cli("run", cli.suite(TASK | broken), "--agent", "noop", "--json", code=3).json["run"]
    page.goto(f"{start_dashboard(cli)}#/run/{run}")
    expect(page.locator("section", has_text="Errors, which are left out")).to_contain_text("setup")
    expect(page.locator(".grid .mark")).to_have_text(["!", "✓"])
    page.locator(".grid .mark.error").click()
    expect(page.get_by_role("note")).to_contain_text("no compiler")


def test_corrupt_run_is_flagged_and_does_not_affect_other_runs(cli, page):
    run, runs = cli("run", cli.suite(TASK), "--agent", "noop", "--json").json["run"], cli.directory / "store/runs"
    for name in ("20200101-000002-half", "20200101-000001-torn"):
        shutil.copytree(runs / run, runs / name)
    (runs / "20200101-000002-half/run.json").unlink()
    (runs / "20200101-000001-torn/results.json").write_text('{"format": 1, "ru')
    next(runs.glob(f"{run}/trials/*/*/workspace.tar.zst")).write_text("torn")
    warnings = cli("view", "--export", "site").err
    assert "run 20200101-000001-torn is damaged" in warnings and warnings.count("workspace.tar.zst") == 1
    server_url = start_dashboard(cli)
    for url in (server_url, (cli.directory / "site/index.html").as_uri()):
        page.goto(url)
        expect(page.locator("table.runs tbody tr")).to_contain_text(["100%", "run.json is missing", "cannot be read"])
        page.locator("a.title").last.click()
        expect(page.get_by_role("alert")).to_contain_text("This run is damaged")
        expect(page.locator(".grid .mark")).to_have_text(["✓"])
        page.goto(f"{url}#/run/{run}/trial/one.noop.1?tab=changes")
        expect(page.get_by_role("alert")).to_contain_text("does not match its recorded digest")
        expect(page.locator(".empty")).to_have_count(0)
    next(runs.glob(f"{run}/trials/*/*/workspace.tar.zst")).unlink()
    page.goto(f"{server_url}#/run/{run}/trial/one.noop.1?tab=changes")
    expect(page.get_by_role("alert")).to_contain_text("workspace.tar.zst")
    expect(page.locator(".empty")).to_have_count(0)


def test_the_filter_finds_a_run_beyond_the_first_page(cli, page):
    run = store_scripted_run(open_store(cli.env["EVALFLEET_STORE"]), "suite", {"one": "p"})
    runs = cli.directory / "store/runs"
    for day in range(1000, 1150):
        shutil.copytree(runs / run, runs / f"{day}0101-000000-copy", ignore=shutil.ignore_patterns("trials", "*.html"))
    page.goto(f"{start_dashboard(cli)}#/?q=10000101")
    expect(page.locator("table.runs .id")).to_have_text(["10000101-000000-copy"])
    page.get_by_role("searchbox").fill("")
    expect(page.locator(".counter")).to_contain_text("of 151")


def test_ablation_effect_links_to_its_cases_and_signals_link_to_their_trials(cli, page):
    graders = "graders: [{type: verify}, {id: tidy, type: command, run: 'true', gating: false}]"
    files = {"one/task.yaml": f"prompt: Work.\n{graders}", "one/repo/AGENTS.md": "Be good."}
    files["one/verify.sh"] = "test -e AGENTS.md || { echo see transcript line 2; exit 1; }"
    files["suite.yaml"] = "ablations: {bare: {remove: AGENTS.md}}"
    run = cli("run", cli.suite(files), *build_shell_agent_flags("seq 3"), "--ablation", "full,bare", "--json").json[
        "run"
    ]
    cli("view", "--export", "site")
    page.goto(f"{(cli.directory / 'site/index.html').as_uri()}#/run/{run}?tab=signals")
    expect(page.locator('.tab td[data-label="tidy"]')).to_have_text(["yes", "yes"])
    expect(page.locator("tr", has=page.get_by_role("cell", name="tidy", exact=True))).to_have_text("tidy1 of 11 of 1")
    expect(page.locator("section", has_text="Conclusion")).to_contain_text("-100.0 points")
    page.get_by_role("link", name="1 case").click()
    page.locator("a.reason").click()
    expect(page.locator(".others > div")).to_have_text(["command✓", "command bare✕"])
    page.get_by_role("link", name="transcript line 2", exact=True).click()
    expect(page.locator(".event[aria-current] pre")).to_have_text("2")


@pytest.mark.long
def test_six_arms_of_ten_trials_all_fit_the_screen(cli, page):
    arms = [(Arm(agent="command", model=model), {"one": "p" * 10}) for model in "abcdef"]
    run = store_scripted_run(open_store(cli.env["EVALFLEET_STORE"]), "suite", *arms)
    page.goto((cli.directory / "store/runs" / run / "report.html").as_uri())
    expect(page.locator(".grid .mark")).to_have_count(60)
    assert page.locator(".scroll:has(.grid)").evaluate("panel => panel.scrollWidth <= panel.clientWidth")


def test_a_calibration_names_its_mismatches(cli, page):
    cli("calibrate", cli.suite(TASK), code=1)
    page.goto(next(cli.directory.glob("store/runs/*/report.html")).as_uri())
    expect(page.get_by_role("alert")).to_contain_text("one.noop.1: doing nothing passes the graders")


def test_calibration_with_an_error_is_reported_as_unproven(cli, page):
    cli("calibrate", cli.suite(TASK | {"one/verify.sh": "no-such-tool-anywhere"}), code=3)
    page.goto(next(cli.directory.glob("store/runs/*/report.html")).as_uri())
    expect(page.get_by_role("note")).to_contain_text("Not proven: 1 of 1 solution went ungraded.")


@pytest.mark.long
def test_user_selects_the_arms_if_the_pairing_is_ambiguous(cli, page):
    store = open_store(cli.env["EVALFLEET_STORE"])
    store_scripted_run(store, "suite", (Arm(agent="noop"), {"one": "f"}), (Arm(agent="reference"), {"one": "p"}))
    store_scripted_run(store, "suite", (Arm(agent="command"), {"one": "f"}))
    cli("view", "--export", "site")
    page.goto((cli.directory / "site/index.html").as_uri())
    page.locator("table.runs").get_by_text("Compare").click()
    expect(page.get_by_role("note")).to_contain_text("do not plainly correspond")
    page.get_by_label("Arms").select_option(label="reference → command")
    expect(page.locator("table.grid")).to_contain_text("Regression")
