"""Renewing the lease on the job that a slot is running."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from evalfleet.errors import StoppedError
from evalfleet.retry import RetryPolicy, call_with_retry
from evalfleet.workers.fleet.broker import describe_permanent_error, is_transient_error
from evalfleet.workers.fleet.registry import LEASE_SECONDS, REDIS_ERRORS, JobRegistry

logger = logging.getLogger(__name__)
_RENEW_INTERVAL_SECONDS = min(1.0, LEASE_SECONDS / 10)
_OUTAGE_RETRY = RetryPolicy(timeout=3600, max_delay=0.5)


@dataclass
class Lease:
    run: str
    job: int
    token: str
    last_renewal_time: float = field(default_factory=time.monotonic)
    is_lost: bool = False


class LeaseRenewer:
    def __init__(self, registry: JobRegistry, worker: str) -> None:
        self._registry, self._worker = registry, worker
        self._lease: Lease | None = None
        self._lock = threading.Lock()
        self.should_release = False
        threading.Thread(target=self._renew_forever, daemon=True).start()

    def create_lease(self, run: str, job: int) -> Lease:
        return Lease(run, job, f"{self._worker} {secrets.token_hex(6)}")

    @contextmanager
    def hold_lease(self, lease: Lease) -> Iterator[None]:
        self._lease, lease.last_renewal_time = lease, time.monotonic()
        try:
            yield
        finally:
            with self._lock:  # a renewal in flight would reacquire the lease after its release
                self._lease = None

    def check_stop(self) -> None:
        lease = self._lease
        # After a pause, renew before continuing: another worker may hold the job by now.
        if lease and time.monotonic() - lease.last_renewal_time > LEASE_SECONDS / 2 + _RENEW_INTERVAL_SECONDS:
            self._renew_lease()
        if self.should_release or (lease and lease.is_lost):
            raise StoppedError

    def call_with_retry[**P, Reply](self, function: Callable[P, Reply], *args: P.args, **kwargs: P.kwargs) -> Reply:
        """Retry `function` through a Redis outage. Raise `StoppedError` after `_OUTAGE_RETRY` or a permanent error.

        The job's result, if any, is in the store by then, and its next holder only counts it.
        """

        def warn_once(error: Exception, attempt_number: int) -> None:
            if attempt_number == 1:
                logger.warning("waiting for Redis: %s", error)

        def check_release() -> None:
            if self.should_release:
                raise StoppedError

        call = partial(function, *args, **kwargs)
        try:
            return call_with_retry(
                call, _OUTAGE_RETRY, retry_on=is_transient_error, on_retry=warn_once, check_stop=check_release
            )
        except REDIS_ERRORS as error:
            logger.error("cannot use the broker: %s", describe_permanent_error(error) or error)
            time.sleep(1)  # the next message would fail in the same way
            raise StoppedError from error

    def _renew_forever(self) -> None:
        while True:
            time.sleep(_RENEW_INTERVAL_SECONDS)
            self._renew_lease()

    def _renew_lease(self) -> None:
        with self._lock:
            if (lease := self._lease) and not lease.is_lost:
                request_time = time.monotonic()  # the reply may be read only after a pause
                try:
                    lease.is_lost = not self._registry.renew_lease(lease.run, lease.job, lease.token)
                    lease.last_renewal_time = request_time
                except REDIS_ERRORS:  # the job continues: it is paid for, and the store accepts only one commit
                    lease.last_renewal_time = time.monotonic()
