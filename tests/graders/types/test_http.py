import json
import sys

import pytest

from evalfleet.graders.registry import check_grader
from evalfleet.records.task import GraderSpec

SERVE = f"exec {sys.executable} -m http.server -b 127.0.0.1 $PORT"
PAGES = [
    {"path": "/", "contains": "Harbor & Supply", "links": "/about"},
    {"path": "/about", "contains": "About us"},
    {"path": "/gone", "status": 404},
]
HOME = "<h1>Harbor\n&amp; <b>Sup</b>ply</h1><a href='about#top'>more</a><a href='mailto:x'>write</a>"
CASES = {
    "done": ({}, HOME, "pass", "served /, /about, /gone"),
    "background": ({"start": f"({SERVE}) &"}, HOME, "pass", "served"),
    "invisible": ({}, f"<title>Harbor & Supply</title><!-- {HOME} -->", "fail", 'Supply"\n/ has no link to /about'),
    "dead-link": ({"build": "true"}, HOME, "fail", "/about answered 404, not 200"),
    "broken": ({"build": "echo bad syntax; false; true"}, HOME, "fail", "does not build (exit 1)\nbad syntax"),
    "crash": ({"start": "exit 3"}, HOME, "fail", "exited with 3 before it opened its port"),
    "silent": ({"start": "sleep 300", "start_timeout": "0.2s"}, HOME, "fail", "did not open $PORT within 0.2s"),
    "endless": ({"build": "sleep 300", "timeout": "0.5s"}, HOME, "fail", "timed out"),
    "no-tool": ({"build": "no-such-compiler ."}, HOME, "error", "cannot find `no-such-compiler`"),
    "outage": ({"build": "exit 75", "error_exit_codes": [75]}, HOME, "error", "build exited with 75"),
    "no-start": ({"start": None}, HOME, "error", "give this grader `start`"),
}


@pytest.mark.parametrize(("sandbox", "names"), [("bubblewrap", list(CASES)), ("process", ["done", "crash"])])
def test_a_non_gating_http_grader_builds_starts_and_checks_pages(cli, sandbox, names):
    files = {}
    for name in names:
        keys, home, _, _ = CASES[name]
        build = "mkdir about; echo About us > about/index.html"
        http = {"type": "http", "gating": False, "build": build, "start": SERVE, "pages": PAGES, **keys}
        files[f"{name}/task.yaml"] = json.dumps({"prompt": "p", "graders": [http, {"type": "command", "run": "true"}]})
        files[f"{name}/repo/index.html"] = home
    cli("run", cli.suite(files), "--agent", "noop", env={"EVALFLEET_SANDBOX": sandbox})
    grades = {grade["task"]: grade["grades"][0] for grade in cli.grades().values()}
    for name in names:
        assert grades[name]["status"] == CASES[name][2], grades[name]
        assert CASES[name][3] in grades[name]["detail"]


def test_a_gating_http_grader_without_start_is_rejected_on_load(tmp_path):
    assert "needs `start`" in check_grader(GraderSpec(id="http", type="http"), tmp_path, tmp_path)[1]
