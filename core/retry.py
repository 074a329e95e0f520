"""Retrying with bounded exponential backoff, using tenacity.

The first attempt runs outside tenacity, so a command in which nothing fails never imports it.
"""

import math
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any
lazy import asyncio

lazy from tenacity import AsyncRetrying, RetryCallState, Retrying, retry_if_exception, wait_exponential

type RetryCondition = type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], bool]
"""The exception types to retry, or a predicate on the exception."""
type RetryCallback = Callable[[Exception, int], object]
"""Called before each delay with the exception and the number of the attempt that raised it, from 1."""

_STOP_CHECK_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True)
class RetryPolicy:
    """Retrying ends at the first bound reached. Times are in seconds."""

    timeout: float | None = None
    """Counted from the start of the first attempt. An attempt in progress is not interrupted."""
    max_attempts: int | None = None
    initial_delay: float = 0.05
    max_delay: float = 2.0
    jitter: bool = False
    """Scale each delay by a random factor from 0.5 to 1, so that competing callers do not retry in step."""
    get_delay: Callable[[Exception], float | None] | None = None
    """Returns the delay that an exception specifies, such as a server's Retry-After, or None to use the backoff."""

    def __post_init__(self) -> None:
        if self.timeout is None and self.max_attempts is None:
            raise ValueError("a RetryPolicy needs timeout or max_attempts")


def call_with_retry[Result](
    call: Callable[[], Result],
    policy: RetryPolicy,
    *,
    retry_on: RetryCondition,
    on_retry: RetryCallback | None = None,
    check_stop: Callable[[], object] | None = None,
) -> Result:
    """Return the result of `call`, or raise its last exception. `check_stop` interrupts a delay by raising."""
    start_time = time.monotonic()
    try:
        return call()
    except Exception as error:
        if not _is_retryable(error, retry_on):
            raise
        first_error = [error]

    def run_attempt() -> Result:
        if first_error:
            raise first_error.pop()
        return call()

    def sleep(seconds: float) -> None:
        for interval in _split_delay(seconds, check_stop):
            time.sleep(interval)

    return Retrying(sleep=sleep, **_build_options(policy, start_time, retry_on, on_retry))(run_attempt)


async def call_with_retry_async[Result](
    call: Callable[[], Awaitable[Result]],
    policy: RetryPolicy,
    *,
    retry_on: RetryCondition,
    on_retry: RetryCallback | None = None,
    check_stop: Callable[[], object] | None = None,
) -> Result:
    """`call_with_retry` for a coroutine function."""
    start_time = time.monotonic()
    try:
        return await call()
    except Exception as error:
        if not _is_retryable(error, retry_on):
            raise
        first_error = [error]

    async def run_attempt() -> Result:
        if first_error:
            raise first_error.pop()
        return await call()

    async def sleep(seconds: float) -> None:
        for interval in _split_delay(seconds, check_stop):
            await asyncio.sleep(interval)

    return await AsyncRetrying(sleep=sleep, **_build_options(policy, start_time, retry_on, on_retry))(run_attempt)


def _is_retryable(error: BaseException, retry_on: RetryCondition) -> bool:
    if isinstance(retry_on, type | tuple):
        return isinstance(error, retry_on)
    return isinstance(error, Exception) and retry_on(error)


def _split_delay(seconds: float, check_stop: Callable[[], object] | None) -> Iterator[float]:
    """Yield the intervals to sleep, calling `check_stop` before each and after the last."""
    if check_stop is None:
        yield seconds
        return
    deadline = time.monotonic() + seconds
    check_stop()
    while (remaining := deadline - time.monotonic()) > 0:
        yield min(remaining, _STOP_CHECK_SECONDS)
        check_stop()


def _build_options(
    policy: RetryPolicy, start_time: float, retry_on: RetryCondition, on_retry: RetryCallback | None
) -> dict[str, Any]:
    backoff = wait_exponential(multiplier=policy.initial_delay, max=policy.max_delay)
    deadline = math.inf if policy.timeout is None else start_time + policy.timeout

    def compute_delay(state: RetryCallState) -> float:
        delay = backoff(state) * (random.uniform(0.5, 1) if policy.jitter else 1)
        error = state.outcome and state.outcome.exception()
        if policy.get_delay and isinstance(error, Exception) and (requested := policy.get_delay(error)) is not None:
            delay = requested
        return max(0, min(delay, deadline - time.monotonic()))

    def report_retry(state: RetryCallState) -> None:
        if on_retry and state.outcome and isinstance(error := state.outcome.exception(), Exception):
            on_retry(error, state.attempt_number)

    return {
        "retry": retry_if_exception(lambda error: _is_retryable(error, retry_on)),
        "stop": lambda state: time.monotonic() >= deadline or state.attempt_number >= (policy.max_attempts or math.inf),
        "wait": compute_delay,
        "before_sleep": report_retry,
        "reraise": True,
    }
