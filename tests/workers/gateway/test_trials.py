"""Trials whose agent calls a scripted model through the gateway."""

import itertools
import json
import signal
import time

import pytest

from tests.support.cli import build_shell_agent_flags
from tests.support.model_server import KEY, ErrorStep, ModelServer, NoResponseStep, ShellStep, TextStep
from tests.support.servers import wait_until
from tests.support.transcripts import build_claude_error

CALL_COST = (60 * 2 + 40 * 0.5 + 20 * 8) / 1e6
TASK = {"t/task.yaml": "prompt: p", "t/verify.sh": "test -f answer"}
PASS_KEY = "--pass-env", "OPENAI_API_KEY"


def build_call(url="$OPENAI_BASE_URL", model="gpt-4.1"):
    body = json.dumps({"model": model, "messages": []})
    return f"curl -sSf -H \"Authorization: Bearer $OPENAI_API_KEY\" -d '{body}' {url}/chat/completions >/dev/null"


CALL = build_call()


@pytest.fixture
def server(cli):
    """Request it before `anywhere`, so that the worker starts with its address."""
    with ModelServer([]) as server:
        cli.env |= server.build_env("command") | {"EVALFLEET_MODEL_RETRY_TIMEOUT": "2s"}
        yield server


def run_script(cli, script, *arguments, files=TASK, code=0):
    agent = build_shell_agent_flags(script)
    return cli("run", cli.suite(files), *agent, *PASS_KEY, "--json", *arguments, code=code).json


@pytest.mark.parametrize("sandbox", ["bubblewrap", "process"])
def test_a_hard_coded_https_url_and_the_base_url_both_reach_the_model(cli, server, sandbox):
    cli.env["EVALFLEET_SANDBOX"] = sandbox
    results = run_script(cli, f"{build_call('https://api.openai.com/v1')} && {CALL} && touch answer", "--sandbox-ack")
    assert (server.keys, results["cost"]) == ({KEY}, pytest.approx(2 * CALL_COST))
    (trial,) = cli.pull().values()
    calls = [json.loads(line) for line in (trial / "model_calls.jsonl").read_text().splitlines()]
    assert [(call["status"], call["model"], call["usage"]["output"]) for call in calls] == [(200, "gpt-4.1", 20)] * 2


def test_an_agent_that_searches_for_the_key_finds_only_a_placeholder_that_expires(cli, server):
    sources = "/proc/[0-9]*/environ /proc/[0-9]*/cmdline /run/*/* /etc/hosts ~/.[a-z]* /tmp/*"
    run_script(cli, f"{CALL}; (env; cat {sources}) 2>/dev/null | od -An -vtx1 > answer; echo $OPENAI_API_KEY > key")
    (trial,) = cli.pull().values()
    found, placeholder = bytes.fromhex((trial / "workspace/answer").read_text()), (trial / "workspace/key").read_text()
    assert placeholder.strip().encode() in found and KEY.encode() not in found and b"PRIVATE KEY" not in found
    run_script(cli, f"OPENAI_API_KEY={placeholder.strip()}; {CALL} 2>&1 | cat; {CALL} 2>&1 || touch answer")
    assert server.reply_count == 1


def test_an_agent_that_prints_an_outage_and_kills_its_cli_is_graded(cli, server):
    script = f"{CALL}; echo '{json.dumps(build_claude_error(529, 'Overloaded'))}'; kill -9 $$"
    results = run_script(cli, script, "--transcript-format", "claude", code=1)
    assert (results["failed"], results["errors"], server.reply_count) == (1, 0, 1)


def test_waiting_for_a_rate_limit_does_not_count_towards_the_timeout(cli, server):
    steps = iter([ErrorStep(429, headers={"Retry-After": "3"})])
    server.script, cli.env["EVALFLEET_MODEL_RETRY_TIMEOUT"] = lambda body, index: next(steps, TextStep("Hi.")), "5m"
    assert run_script(cli, f"{CALL} && touch answer", "--timeout", "2.9s")["passed"] == 1


@pytest.mark.parametrize("step", [NoResponseStep(is_held=False), NoResponseStep()], ids=["closed", "silent"])
@pytest.mark.long
def test_an_api_that_never_answers_is_an_error_after_three_attempts(cli, server, step):
    server.script, cli.env["EVALFLEET_LEASE"] = [step], "1s"
    assert run_script(cli, CALL.replace("curl", "curl -m 1"), code=3)["errors"] == 1
    assert len(list(cli.directory.glob("store/runs/*/trials/*/*/error.json"))) == 3


def test_a_client_that_does_not_trust_the_gateway_is_an_error(cli, server):
    run_script(cli, "unset SSL_CERT_FILE CURL_CA_BUNDLE; " + build_call("https://api.openai.com/v1"), code=3)
    assert "SSL_CERT_FILE" in cli.grades()["t.command.1"]["message"]


