"""Matching workers to runs, and describing why none matches."""

import os

from evalfleet.records.base import FORMAT
from evalfleet.runs.lookup import get_store_id
from evalfleet.store import Store
from evalfleet.workers.fleet.records import ActiveRun, WorkerInfo

_foreign_store_ids: set[str] = set()


def describe_mismatch(active: ActiveRun, store: str, store_url: str, record_format: int = FORMAT) -> str | None:
    """Return why a worker with this `store` and `record_format` cannot serve `active`, or None."""
    if active.format != record_format:
        return f"uses record format {record_format}, and the run format {active.format}; install the same version"
    if active.store != store:
        return f"uses the store {store_url}, which is not the run's ({active.store_url}); give both the same --store"
    return None


def exit_if_store_replaced(store: Store, known_id: str, expected_id: str) -> None:
    """Exit if `store` was emptied and now has `expected_id`, so that the restarted process reads the new id."""
    if known_id != expected_id and expected_id not in _foreign_store_ids:
        if get_store_id(store) == expected_id:
            os._exit(0)
        _foreign_store_ids.add(expected_id)


def describe_blockers(active: ActiveRun, workers: list[WorkerInfo], queues: list[str]) -> list[str]:
    """Describe what prevents `workers` from serving `queues` of the run `active`."""
    live = [worker for worker in workers if not worker.draining]
    if not live:
        return ["no worker is running; start one with `evalfleet worker`, on the same --broker and --store"]
    mismatches = {
        worker.name: describe_mismatch(active, worker.store, worker.store_url, worker.format) for worker in live
    }
    compatible = [worker for worker in live if not mismatches[worker.name]]
    if not compatible:
        return [f"no worker can take this run: {name} {reason}" for name, reason in list(mismatches.items())[:3]]
    healthy = [worker for worker in compatible if not worker.problem]
    if not healthy:
        return describe_excluded_workers(active, compatible)
    messages = set()
    for queue in queues:
        if missing := min((worker.lacks.get(queue, []) for worker in healthy), key=len):
            messages.add(f"no worker has {', '.join(missing)}, which some trials need")
            messages.update(describe_excluded_workers(active, compatible))
    return sorted(messages)


def describe_excluded_workers(active: ActiveRun, workers: list[WorkerInfo]) -> list[str]:
    """Name each worker of the run's store that its disk, store access or environment excludes, with the reason."""
    messages = []
    for worker in workers:
        if describe_mismatch(active, worker.store, worker.store_url, worker.format):
            continue
        if worker.problem:
            messages.append(f"worker {worker.name} takes no jobs: {worker.problem}")
        if active.run in worker.spooled_runs:
            messages.append(f"worker {worker.name} keeps finished work in {worker.spool_directory}/{active.run}")
        differences = {difference for queue in active.queues for difference in worker.differences.get(queue, [])}
        messages += (f"worker {worker.name} is left out: it {difference}" for difference in sorted(differences))
    return messages
