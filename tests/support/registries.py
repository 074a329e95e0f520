"""Registering runs and workers directly in a real Redis, and waiting for real workers to register."""

import secrets

from evalfleet.records.results import OutcomeCounts
from evalfleet.workers.fleet.records import ActiveRun, WorkerInfo
from evalfleet.workers.runtime.workload import Backlog, JobResult
from tests.support.servers import wait_until


def add_run(registry, *sizes, run="r", is_io_bound=False):
    """Register a run with one queue for each of `sizes`, named `<run>-0`, `<run>-1` and so on."""
    jobs = iter(range(sum(sizes)))
    queues = {f"{run}-{index}": [next(jobs) for _ in range(size)] for index, size in enumerate(sizes)}
    requirements = {queue: [] for queue in queues}
    active = ActiveRun(
        run=run, round=secrets.token_hex(3), store="s", store_url="/s", light=is_io_bound, queues=requirements
    )
    registry.register_run(active, Backlog([]), queues)
    return active


def register_workers(registry, *names, **fields):
    for name in names:
        info = WorkerInfo(name=name, **{"store": "s", "store_url": "/s", "sandbox": "bubblewrap", "slots": 1} | fields)
        registry.register_worker(info)
        registry.redis.persist(f"ef:worker:{name}")


def claim_job(registry, worker, job, run="r"):
    """Dequeue and claim `job`. Return 0 if `worker` acquired the lease."""
    registry.redis.lrem(f"ef:{run}:todo:{run}-0", 1, job)
    return registry.claim_job(run, job, f"{worker} token")


def wait_for_workers(registry, count=1, draining=False):
    """Wait for heartbeats, which follow a worker's `is ready` log line."""
    wait_until(lambda: [worker.draining for worker in registry.list_workers()] == [draining] * count)


def finish_jobs(registry, jobs, run="r"):
    for job in jobs:
        registry.finish_job(run, job, "", JobResult(OutcomeCounts(passed=1)))
