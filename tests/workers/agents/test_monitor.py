import pytest

from evalfleet.llm.errors import ApiError, ApiErrorKind
from evalfleet.masking import Masker
from evalfleet.records.evidence import AgentReport
from evalfleet.workers.agents.monitor import (
    ACTIVE_RETRY_TIMEOUT_SECONDS,
    INITIAL_RETRY_TIMEOUT_SECONDS,
    AgentError,
    TranscriptMonitor,
)
from evalfleet.workers.agents.report import complete_report
from evalfleet.workers.agents.termination import classify_termination
from evalfleet.workers.gateway.outcome import Observation, Silence
from tests.support.transcripts import (
    TRANSCRIPTS,
    build_claude_error,
    build_claude_message,
    build_claude_result,
    to_jsonl,
)

RETRY = {"type": "system", "subtype": "api_retry", "error_status": 529}
(REPLY,) = build_claude_message(1, {"type": "text", "text": "Working."})


@pytest.fixture
def monitor():
    return TranscriptMonitor("claude", None)


@pytest.fixture
def clock(monkeypatch):
    now = [1.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    return now


@pytest.fixture
def should_stop_after(monitor, clock):
    """Return a function that feeds `events`, advances the clock by `seconds`, and polls `should_stop`."""

    def poll(events, seconds):
        monitor.feed_stdout(to_jsonl(events).encode())
        monitor.should_stop()
        clock[0] += seconds
        return monitor.should_stop()

    return poll


def test_initial_retry_timeout_stops_the_agent_with_a_temporary_error(monitor, should_stop_after):
    assert not should_stop_after([RETRY], INITIAL_RETRY_TIMEOUT_SECONDS - 1)
    assert not should_stop_after([RETRY], 2)
    assert should_stop_after([RETRY], 0)
    with pytest.raises(AgentError) as raised:
        complete_report(AgentReport(), monitor, None, Masker())
    assert raised.value.temporary


def test_active_retry_timeout_restarts_after_each_reply(should_stop_after):
    assert not should_stop_after([REPLY, RETRY], ACTIVE_RETRY_TIMEOUT_SECONDS - 1)
    assert not should_stop_after([REPLY, RETRY], ACTIVE_RETRY_TIMEOUT_SECONDS - 1)
    assert not should_stop_after([RETRY], 2)
    assert should_stop_after([RETRY], 0)


def test_no_output_after_a_retry_does_not_stop_the_agent(should_stop_after):
    assert not should_stop_after([RETRY, RETRY], 3600)


def test_agent_that_resumes_after_its_result_is_not_stopped(should_stop_after):
    assert not should_stop_after([build_claude_result()], 1)
    assert not should_stop_after([{"type": "system", "subtype": "init"}], 3600)
    assert should_stop_after([build_claude_result()], 3)


@pytest.mark.parametrize("monitor", [TranscriptMonitor("opencode", None)])
def test_opencode_is_stopped_after_its_last_step_unless_another_starts(should_stop_after):
    assert not should_stop_after(TRANSCRIPTS["opencode"], 5)
    assert not should_stop_after([{"type": "step_start"}], 3600)
    assert should_stop_after(TRANSCRIPTS["opencode"], 11)


def classify_output(name, stdout="", stderr="", code=1, ending=None, observation=None):
    """Return the graded ending, or the `ApiErrorKind` of the error."""
    monitor = TranscriptMonitor(name, None)
    monitor.feed_stdout(stdout.encode())
    monitor.close(code, stderr)
    process = AgentReport(ending=ending or ("exit_code" if code else "finished"), seconds=1000)
    result = classify_termination(process, monitor.summary, observation or Observation())
    return result.kind if isinstance(result, ApiError) else result.ending


@pytest.mark.parametrize(
    ("name", "stdout", "stderr", "expected"),
    [
        ("claude", "Invalid API key · Please run /login\n", "", ApiErrorKind.AUTHENTICATION),
        ("codex", "", "ERROR: unexpected status 503\nbye", ApiErrorKind.UNAVAILABLE),
        ("gemini", "", "Rate limit exceeded", ApiErrorKind.RATE_LIMITED),
        ("octo", "", "HTTP 401", ApiErrorKind.AUTHENTICATION),
        ("claude", to_jsonl([REPLY]), "the app's API key is wrong", "exit_code"),
        ("text", "Invalid API key", "HTTP 503", "exit_code"),
        ("text", "", "Traceback\nopenai.AuthenticationError: Error code: 401\n", "exit_code"),
        ("claude", to_jsonl([REPLY, RETRY]), "", ApiErrorKind.UNAVAILABLE),
    ],
)
def test_api_error_in_plain_text_output_is_classified(name, stdout, stderr, expected):
    assert classify_output(name, stdout, stderr) == expected


def test_rate_limit_without_a_status_is_classified_as_rate_limited():
    for message in "Request too large on tokens per min (TPM)", "Rate limit reached: Limit 450, Used 403":
        failed = {"type": "turn.failed", "error": {"message": message}}
        assert classify_output("codex", to_jsonl([failed])) == ApiErrorKind.RATE_LIMITED


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Invalid image in your last message. Please remove it and try again.", "exit_code"),
        ("Invalid 'input[5].output': string too long. Expected a string with maximum length 10", "context_overflow"),
        ("Quota exceeded. Check your plan and billing details.", ApiErrorKind.QUOTA_EXHAUSTED),
        ("You've hit your usage limit. Try again later.", ApiErrorKind.RATE_LIMITED),
    ],
)
def test_failed_turn_is_graded_if_the_agent_caused_it(message, expected):
    assert classify_output("codex", to_jsonl([{"type": "turn.failed", "error": {"message": message}}])) == expected


