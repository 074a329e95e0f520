"""Scripts that call a judge model, as some octo suites' do."""

import json
import re
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest

from tests.support.cli import write_files
from tests.support.web import LoopbackServer, RecordingServer, reserve_closed_port

KEY = "sk-judge-0123456789abcdef"
JUDGE_CLIENT = """
    import os, sys, urllib.request
    url = os.environ.get("OPENAI_BASE_URL", "https://api.openai.com") + "/v1/chat/completions"
    request = urllib.request.Request(url, b"{}", {"Authorization": os.environ["OPENAI_API_KEY"]})
    try:
        verdict = urllib.request.urlopen(request).read().decode()
    except OSError as error:
        sys.exit(f"could not ask: {error}")
    print(verdict)
    sys.exit(verdict != "good")
"""
JUDGES = {
    "verbose": """
        [ -n "$OPENAI_API_KEY" ] || { echo "need OPENAI_API_KEY" >&2; exit 2; }
        python3 "$(dirname "$0")/ask.py"
    """,
    "silent": """
        [ -n "$OPENAI_API_KEY" ] || exit 1
        python3 "$(dirname "$0")/ask.py" >/dev/null 2>&1
    """,
}
VERIFY = 'here=$(dirname "$0")\ntest -f essay || exit 1\nsh "$here/../../lib/judge.sh"'


def write_suite(cli, judge="verbose"):
    files = {"lib/judge.sh": JUDGES[judge], "lib/ask.py": JUDGE_CLIENT, "tasks/done/repo/essay": "words"}
    for task in ("done", "undone"):
        files |= {f"tasks/{task}/task.yaml": "prompt: p", f"tasks/{task}/verify.sh": VERIFY}
    return cli.suite(files)


def run_suite(cli, directory, *arguments, web=None):
    """Return the status and grade of the task that reaches the judge. Assert that the other task fails."""
    env = {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": web.url} if web else {}
    env |= {"EVALFLEET_MODEL_RETRY_TIMEOUT": "1s", "EVALFLEET_LEASE": "1s"}
    run = cli("run", directory, "--agent", "noop", "--json", *arguments, env=env, code=None).json["run"]
    done, undone = cli.grades(run).values()
    assert undone["status"] == "fail"
    return done["status"], json.dumps(done)


@pytest.mark.parametrize("judge", JUDGES)
@pytest.mark.long
def test_a_judge_with_no_key_is_an_error_that_names_the_fix(cli, judge):
    status, grade_json = run_suite(cli, write_suite(cli, judge))
    assert status == "error"
    assert "--grader-env OPENAI_API_KEY" in grade_json


def test_a_judge_gets_a_placeholder_and_its_providers_host_gets_the_key(cli):
    with RecordingServer("good") as web:
        suite = write_files(
            write_suite(cli), {"lib/judge.sh": f"env | grep -q {KEY[-12:]} && exit 1\n{JUDGES['silent']}"}
        )
        assert run_suite(cli, suite, "--grader-env", "OPENAI_API_KEY", web=web)[0] == "pass"
    assert [headers["Authorization"] for _, headers in web.requests] == [KEY]


def test_a_script_that_passes_although_its_judge_failed_is_an_error(cli):
    with RecordingServer("no", 503) as web:
        suite = write_files(write_suite(cli), {"lib/judge.sh": f"{JUDGES['silent']}\nexit 0"})
        assert run_suite(cli, suite, "--grader-env", "OPENAI_API_KEY", web=web)[0] == "error"


@pytest.mark.parametrize("is_granted", [True, False])
def test_a_hard_coded_server_gets_the_key_only_if_its_host_is_granted(cli, is_granted):
    with RecordingServer("good") as web:
        script = f'curl -sSf -H "Authorization: Bearer $OPENAI_API_KEY" -d {{}} {web.url}/v1/chat/completions'
        suite = write_files(write_suite(cli), {"lib/judge.sh": script})
        cli.env["OPENAI_API_KEY"] = KEY
        status, _ = run_suite(cli, suite, "--grader-env", "OPENAI_API_KEY", *["--grader-host", web.host] * is_granted)
    assert (status, len(web.requests)) == (("pass", 1) if is_granted else ("error", 0))


def test_a_judge_that_is_down_is_an_error(cli):
    with reserve_closed_port() as port:
        grant = "--grader-env", "OPENAI_API_KEY", "--grader-host", f"127.0.0.1:{port}"
        status, grade_json = run_suite(
            cli, write_suite(cli, "silent"), *grant, web=SimpleNamespace(url=f"http://127.0.0.1:{port}")
        )
    assert status == "error" and "cannot connect to" in grade_json


def test_a_key_rejected_over_plain_http_is_an_error_even_without_script_output(cli):
    with RecordingServer("no", 401) as web:
        grant = "--grader-env", "OPENAI_API_KEY", "--grader-host", web.host
        status, grade_json = run_suite(cli, write_suite(cli, "silent"), *grant, web=web)
    assert status == "error" and "check OPENAI_API_KEY" in grade_json


class DisconnectingHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))


