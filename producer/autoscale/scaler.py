"""The scaling algorithm: scale up immediately, and remove only workers that are idle and retired."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from evalfleet.durations import format_duration
from evalfleet.producer.autoscale.demand import DemandEstimator, FleetState, read_fleet_state
from evalfleet.producer.autoscale.driver import Driver, DriverError
from evalfleet.text import pluralize
from evalfleet.workers.fleet.broker import describe_permanent_error
from evalfleet.workers.fleet.registry import LEASE_SECONDS, REDIS_ERRORS, JobRegistry

logger = logging.getLogger(__name__)
# Long enough for a VM to boot and install, or for a partitioned worker to reconnect with its result.
MAX_SILENCE_SECONDS = 20 * 60.0
_STARTING_MESSAGE = "no worker is ready yet; the autoscaler is starting some"


@dataclass(frozen=True)
class ScalingPolicy:
    minimum: int
    maximum: int | None
    slots: int
    idle_timeout: float
    """Seconds that a worker must be surplus before it is removed."""


@dataclass
class ScalerSnapshot:
    fleet: FleetState
    target: int
    members: list[str]


class Scaler:
    def __init__(
        self,
        registry: JobRegistry,
        driver: Driver | None,
        policy: ScalingPolicy,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """With no `driver`, only take snapshots, and count every worker as a member."""
        self._registry, self._driver, self._policy, self._clock = registry, driver, policy, clock
        self._demand = DemandEstimator(policy.slots)
        self._last_needed: dict[str, float] = {}
        self._last_seen: dict[str, float] = {}
        self._retired: set[str] = set()
        self._warnings: set[str] = set()
        self._hold_until = 0.0
        self._failure = ""
        """Why the last member was replaced. Cleared when any member has a live worker."""
        self.snapshot: ScalerSnapshot | None = None
        """None while Redis or the driver is unavailable."""

    def reconcile(self) -> None:
        previous_warnings, self._warnings = self._warnings, set()
        try:
            previous, self.snapshot = self.snapshot, self._take_snapshot()
            if previous is None or previous.target != self.snapshot.target:
                jobs = pluralize(sum(run.unfinished_count for run in self.snapshot.fleet.runs), "unfinished job")
                logger.info("%s: the target is %s", jobs, pluralize(self.snapshot.target, "worker"))
            if self._driver:
                self._resize_group(self._driver, self.snapshot)
                if launch_failure := self._driver.get_launch_failure():
                    self._warnings.add(launch_failure)
                status = launch_failure or self._failure or _STARTING_MESSAGE
                self._registry.set_scaling_notes(status, self._demand.rejection_reasons)
            self._warnings.update(f"run {run}: {reason}" for run, reason in self._demand.rejection_reasons.items())
        except (*REDIS_ERRORS, DriverError) as error:
            self.snapshot = None
            self._warnings = {f"scaling is paused: {describe_permanent_error(error) or error}"}
            if not isinstance(error, DriverError):
                # If Redis restarts empty, busy workers appear idle until they reacquire their leases.
                self._hold_until = self._clock() + LEASE_SECONDS
                self._last_seen.clear()
        for warning in sorted(self._warnings - previous_warnings):
            logger.warning("%s", warning)

    def _take_snapshot(self) -> ScalerSnapshot:
        fleet = read_fleet_state(self._registry)
        members = self._driver.list_members() if self._driver else [worker.name for worker in fleet.workers]
        if any(worker.name in members for worker in fleet.workers):
            self._failure = ""
        target = self._demand.compute_target(fleet, members)
        # Until a member is healthy again, limit the group to one.
        target = min(target, 1 if self._failure else self._policy.maximum or target)
        target = max(target, self._policy.minimum)
        return ScalerSnapshot(fleet, self._driver.clamp_size(target) if self._driver else target, members)

    def _resize_group(self, driver: Driver, snapshot: ScalerSnapshot) -> None:
        now, members, busy = self._clock(), snapshot.members, snapshot.fleet.busy_workers
        live = {worker.name for worker in snapshot.fleet.workers}
        self._retired &= set(members)
        surplus = len(members) - len(self._retired) - snapshot.target
        self._last_seen = {name: now if name in live else self._last_seen.get(name, now) for name in members}
        self._last_needed = {
            name: now if name in busy or surplus <= 0 else self._last_needed.get(name, now) for name in members
        }
        driver.request_size(snapshot.target)
        if now < self._hold_until:
            return
        spooling = {worker.name for worker in snapshot.fleet.workers if worker.spooled_runs}
        # A silent member may be one of these workers under another name.
        busy_non_members = (live & busy).difference(members)
        # Remove members that are still starting first, since they have no warm cache.
        for name in sorted(members, key=lambda name: (name in live, self._last_needed[name])):
            is_broken = now - self._last_seen[name] > MAX_SILENCE_SECONDS
            is_idle = now - self._last_needed[name] >= self._policy.idle_timeout
            is_surplus = name in self._retired or (surplus > 0 and is_idle)
            if name in spooling or not (is_broken or is_surplus):
                continue
            if name not in live and busy_non_members:
                self._warnings.add(f"no worker has the --name {name}; keeping it while others are busy")
                continue
            if is_broken:
                self._failure = f"{name} had no worker for {format_duration(MAX_SILENCE_SECONDS)}; see its console log"
                logger.error("%s. Replacing it.", self._failure)
            # The snapshot is stale. `retire` atomically checks that the worker is idle and blocks new claims.
            elif not self._registry.retire_worker(name):
                continue
            surplus -= name not in self._retired
            self._retired.add(name)  # retry the removal if the driver fails
            driver.remove_member(name)
            logger.info("removed %s worker %s", "silent" if is_broken else "idle", name)
