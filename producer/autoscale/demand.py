"""Computation of the number of workers that the unfinished jobs can use."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from evalfleet.records.results import OutcomeCounts
from evalfleet.workers.fleet.records import ActiveRun, WorkerInfo
from evalfleet.workers.fleet.registry import SUMMARY_JOB, JobRegistry
from evalfleet.workers.fleet.routing import describe_mismatch


@dataclass
class RunState:
    active: ActiveRun
    unfinished_count: int
    """Jobs that are queued, running or lost. A queue length would omit the job of a dead worker."""
    waiting: dict[str, int]
    holders: dict[int, str]
    is_halted: bool
    counts: OutcomeCounts

    @property
    def running_count(self) -> int:
        return len(self.holders.keys() - {SUMMARY_JOB})


@dataclass
class FleetState:
    runs: list[RunState]
    workers: list[WorkerInfo]

    @property
    def busy_workers(self) -> set[str]:
        return {worker for run in self.runs for worker in run.holders.values()}


def read_fleet_state(registry: JobRegistry) -> FleetState:
    runs = [
        RunState(
            active,
            unfinished_count=registry.count_unfinished_jobs(active.run),
            waiting={queue: registry.count_queued_jobs(active.run, queue) for queue in active.queues},
            holders=registry.get_lease_holders(active.run),
            is_halted=bool(registry.get_halt_state(active.run)[0]),
            counts=registry.get_counts(active.run),
        )
        for active in registry.list_runs()
    ]
    return FleetState(runs, registry.list_workers())


@dataclass(frozen=True)
class _Rejection:
    reason: str
    is_whole_run: bool  # including its summary job


class DemandEstimator:
    """Counts only jobs that the group's workers can run, so that no worker is paid for just to wait."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        # Kept after the last worker exits, or the group would scale up again. A resume starts a new round.
        self._rejections: dict[tuple[str, str], _Rejection | None] = {}
        self.rejection_reasons: dict[str, str] = {}
        """By run id, the reason that waiting jobs were not counted."""

    def compute_target(self, fleet: FleetState, members: Collection[str]) -> int:
        live_members = [worker for worker in fleet.workers if worker.name in members]
        self._rejections = {
            (run.active.round, queue): self._find_rejection(run.active, queue, live_members)
            for run in fleet.runs
            for queue in run.waiting
        }
        non_members = {worker.name for worker in fleet.workers}.difference(members)
        trial_count = batch_count = summary_count = 0
        self.rejection_reasons = {}
        for run in fleet.runs:
            rejections = {queue: item for queue in run.waiting if (item := self._rejections[run.active.round, queue])}
            if reasons := {rejection.reason for queue, rejection in rejections.items() if run.waiting[queue]}:
                self.rejection_reasons[run.active.run] = "; ".join(sorted(reasons))
            if any(rejection.is_whole_run for rejection in rejections.values()):
                continue
            runnable = 0 if run.is_halted else run.unfinished_count - sum(run.waiting[queue] for queue in rejections)
            external_count = sum(worker in non_members for job, worker in run.holders.items() if job != SUMMARY_JOB)
            job_count = max(runnable, run.running_count) - external_count
            trial_count += 0 if run.active.light else job_count
            batch_count += job_count if run.active.light else 0
            summary_count += run.is_halted or not run.unfinished_count
        # Each worker has one extra slot, for row batches and summaries.
        return max(math.ceil(trial_count / self._slots), batch_count, min(summary_count, 1))

    def _find_rejection(self, active: ActiveRun, queue: str, workers: list[WorkerInfo]) -> _Rejection | None:
        if not workers:
            return self._rejections.get((active.round, queue))
        reasons = [describe_mismatch(active, worker.store, worker.store_url, worker.format) for worker in workers]
        compatible = [worker for worker, reason in zip(workers, reasons, strict=True) if reason is None]
        if not compatible:
            return _Rejection(f"each of the autoscaler's workers {reasons[0]}", is_whole_run=True)
        missing = min((worker.lacks.get(queue, []) for worker in compatible), key=len)
        reason = f"the autoscaler's workers lack {', '.join(missing)}; add it and resume the run"
        return _Rejection(reason, is_whole_run=False) if missing else None