def test_a_judge_that_never_answers_is_an_error(cli):
    with LoopbackServer(DisconnectingHandler) as web:
        grant = "--grader-env", "OPENAI_API_KEY", "--grader-host", web.host
        status, grade_json = run_suite(cli, write_suite(cli, "silent"), *grant, web=web)
    assert status == "error" and "is unavailable" in grade_json


@pytest.mark.parametrize(
    ("reply", "http_status", "status"),
    [("good", 200, "pass"), ("bad: its API call failed on HTTP errors", 200, "fail"), ("no", 401, "error")],
)
def test_a_granted_judge_decides_unless_it_refuses_the_key(cli, reply, http_status, status):
    with RecordingServer(reply, http_status) as web:
        grant = "--grader-env", "OPENAI_API_KEY", "--grader-host", "127.0.0.1"
        assert run_suite(cli, write_suite(cli), *grant, web=web)[0] == status
    assert [headers["Authorization"] for _, headers in web.requests] == [KEY]


def test_a_suite_can_grant_its_judge_a_key_and_a_host_but_never_the_stores_credentials(cli):
    with RecordingServer("good") as web:
        keys = "defaults: {graders: [{type: verify, pass_env: %s, allow_hosts: '%s'}]}"
        directory = write_files(write_suite(cli), {"suite.yaml": keys % ("OPENAI_API_KEY", web.host)})
        assert run_suite(cli, directory, web=web)[0] == "pass"
    assert "set OPENAI_API_KEY" in cli("run", directory, "--agent", "noop", code=None).text
    write_files(directory, {"suite.yaml": keys % ("AWS_SECRET_ACCESS_KEY", web.host)})
    assert "never enter a sandbox" in cli("run", directory, "--agent", "noop", code=2).err


def test_a_script_that_only_mentions_a_key_has_no_judge(cli):
    scripts = {
        "searches": "echo 'the app must read OPENAI_API_KEY'; grep -r OPENAI_API_KEY .",
        "mocks": 'export OPENAI_API_KEY=fake; echo "app ignored OPENAI_API_KEY=$OPENAI_API_KEY"; false',
    }
    files = {f"{name}/task.yaml": "prompt: p" for name in scripts}
    files |= {f"{name}/verify.sh": script for name, script in scripts.items()}
    assert cli("run", cli.suite(files), "--agent", "noop", "--json", code=1).json["failed"] == 2


def test_the_fix_that_an_error_names_finishes_the_trial_without_the_agent(cli):
    with RecordingServer("good") as web:
        _, grade_json = run_suite(cli, write_suite(cli), web=web)
        fix = re.search(r"regrade with (.*?), or", grade_json)[1].split()
        env = {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": web.url}
        results = cli("regrade", "latest", *fix, "--json", env=env, code=1).json
    assert (results["passed"], results["failed"], results["errors"]) == (1, 1, 0)
