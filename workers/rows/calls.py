"""Calls to a subject or verifier, with throttling, a timeout and retries."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from evalfleet.durations import format_duration
from evalfleet.errors import StoppedError
from evalfleet.llm.errors import CallError
from evalfleet.retry import RetryPolicy, call_with_retry_async
from evalfleet.workers.rows.throttle import Throttle

type _AsyncCall[Result] = Callable[[], Awaitable[Result]]
_MAX_FAILURES = {"temporary": 3, "throttled": 6}
# About the backoff of six attempts, so that a short Retry-After does not exhaust them sooner.
_MIN_THROTTLED_RETRY_SECONDS = 15
_MIN_RETRY_AFTER_SECONDS, _MAX_RETRY_AFTER_SECONDS = 0.5, 600


def _get_retry_after(error: Exception) -> float | None:
    seconds = error.retry_after if isinstance(error, CallError) else None
    return None if seconds is None else max(seconds, _MIN_RETRY_AFTER_SECONDS)


_RETRY_POLICY = RetryPolicy(max_attempts=50, initial_delay=0.7, max_delay=40, jitter=True, get_delay=_get_retry_after)


class CallExecutor:
    def __init__(self, throttle: Throttle, timeout: float, record_cost: Callable[[float], None]) -> None:
        """Callers pass each call's cost, in US dollars, to `record_cost` as soon as the call returns."""
        self._throttle, self.timeout, self.record_cost = throttle, timeout, record_cost
        self._success_counts: Counter[str] = Counter()
        self.halt_reason: str | None = None

    def halt(self, reason: str) -> None:
        """Make every new call raise `StoppedError`. The first `reason` is kept."""
        self.halt_reason = self.halt_reason or reason

    async def execute[Result](self, name: str, call: _AsyncCall[Result], *, apply_timeout: bool = True) -> Result:
        """Call the endpoint `name` with retries. Pass `apply_timeout=False` if `call` enforces `timeout` itself."""
        failure_count, first_failure_time, success_count = 0, 0.0, self._success_counts[name]

        async def run_attempt() -> Result:
            nonlocal failure_count, first_failure_time, success_count
            try:
                return await self._call_once(name, call, apply_timeout)
            except CallError as error:
                # Throttling does not count as a failure while other calls to the same endpoint succeed.
                failure_count += error.kind != "throttled" or success_count == self._success_counts[name]
                first_failure_time, success_count = first_failure_time or time.monotonic(), self._success_counts[name]
                raise

        def is_retryable(error: Exception) -> bool:
            kind = error.kind if isinstance(error, CallError) else ""
            if kind == "throttled" and time.monotonic() - first_failure_time < _MIN_THROTTLED_RETRY_SECONDS:
                return True
            return failure_count < _MAX_FAILURES.get(kind, 0)

        return await call_with_retry_async(run_attempt, _RETRY_POLICY, retry_on=is_retryable)

    async def _call_once[Result](self, name: str, call: _AsyncCall[Result], apply_timeout: bool) -> Result:
        async with self._throttle:
            if self.halt_reason:
                raise StoppedError
            try:
                result = await (asyncio.wait_for(call(), self.timeout) if apply_timeout else call())
            except TimeoutError:
                message = f"{name} did not respond within {format_duration(self.timeout)}; see --timeout"
                raise CallError("temporary", message) from None
            except CallError as error:
                # Handled while the throttle slot is held, so that no other call starts before a pause or halt.
                raise self._handle_error(error) from None
        self._success_counts[name] += 1
        return result

    def _handle_error(self, error: CallError) -> CallError:
        if error.kind in _MAX_FAILURES and error.retry_after:
            if error.retry_after <= _MAX_RETRY_AFTER_SECONDS:
                self._throttle.pause(error.retry_after)
            else:
                error = CallError("run", f"{error} Retry-After exceeds {format_duration(_MAX_RETRY_AFTER_SECONDS)}.")
        if error.kind == "run":
            self.halt(f"Stopped: {error} `evalfleet resume` then continues the run.")
        return error
