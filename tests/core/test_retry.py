import asyncio
import subprocess
import sys
from unittest.mock import Mock

import pytest

from evalfleet.errors import StoppedError
from evalfleet.retry import RetryPolicy, call_with_retry, call_with_retry_async

THREE_ATTEMPTS = RetryPolicy(max_attempts=3, initial_delay=0.001)


@pytest.fixture(params=["sync", "async"])
def retry(request):
    def run_async(call, policy, **options):
        async def call_async():
            return call()

        return asyncio.run(call_with_retry_async(call_async, policy, **options))

    return call_with_retry if request.param == "sync" else run_async


def test_a_call_is_retried_until_it_succeeds(retry):
    errors, on_retry = [OSError(1), OSError(2)], Mock()
    assert retry(Mock(side_effect=[*errors, "result"]), THREE_ATTEMPTS, retry_on=OSError, on_retry=on_retry) == "result"
    assert [call.args for call in on_retry.call_args_list] == [(errors[0], 1), (errors[1], 2)]


@pytest.mark.parametrize(("policy", "attempt_count"), [(THREE_ATTEMPTS, 3), (RetryPolicy(timeout=0), 1)])
def test_the_last_exception_is_raised_at_the_bound(retry, policy, attempt_count):
    with pytest.raises(OSError) as raised:
        retry(Mock(side_effect=map(OSError, range(1, 9))), policy, retry_on=OSError)
    assert raised.value.args == (attempt_count,)


def test_the_timeout_shortens_a_longer_delay(retry):
    with pytest.raises(OSError):
        retry(
            Mock(side_effect=OSError), RetryPolicy(timeout=0.05, initial_delay=3600, max_delay=3600), retry_on=OSError
        )


@pytest.mark.parametrize("errors", [[KeyError()], [OSError(), KeyError()]])
def test_an_exception_that_the_predicate_rejects_is_not_retried(retry, errors):
    with pytest.raises(KeyError):
        retry(Mock(side_effect=[*errors, "result"]), THREE_ATTEMPTS, retry_on=lambda error: type(error) is OSError)


def test_check_stop_interrupts_a_delay(retry):
    policy = RetryPolicy(max_attempts=2, initial_delay=3600, max_delay=3600)
    with pytest.raises(StoppedError):
        retry(Mock(side_effect=OSError), policy, retry_on=Exception, check_stop=Mock(side_effect=[None, StoppedError]))


def test_a_policy_needs_a_bound():
    with pytest.raises(ValueError):
        RetryPolicy()


def test_a_successful_call_does_not_import_tenacity():
    script = "import evalfleet.retry as r; r.call_with_retry(int, r.RetryPolicy(timeout=1), retry_on=OSError)"
    script += "; import sys; print('tenacity' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
