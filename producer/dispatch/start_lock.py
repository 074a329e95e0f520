"""The start lock of the current operation, which protects what its plan refers to until that plan is stored."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from evalfleet.errors import StoreError, UsageError
lazy from evalfleet.store import Store, layout
lazy from evalfleet.store.locks import StoreLock, hold_start_lock


@dataclass
class _Scope:
    cleanup: ExitStack
    lock: StoreLock | None = None


_scope: ContextVar[_Scope | None] = ContextVar("start_lock_scope", default=None)


@contextmanager
def open_start_scope() -> Iterator[None]:
    """Decorates each operation that calls `acquire_start_lock`, and releases the lock however that ends."""
    with ExitStack() as cleanup:
        cleanup.callback(_scope.reset, _scope.set(_Scope(cleanup)))
        yield


def acquire_start_lock(store: Store, source_run: str | None = None) -> None:
    """Call before reusing any blob. `source_run` is a stored run that the operation has already read."""
    scope = _scope.get()
    assert scope and not scope.lock
    try:
        scope.lock = scope.cleanup.enter_context(hold_start_lock(store))
    except StoreError as error:
        if source_run:
            raise
        raise UsageError(f"{error}; check --store") from None
    # In this order, since a tombstone is removed after the plan.
    if source_run and (
        store.exists(layout.get_tombstone_key(source_run))
        or not store.exists(layout.get_run_key(source_run, layout.PLAN))
    ):
        raise UsageError(f"run {source_run} was just deleted")


@contextmanager
def finish_start() -> Iterator[None]:
    """Store the plan and its progress in this block. The lock is checked before it, and released after it."""
    lock = scope.lock if (scope := _scope.get()) else None
    if lock:
        lock.check()
    yield
    if lock:
        lock.release()
