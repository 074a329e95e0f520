"""The run list, the run view and the comparison view, on the sample store."""

import re

import pytest
from playwright.sync_api import expect

import evalfleet
from evalfleet.reports.formats.document import Banner
from evalfleet.reports.views.conclusions import build_conclusions
from tests.support.sample_store import AGENT_SCRIPT

MINUS = "\u2212"


def get_banner(blocks):
    return next(block.text for block in blocks if isinstance(block, Banner))


def get_color(locator):
    return locator.evaluate("node => getComputedStyle(node).getPropertyValue('--series')")


@pytest.mark.long
def test_a_run_leads_with_the_gate_result_and_conclusions_of_its_report(sample_runs, page, open_view):
    for name, variant, rule in (
        ("full", "pass", "pass@1 is at least 0.6"),
        ("dropped", "fail", "pass@1 is at least 0.65"),
        ("suspect", "error", "no regression"),
        ("arms", "fail", "no trial fails"),
    ):
        run = sample_runs.loaded[name]
        open_view(f"run/{run.id}")
        expect(page.locator(f".gate.{variant} strong")).to_have_text(get_banner(run.render_report().terminal))
        expect(page.locator("main section").first).to_contain_text(f"Rule: {rule}")
    (conclusion,) = build_conclusions(run.results)
    expect(page.locator(".conclusion .line")).to_have_text(f"▼ Worse{conclusion.headline}12 cases")
    expect(page.locator(".conclusion dd")).to_have_text([conclusion.pass_rate, conclusion.score, conclusion.cost])


@pytest.mark.long
def test_a_run_shows_its_groups_scores_and_rate_against_cost(sample_runs, page, open_view):
    open_view("run/{arms}")
    expect(page.locator(".groups .rate strong")).to_have_text(["100%", "16.7%", "100%", "0%"])
    assert [group.pass_at_1 for group in sample_runs.loaded["arms"].compute_groups("tag").groups] == [1, 1 / 6, 1, 0]
    expect(page.locator('td[data-label="Mean score"]')).to_contain_text(["1.000", "0.312"])
    expect(page.get_by_role("img", name="claude small: 11 trials scored 0.2 to under 0.3")).to_be_visible()
    large, small = (page.get_by_title(title).bounding_box() for title in ("large: 100%, $0.50", "small: 8.3%, $0.10"))
    assert large["x"] > small["x"] and large["y"] < small["y"]
    page.locator(".groups").get_by_role("link", name="b", exact=True).click()
    expect(page.locator(".grid .case")).to_have_text([f"b{number}" for number in range(6)])
    page.get_by_title("Remove this filter").click()
    page.get_by_role("searchbox").fill("tags: a")
    expect(page.locator(".grid .case")).to_have_text([f"a{number}" for number in (1, 2, 3, 4, 5, 0)])


@pytest.mark.long
def test_an_early_stop_shows_the_evidence_that_decided_it(sample_runs, page, open_view):
    open_view("run/{stopped}")
    results = sample_runs.loaded["stopped"].results
    section = page.locator("section", has=page.get_by_role("heading", name="Early stop"))
    expect(section).to_contain_text(f"Stopped after {results.trials} of 24 planned trials")
    expect(section).to_contain_text(results.sequential_tests[0].reading)
    heights = [float(point.split(",")[1]) for point in section.locator("polyline.fail").get_attribute("points").split()]
    assert heights[-1] <= float(section.locator(".threshold.fail").get_attribute("y1")) < heights[-2]


@pytest.mark.long
def test_the_drop_badge_compares_with_the_last_comparable_run_and_sorts_cases_by_change(sample_runs, page, open_view):
    open_view("")
    page.locator("figcaption").get_by_role("link", name="s", exact=True).click()
    expect(page.locator("table.runs .title")).to_have_text(["s"] * 3)
    expect(page.locator("figure")).to_have_count(1)
    expect(page.locator("table.runs .line .badge")).to_have_text(["✕ gate failed", "✓ gate passed", "✓ gate passed"])
    # Its one task has a rate of 100%, which is no change from a rate over four tasks.
    expect(page.locator("table.runs .arm .badge")).to_have_text([f"▼ {MINUS}10"])
    page.locator("table.runs .arm .badge").click()
    expect(page.locator(".choices .id")).to_have_text([sample_runs.ids["full"], sample_runs.ids["dropped"]])
    expect(page.locator(".grid .case")).to_have_text(["a-fell", "b-rose", "b-edited", "a-same"])
    changes = [f"Flappy{MINUS}60 points", "Flappy+20 points", "Input changedsame rate", "Flappysame rate"]
    expect(page.locator('td[data-label="Change"]')).to_have_text(changes)
    with pytest.raises(evalfleet.UsageError) as refusal:
        evalfleet.compare_runs(sample_runs.loaded["full"], sample_runs.loaded["dropped"])
    expect(page.locator(".gate strong")).to_have_text(f"Not comparable (exit 2): {refusal.value}.")


