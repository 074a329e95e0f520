from tests.support.firefox import launch_firefox


def test_a_drop_leads_to_its_cause_in_firefox(sample_runs, tmp_path):
    with launch_firefox(tmp_path) as firefox:
        for source in ("server", "export"):
            firefox.open_url(f"{sample_runs.urls[source]}#/?suite=shop")
            firefox.click_element(".arm a.badge.fail")
            assert "Rule: no regression" in firefox.get_text(".gate")
            firefox.click_element('.changes a[href^="#/trials/"]')
            assert "The port is on the second line." in firefox.get_text(".divergence + .steps")
            firefox.click_element(".side:last-child .title")
            assert "the port is not 8080" in firefox.get_text(".grader")
            firefox.type_text("input[type=search]", "settings.ini")
            assert firefox.get_text(".entry:only-child .command") == "sed -i s/80$/8080/ settings.ini"
            firefox.click_element(".entry:only-child .failed .number")
            firefox.reload_page()
            assert "No such file" in firefox.get_text(".event[aria-current]")
            firefox.click_element(".crumbs a:last-child")
            assert firefox.get_text(".gate.fail strong").startswith("Gate failed")
