"""Mutual exclusion between starting runs and sweeps (`gc` and `delete`), through objects in the store.

    locks/start.<host>.<pid>.<token>    a run may be using objects that no stored plan refers to yet
    locks/sweep.<host>.<pid>.<token>    objects that nothing refers to are being deleted

Each side writes its lock and then lists the other's, so at least one sees the other. A start yields to a sweep; a
sweep waits for starts that it did not preempt. Locks of one kind do not exclude each other. A lock is ignored once it
expires or its process on this host has exited, and its holder stops using it at half its lifetime.
"""

import hashlib
import logging
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Literal

from evalfleet.durations import format_duration
from evalfleet.errors import StoreError
from evalfleet.store import Store, layout
from evalfleet.store.listing import ObjectInfo

type _Kind = Literal["start", "sweep"]

logger = logging.getLogger(__name__)
# A start lock is not renewed: that needs a thread, and a local run can fork its slots only while it has none.
LIFETIME_SECONDS = {"start": 7200.0, "sweep": 180.0}
START_WAIT_SECONDS = 60.0
_RENEWAL_SECONDS, _POLL_SECONDS, _SILENT_WAIT_SECONDS = 5.0, 0.1, 2.0


class StoreLock:
    def __init__(self, store: Store, kind: _Kind) -> None:
        self._store, self._kind = store, kind
        self.key = f"{layout.LOCKS}{kind}.{_get_host_id() or 'unknown'}.{os.getpid()}.{secrets.token_hex(6)}"
        self._written_time: float | None = None

    def write(self) -> None:
        start_time = time.time()  # unlike the monotonic clock, this advances while the machine is suspended
        self._store.put(self.key, b"held")
        self._written_time = start_time

    def check(self) -> None:
        """Raise `StoreError` if another process could soon consider this lock expired."""
        timeout = LIFETIME_SECONDS[self._kind] / 2
        if self._written_time is not None and time.time() - self._written_time > timeout:
            raise StoreError(
                f"the {self._kind} lock in {self._store.url} expired after {format_duration(timeout)}; "
                "run the command again"
            )

    def renew(self) -> None:
        """Extend the lock if that is due. Raise `StoreError` if it may have expired."""
        if self._written_time is not None and time.time() - self._written_time > _RENEWAL_SECONDS:
            start_time = time.time()
            self._store.put(self.key, b"held")
            self.check()
            self._written_time = start_time

    def release(self) -> None:
        if self._written_time is None:
            return
        self._written_time = None
        try:
            self._store.delete(self.key)
        except StoreError, OSError:  # a fleet's credentials need not allow a delete
            with suppress(StoreError):
                self._store.put(self.key, b"")


@contextmanager
def hold_start_lock(store: Store) -> Iterator[StoreLock]:
    """Exclude sweeps until the block ends or the lock is released. Call `check` before storing the plan."""
    lock = StoreLock(store, "start")
    try:
        lock.write()
        while _list_held_locks(store, "sweep"):
            lock.release()
            wait_for_sweeps(store)
            lock.write()
        yield lock
    finally:
        lock.release()


@contextmanager
def hold_sweep_lock(store: Store) -> Iterator[StoreLock]:
    """Exclude starts, after waiting for those in progress. Call `renew` before each deletion."""
    lock, deadline = StoreLock(store, "sweep"), time.monotonic() + START_WAIT_SECONDS
    try:
        lock.write()
        while starts := _list_held_locks(store, "start"):
            if time.monotonic() > deadline:
                raise StoreError(
                    f"a run is starting, so nothing was removed; try again. If its process was killed, {starts[0].key} "
                    f"in {store.url} expires {format_duration(LIFETIME_SECONDS['start'])} after it was written"
                )
            time.sleep(_POLL_SECONDS)
            lock.renew()
        yield lock
    finally:
        lock.release()


def wait_for_sweeps(store: Store) -> None:
    log_time: float | None = time.monotonic() + _SILENT_WAIT_SECONDS
    while _list_held_locks(store, "sweep"):
        if log_time and time.monotonic() > log_time:
            log_time = None
            logger.warning("waiting for `evalfleet gc` or `evalfleet delete` to finish in %s.", store.url)
        time.sleep(_POLL_SECONDS if log_time else 10 * _POLL_SECONDS)


def list_abandoned_locks(store: Store) -> list[ObjectInfo]:
    """Return the locks that have expired. A newer one that is released may still be written again."""
    oldest_time = time.time() - 2 * max(LIFETIME_SECONDS.values())
    return [item for item in store.list_objects(layout.LOCKS) if _is_lock(item) and item.modified < oldest_time]


def _list_held_locks(store: Store, kind: _Kind) -> list[ObjectInfo]:
    now = time.time()
    locks = (item for item in store.list_objects(layout.LOCKS) if item.key.startswith(f"{layout.LOCKS}{kind}."))
    return [item for item in locks if _is_held(item, now)]


def _is_lock(item: ObjectInfo) -> bool:
    fields = item.key.removeprefix(layout.LOCKS).split(".")
    return len(fields) == 4 and fields[0] in LIFETIME_SECONDS and fields[2].isdecimal()


def _is_held(item: ObjectInfo, now: float) -> bool:
    if not _is_lock(item) or item.size == 0:
        return False
    kind, host, pid, _ = item.key.removeprefix(layout.LOCKS).split(".")
    has_exited = host == _get_host_id() and not _is_process_alive(int(pid))
    return not has_exited and now - item.modified < LIFETIME_SECONDS[kind]


def _is_process_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


@cache
def _get_host_id() -> str | None:
    """Identify the kernel and PID namespace, since two containers can share a host name but not their pids."""
    with suppress(OSError):
        identity = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
        return hashlib.sha256(identity.encode()).hexdigest()[:16]
    return None
