import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from evalfleet.errors import StoppedError
from evalfleet.llm.errors import CallError
from evalfleet.workers.rows import calls
from evalfleet.workers.rows.throttle import Throttle


@pytest.fixture
def executor(monkeypatch):
    monkeypatch.setattr(calls, "_RETRY_POLICY", replace(calls._RETRY_POLICY, initial_delay=0))
    monkeypatch.setattr(calls, "_MIN_RETRY_AFTER_SECONDS", 0)
    return calls.CallExecutor(Throttle(SimpleNamespace(in_flight=2, per_minute=None)), 60, lambda cost: None)


def count_attempts(executor, error, before_failure=None):
    attempts = []

    async def fail():
        attempts.append(error)
        if before_failure:
            await before_failure()
        raise error

    with pytest.raises(CallError):
        asyncio.run(executor.execute("model", fail))
    return len(attempts)


@pytest.mark.parametrize(("kind", "expected"), [("temporary", 3), ("throttled", 6), ("row", 1), ("run", 1)])
def test_the_attempt_count_depends_on_the_error_kind(executor, monkeypatch, kind, expected):
    monkeypatch.setattr(calls, "_MIN_THROTTLED_RETRY_SECONDS", 0)
    assert count_attempts(executor, CallError(kind, "")) == expected
    assert bool(executor.halt_reason) == (kind == "run")


def test_a_short_retry_after_replaces_the_backoff_and_does_not_exhaust_attempts(executor, monkeypatch):
    monkeypatch.setattr(calls, "_RETRY_POLICY", replace(calls._RETRY_POLICY, initial_delay=40))
    assert count_attempts(executor, CallError("throttled", "", retry_after=0)) == 50


def test_throttling_is_retried_while_other_calls_succeed(executor, monkeypatch):
    monkeypatch.setattr(calls, "_MIN_THROTTLED_RETRY_SECONDS", 0)
    error = CallError("throttled", "")
    assert count_attempts(executor, error, lambda: executor.execute("model", lambda: asyncio.sleep(0))) == 50


def test_a_timeout_is_a_temporary_error(executor):
    executor.timeout = 0.001
    with pytest.raises(CallError) as raised:
        asyncio.run(executor.execute("model", lambda: asyncio.Event().wait()))
    assert raised.value.kind == "temporary"


def test_a_retry_after_over_ten_minutes_halts_the_run(executor):
    assert count_attempts(executor, CallError("throttled", "", retry_after=601)) == 1
    with pytest.raises(StoppedError):
        asyncio.run(executor.execute("model", lambda: asyncio.sleep(0)))
