"""Enforcement of -j, --rpm and Retry-After on the calls of a run."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from evalfleet.records.plan import RowsPlan


class Throttle:
    """A single-process throttle. Wrap each call in `async with throttle:`."""

    def __init__(self, rows: RowsPlan) -> None:
        self._limit, self._in_flight = rows.in_flight, 0
        self._interval = 60 / rows.per_minute if rows.per_minute else 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._paused_until = self._next_start_time = 0.0
        self._start_lock = asyncio.Lock()

    @asynccontextmanager
    async def activate(self) -> AsyncIterator[None]:
        """Keep this context open while calls may be made."""
        yield

    def pause(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)

    async def __aenter__(self) -> None:
        waiter = asyncio.get_running_loop().create_future()
        self._waiting.append(waiter)
        self._admit_waiters()
        try:
            await waiter
            if self._interval or time.monotonic() < self._paused_until:
                async with self._start_lock:
                    while (delay := self._paused_until - time.monotonic()) > 0 or (
                        delay := await self._reserve_start_time()
                    ) > 0:
                        await asyncio.sleep(delay)
        except BaseException:
            if not waiter.cancelled():
                await self.__aexit__()
            raise

    async def __aexit__(self, *exc_info: object) -> None:
        self._in_flight -= 1
        self._admit_waiters()

    def _admit_waiters(self) -> None:
        while self._waiting and self._in_flight < self._limit:
            if not (waiter := self._waiting.popleft()).cancelled():
                self._in_flight += 1
                waiter.set_result(None)

    async def _reserve_start_time(self) -> float:
        """Reserve the next start and return a value <= 0, or return the seconds until it is available."""
        delay = self._next_start_time - time.monotonic()
        if delay <= 0:
            self._next_start_time = time.monotonic() + self._interval
        return delay