def test_errors_after_a_completed_turn_are_ignored():
    late_errors = [{"type": "error", "message": "failed to flush"}] * 2
    assert classify_output("codex", to_jsonl([*TRANSCRIPTS["codex"], *late_errors]), code=0) == "finished"


def test_truncated_error_contains_no_part_of_a_key(monitor):
    key = "sk-" + "a1b2c3" * 8
    failed = build_claude_result(is_error=True, api_error_status=401, result="no " * 656 + key)
    monitor.feed_stdout(to_jsonl([failed]).encode())
    with pytest.raises(AgentError) as raised:
        complete_report(AgentReport(), monitor, None, Masker({"KEY": key}))
    assert "no no" in str(raised.value) and "a1b2" not in str(raised.value)


def test_output_limit_is_an_error_until_a_reply_shows_that_it_fits():
    failed = build_claude_error(400, "input length and `max_tokens` exceed context limit: 188240 + 21333 > 200000")
    assert classify_output("claude", to_jsonl([failed])) == ApiErrorKind.MAX_TOKENS_TOO_LARGE
    assert classify_output("claude", to_jsonl([REPLY, failed])) == "context_overflow"


OUTAGE, CALL = ApiErrorKind.UNAVAILABLE, "reply"
OBSERVATIONS = {
    "an outage at the end": ([CALL, ApiError("down", 503)], "exit_code", OUTAGE),
    "a truncated stream that the agent ignored": ([CALL, ApiError("the response ended")], "finished", OUTAGE),
    "an outage that ended": ([ApiError("down", 503), CALL], "exit_code", "exit_code"),
    "a first request that is rejected": ([ApiError("bad", 400)], "exit_code", ApiErrorKind.BAD_REQUEST),
    "a later request that is rejected": ([CALL, ApiError("no such model", 404)], "exit_code", "exit_code"),
    "a key that is revoked": ([CALL, ApiError("who?", 401), CALL], "finished", ApiErrorKind.AUTHENTICATION),
    "a spend limit": (
        [CALL, ApiError("You have reached your specified API usage limits", 400)],
        "exit_code",
        ApiErrorKind.QUOTA_EXHAUSTED,
    ),
    "a policy violation": ([ApiError("cyber_policy", 400)], "exit_code", "refusal"),
    "no response at all": ([Silence("h", 1, False)], "timeout", OUTAGE),
    "a timeout within a request": ([CALL, Silence("h", 100, False)], "timeout", "timeout"),
    "silence for half the time": ([CALL, Silence("h", 300, False), Silence("h", 300, False)], "timeout", OUTAGE),
    "a stalled stream": ([CALL, Silence("h", 130, True)], "timeout", OUTAGE),
    "a reply that never ends": ([Silence("h", 1, True)], "timeout", "timeout"),
    "a tool that hangs": ([CALL], "timeout", "timeout"),
}


@pytest.mark.parametrize(("steps", "ending", "expected"), OBSERVATIONS.values(), ids=OBSERVATIONS)
def test_the_gateways_record_decides_whatever_the_transcript_reports(steps, ending, expected):
    observation = Observation(call_count=len(steps))
    for step in steps:
        match step:
            case ApiError():
                observation.record_error(step)
            case Silence():
                observation.record_silence(step)
            case _:
                observation.record_reply(is_refusal=False)
    for transcript in "", to_jsonl([REPLY, RETRY, RETRY]):
        assert classify_output("claude", transcript, ending=ending, observation=observation) == expected


def test_with_no_observed_call_one_retried_error_before_a_timeout_is_graded():
    assert classify_output("claude", to_jsonl([REPLY, RETRY]), code=None, ending="timeout") == "timeout"
    assert classify_output("claude", to_jsonl([REPLY, RETRY, RETRY]), code=None, ending="timeout") == OUTAGE
