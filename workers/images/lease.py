"""The lease in the store that lets one worker of a fleet build an image while the others wait."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from evalfleet.errors import StoreError
from evalfleet.images.records import BuildLease
from evalfleet.records.base import decode_record
from evalfleet.store import Store

_RENEWALS_PER_TIMEOUT = 5
_POLL_SECONDS, _STOP_CHECK_SECONDS = 0.5, 0.1


@contextmanager
def hold_lease(store: Store, key: str, timeout: float, check_stop: Callable[[], None]) -> Iterator[None]:
    """Wait until the lease is free, or unchanged for `timeout` seconds, which needs no synchronized clocks.

    A holder that is suspended for longer may overlap with the next. That wastes a build, and only one is pinned.
    """
    holder, is_released = secrets.token_hex(8), threading.Event()

    def replace_own(create: Callable[[BuildLease], BuildLease]) -> None:
        def transform(stored: bytes | None) -> bytes | None:
            lease = _decode_lease(stored, key)
            return create(lease).encode() if lease.holder == holder else None

        with suppress(StoreError):
            store.update(key, transform)

    def renew_lease() -> None:
        while not is_released.wait(timeout / _RENEWALS_PER_TIMEOUT):
            replace_own(lambda lease: BuildLease(holder=holder, renewal_count=lease.renewal_count + 1))

    _acquire_lease(store, key, holder, timeout, check_stop)
    (thread := threading.Thread(target=renew_lease, daemon=True)).start()
    try:
        yield
    finally:
        is_released.set()
        thread.join()
        replace_own(lambda _: BuildLease())  # a fleet's credentials need not allow a delete


def _acquire_lease(store: Store, key: str, holder: str, timeout: float, check_stop: Callable[[], None]) -> None:
    observed, changed_at = BuildLease(), time.monotonic()

    def take_if_free(stored: bytes | None) -> bytes | None:
        nonlocal observed, changed_at
        if (lease := _decode_lease(stored, key)) != observed:
            observed, changed_at = lease, time.monotonic()
        if lease.holder not in (None, holder) and time.monotonic() - changed_at < timeout:
            return None
        observed = BuildLease(holder=holder)
        return observed.encode()

    while True:
        store.update(key, take_if_free)
        if observed.holder == holder:
            return
        for _ in range(round(_POLL_SECONDS / _STOP_CHECK_SECONDS)):
            check_stop()
            time.sleep(_STOP_CHECK_SECONDS)


def _decode_lease(stored: bytes | None, key: str) -> BuildLease:
    return decode_record(BuildLease, stored, key) if stored else BuildLease()