def test_a_comparison_separates_unconfirmed_regressions(sample_runs, page, open_view):
    open_view("run/{suspect}")
    page.get_by_role("link", name="Compare with the baseline").click()
    comparison = evalfleet.compare_runs(sample_runs.loaded["steady"], sample_runs.loaded["suspect"])
    expect(page.locator(".changes .badge")).to_have_text(["Unconfirmed regression", "▲ New pass"])
    expect(page.locator(".gate strong")).to_have_text(get_banner(comparison.terminal))
    assert (comparison.regressions, comparison.unconfirmed) == ([], ["a"])


def test_rows_show_their_fields_and_a_comparison_shows_their_metrics(sample_runs, page, open_view):
    open_view("run/{ranked_worse}")
    expect(page.locator(".rows .subtitle")).to_have_text(["level: 1", "level: 10"])
    page.get_by_role("searchbox").fill("level: 10")
    expect(page.locator(".rows .named")).to_have_text(["✕q10"])
    page.locator(".groups").get_by_role("link", name="1", exact=True).click()
    expect(page.locator(".rows .named")).to_have_text(["✕q1"])
    page.locator(".rows .named").click()
    expect(page.locator(".settings")).to_have_text("level1")
    open_view("compare/{ranked}/{ranked_worse}")
    expect(page.locator(".pair tr", has_text="recall@3").locator("td")).to_have_text(["recall@3", "1", "0", "-1.0000"])
    expect(page.locator(".empty")).to_contain_text("No case changed its verdict")


def test_show_prints_the_fields_of_a_row(sample_runs):
    assert "level: 10" in sample_runs.cli("show", sample_runs.ids["ranked"], "q10").out


def test_a_run_shows_its_commands_and_what_its_ablation_removed(page, open_view):
    open_view("run/{formats}/trial/notes.bare.1")
    page.get_by_role("link", name="What bare removed").click()
    expect(page.locator(".file summary")).to_have_text([f"bare in notesAGENTS.mddeleted+0{MINUS}1"])
    expect(page.locator(".patch del")).to_have_text("-Be brief.")
    assert page.locator(".arguments").first.locator("li").all_text_contents() == ["sh", "-c", AGENT_SCRIPT, "claude"]


def test_a_run_is_found_by_latest_or_a_prefix_and_a_mistyped_id_is_not_found(sample_runs, page, open_view):
    for name, run in (("latest", sample_runs.regressed), (sample_runs.baseline[:-1], sample_runs.baseline)):
        open_view(f"run/{name}")
        expect(page.locator(".fields .id").first).to_have_text(run)
        assert page.url.endswith(run)
    open_view("run/{regressed}x")
    expect(page.locator("h1")).to_have_text("Not found")


def test_the_base_list_names_models_and_rates_and_keeps_the_focus(sample_runs, page):
    ids = sample_runs.ids
    page.goto(f"{sample_runs.urls['server']}#/compare/{ids['dropped']}/{ids['dropped']}")
    base = page.get_by_role("combobox").first
    labels = [re.compile(f"^claude {text} · ") for text in ("small 60%", "large 100%", "small 70%")]
    expect(base.locator('optgroup[label="This suite"] option')).to_have_text(labels)
    base.focus()
    for name in ("subset", "full"):
        page.keyboard.press("ArrowDown")
        expect(page.locator(".choices .id").first).to_have_text(ids[name])
        expect(base).to_be_focused()
    page.go_back()
    expect(page.locator(".choices .id").first).to_have_text(ids["subset"])


def test_an_arm_keeps_its_color_and_a_phone_lists_runs_before_charts(sample_runs, page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"{sample_runs.urls['server']}#/?suite=s")
    colors = {
        model: get_color(page.locator(f'.rates .dot[title^="claude {model}"]').first) for model in ("small", "large")
    }
    assert colors["small"] != colors["large"]
    assert page.locator(".runs").bounding_box()["y"] < page.locator("figure").bounding_box()["y"]
    # This run has the same arms in the opposite order.
    page.goto(f"{sample_runs.urls['server']}?reloaded#/run/{sample_runs.ids['arms']}")
    assert {model: get_color(page.locator(f'.dot[title^="claude {model}"]')) for model in colors} == colors
