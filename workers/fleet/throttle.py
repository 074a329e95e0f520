"""Enforcing a rows run's -j and request rate across all of its workers."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.resources import files
from typing import Any

from redis import RedisError

from evalfleet.records.plan import Plan
from evalfleet.workers.fleet.registry import LEASE_MS, LEASE_SECONDS, JobRegistry
from evalfleet.workers.rows.throttle import Throttle

_SYNC_INTERVAL_SECONDS = 0.05


class FleetThrottle(Throttle):
    """A worker leases a share of -j, so no call waits on Redis, and a dead worker's share expires."""

    def __init__(self, registry: JobRegistry, plan: Plan) -> None:
        super().__init__(plan.rows_plan)
        self._run, self._holder, self._total = plan.run, secrets.token_hex(6), plan.rows_plan.in_flight
        self._script = registry.redis.register_script((files(__package__) / "throttle.lua").read_text())
        self._limit = self._demand = 0
        self._last_sync_time, self._is_closing = time.monotonic(), False

    async def _run_script(self, operation: str, *arguments: float) -> Any:
        return await asyncio.to_thread(self._script, args=[operation, self._run, self._holder, *arguments])

    @asynccontextmanager
    async def activate(self) -> AsyncIterator[None]:
        sync_task = asyncio.create_task(self._sync_share())
        try:
            yield
        finally:
            self._is_closing = True
            await sync_task

    def _admit_waiters(self) -> None:
        self._demand = max(self._demand, self._in_flight + len(self._waiting))
        # If this process was paused, its share may have been reassigned.
        if time.monotonic() - self._last_sync_time < LEASE_SECONDS / 2:
            super()._admit_waiters()

    async def _sync_share(self) -> None:
        while not self._is_closing:
            await asyncio.sleep(_SYNC_INTERVAL_SECONDS if self._limit else _SYNC_INTERVAL_SECONDS / 5)
            demand, self._demand = self._demand, 0
            held, pause_seconds = max(self._limit, self._in_flight), max(0, self._paused_until - time.monotonic())
            # Without Redis every worker keeps the share that it has, and those add up to no more than -j.
            with suppress(RedisError):
                arguments = self._total, demand, held, int(pause_seconds * 1000), LEASE_MS
                self._limit, paused_ms = await self._run_script("share", *arguments)
                if paused_ms / 1000 > pause_seconds + _SYNC_INTERVAL_SECONDS:
                    self.pause(paused_ms / 1000)
            self._last_sync_time = time.monotonic()
            self._admit_waiters()
        with suppress(RedisError):
            await self._run_script("leave")

    async def _reserve_start_time(self) -> float:
        with suppress(RedisError):
            return float(await self._run_script("turn", round(self._interval * 1e6))) / 1e6 if self._interval else 0
        return 1