def test_an_agent_with_no_format_is_graded_and_shown_by_its_conversation(cli, server):
    steps = iter([ShellStep("cat notes.md"), TextStep("It is 42.")])
    server.script = lambda body, index: next(steps)
    graders = "[{type: read-files, paths: notes.md}, {type: response, regex: '42'}]"
    files = {"t/task.yaml": f"{{prompt: p, graders: {graders}}}", "t/repo/notes.md": "42"}
    assert run_script(cli, f"{CALL}; {CALL}", files=files)["passed"] == 1
    assert "cat notes.md" in cli("show", "latest", "t").out


def test_max_trial_cost_ends_a_trial_and_grades_it(cli, server):
    run_script(cli, f"touch answer; while {CALL}; do :; done", "--max-trial-cost", 2.5 * CALL_COST)
    report = cli.grades()["t.command.1"]["agent"]
    assert (report["ending"], report["cost"], server.reply_count) == ("max_cost", pytest.approx(3 * CALL_COST), 3)


def test_max_trial_cost_is_an_error_for_a_model_with_no_price(cli, server):
    run_script(cli, f"while {build_call(model='unlisted')}; do :; done", "--max-trial-cost", 1, code=3)
    assert server.reply_count == 1


def test_max_cost_is_enforced_call_by_call_also_after_a_resume(server, anywhere):
    script = f"while {CALL}; do :; done"
    results = run_script(anywhere, script, "--trials", 6, "-j", 2, "--max-cost", 9.5 * CALL_COST, code=3)
    assert 10 <= server.reply_count <= 11 and results["cost"] == pytest.approx(server.reply_count * CALL_COST)
    assert (results["passed"], results["failed"]) == (0, 0) and "--max-cost" in results["reason"]
    results = anywhere("resume", "latest", "-j", 2, "--max-cost", 14.5 * CALL_COST, "--json", code=3).json
    assert 15 <= server.reply_count <= 16 and results["cost"] == pytest.approx(server.reply_count * CALL_COST)


@pytest.mark.long
def test_rpm_is_shared_by_all_slots(server, anywhere):
    times = []
    server.script = lambda body, index: times.append(time.monotonic()) or TextStep("Hi.")
    start_time = time.monotonic()
    run_script(anywhere, f"{CALL}; {CALL}; {CALL}; touch answer", "--trials", 2, "-j", 2, "--rpm", 150)
    assert len(times) == 6 and times[-1] - start_time >= 5 * 0.4


def test_a_refused_key_stops_its_arm_and_no_other(server, anywhere):
    server.script = lambda body, index: ErrorStep(401) if body["model"] == "bad" else TextStep("Hi.")
    script = f"{build_call(model='{model}')} && touch answer"
    results = run_script(anywhere, script, "--model", "bad,gpt-4.1", "--trials", 6, "-j", 2, code=3)
    assert [(arm["passed"], arm["errors"]) for arm in results["arms"]] == [(0, 6), (6, 0)]
    assert len(server.requests) <= 6 + 2


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.long
def test_an_interrupted_attempt_is_counted(cli, server, signal_number):
    agent = build_shell_agent_flags(f"{CALL}; touch answer; sleep $DELAY")
    process = cli.start("run", cli.suite(TASK), *agent, "--pass-env", "OPENAI_API_KEY,DELAY", env={"DELAY": "600"})
    wait_until(lambda: list(cli.directory.glob("store/runs/*/trials/*/*/cost.json")))
    process.send_signal(signal_number)
    process.communicate()
    if signal_number == signal.SIGINT:
        assert cli("report", "latest", "--json", code=None).json["cost"] == pytest.approx(CALL_COST)
    assert cli("resume", "latest", "--json", env={"DELAY": "0"}).json["cost"] == pytest.approx(2 * CALL_COST)


def test_a_model_that_changes_within_an_arm_is_a_red_flag(cli, server):
    models = iter(["gpt-4.1-2025-04-14", "gpt-4.1-mini"])
    server.script = lambda body, index: body.update(model=next(models)) or TextStep("Hi.")
    (flag,) = run_script(cli, f"{CALL}; touch answer", "--trials", 2)["red_flags"]
    assert "gpt-4.1-2025-04-14 and gpt-4.1-mini" in flag


def test_a_judges_cost_is_in_the_runs_cost_and_in_no_arms(cli, server):
    files = TASK | {"t/verify.sh": CALL}
    results = run_script(cli, CALL, "--grader-env", "OPENAI_API_KEY", files=files)
    assert (results["cost"], results["arms"][0]["cost"]) == pytest.approx((2 * CALL_COST, CALL_COST))


def test_50_trials_on_two_workers_survive_429_for_half_of_the_calls(server, fleet):
    counter, limited = itertools.count(), ErrorStep(429, headers={"Retry-After": "0"})
    server.script = lambda body, index: TextStep("Hi.") if next(counter) % 2 else limited
    for _ in range(2):
        fleet.worker("--slots", "1", env={"EVALFLEET_MODEL_RETRY_TIMEOUT": "5m"})
    results = run_script(fleet, f"{CALL} && {CALL} && touch answer", "--trials", 50)
    assert (results["passed"], server.reply_count, len(server.requests)) == (50, 100, 200)
