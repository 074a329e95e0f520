"""The state of runs and workers in Redis, which the store can rebuild. registry.lua lists the keys."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from importlib.resources import files
from itertools import batched
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from evalfleet.errors import UsageError
from evalfleet.records.results import OUTCOME_ADAPTER, Outcome, OutcomeCounts
from evalfleet.settings import Settings, load_settings
from evalfleet.workers.fleet.broker import check_broker, normalize_broker_url
from evalfleet.workers.fleet.records import ActiveRun, WorkerInfo
from evalfleet.workers.runtime.workload import Backlog, JobResult

SUMMARY_JOB = -1
"""The job that aggregates a run."""
LEASE_SECONDS = load_settings(Settings).lease
LEASE_MS = int(LEASE_SECONDS * 1000)
NOT_CLAIMABLE, WORKER_RETIRED = -1, -2
# A worker survives any of these. Before retrying one, call `describe_permanent_error`.
REDIS_ERRORS = (redis.RedisError,)

# Messages are published a window at a time, so that Redis holds little however large the run.
_PUBLISH_WINDOW = 1000
_BATCH_SIZE = 5000
_REPUBLISH_DELAY_MS = LEASE_MS // 2
_RETIREMENT_MS = 600_000


def _encode_outcome(outcome: Outcome) -> bytes:
    return OUTCOME_ADAPTER.dump_json(outcome, exclude_defaults=True)


class JobRegistry:
    def __init__(self, url: str, *, check: bool = True) -> None:
        """Raise `InputError` if Redis is unreachable, and its subclass `BrokerUnusableError` for a permanent error."""
        self.url = url = normalize_broker_url(url)
        try:
            self.redis: Any = redis.Redis.from_url(
                url,
                decode_responses=True,
                socket_timeout=4,
                socket_connect_timeout=4,
                socket_keepalive=True,
                retry=Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,)),
            )
            if check:
                self.check_usable()
        except (redis.RedisError, ValueError, TypeError) as error:
            raise UsageError(f"cannot use the broker {url}: {error} Check --broker or EVALFLEET_BROKER.") from None
        self._script = self.redis.register_script((files(__package__) / "registry.lua").read_text())

    def __reduce__(self) -> tuple[Any, ...]:
        """Skip the check when unpickling, so that a child process can start during an outage."""
        return partial(JobRegistry, check=False), (self.url,)

    def check_usable(self) -> None:
        check_broker(self.redis, self.url)

    def get_server_info(self) -> dict[str, Any]:
        """Return the reply to INFO, or {} if the server denies it, as the ACL `-@dangerous` does."""
        try:
            return dict(self.redis.info())
        except redis.ResponseError:
            return {}

    def _run_script(self, operation: str, run: str, *arguments: str | bytes | int) -> Any:
        return self._script(args=[operation, run, *arguments])

    def register_run(
        self, active: ActiveRun, backlog: Backlog, queues: dict[str, list[int]], halt_reason: str | None = None
    ) -> None:
        """Start a round. Leases are kept, so a running job is not started again."""
        prefix = f"ef:{active.run}"
        with self.redis.pipeline(transaction=False) as pipeline:
            pipeline.hdel("ef:runs", active.run)
            pipeline.delete(*(f"{prefix}:{name}" for name in ("state", "tally", "open", "deaths", "outcomes")))
            for queue, jobs in queues.items():
                pipeline.delete(queue, f"{queue}#1", f"{prefix}:todo:{queue}")
                for batch in batched(jobs, _BATCH_SIZE, strict=False):
                    pipeline.hset(f"{prefix}:open", mapping=dict.fromkeys(batch, queue))
                    pipeline.rpush(f"{prefix}:todo:{queue}", *batch)
                    pipeline.execute()
            for outcomes in batched(map(_encode_outcome, backlog.outcomes), _BATCH_SIZE, strict=False):
                pipeline.rpush(f"{prefix}:outcomes", *outcomes)
                pipeline.execute()
            pipeline.hset(f"{prefix}:tally", mapping=backlog.counts.model_dump())
            pipeline.hset(
                f"{prefix}:state", mapping={"round": active.round} | ({"halt": halt_reason} if halt_reason else {})
            )
            pipeline.hset("ef:runs", active.run, active.model_dump_json())
            pipeline.execute()

    def unregister_run(self, active: ActiveRun) -> None:
        self._run_script("close", active.run, active.round, *active.queues)

    def list_runs(self) -> list[ActiveRun]:
        return sorted(map(ActiveRun.model_validate_json, self.redis.hvals("ef:runs")), key=lambda a: a.run)

    def get_active_run(self, run: str) -> ActiveRun | None:
        stored = self.redis.hget("ef:runs", run)
        return ActiveRun.model_validate_json(stored) if stored else None

    def claim_job(self, run: str, job: int, token: str) -> int:
        """Acquire the lease. Return the job's lease expiration count, or `NOT_CLAIMABLE` or `WORKER_RETIRED`."""
        return int(self._run_script("claim", run, job, token, LEASE_MS, token.rpartition(" ")[0]))

    def get_expiration_count(self, run: str, job: int) -> int:
        return int(self.redis.hget(f"ef:{run}:deaths", job) or 0)

    def renew_lease(self, run: str, job: int, token: str) -> bool:
        return bool(self._run_script("renew", run, job, token, LEASE_MS))

    def release_job(self, run: str, job: int, token: str) -> str | None:
        """Release the lease. Return the job's queue if the job now needs a message."""
        return self._run_script("release", run, job, token) or None

    def finish_job(self, run: str, job: int, token: str, result: JobResult) -> OutcomeCounts | None:
        """Count `result` and return the run's new counts, or None if `job` was already counted."""
        counts = result.counts.model_dump_json(exclude_defaults=True)
        fields = self._run_script("finish", run, job, token, counts, *map(_encode_outcome, result.outcomes))
        return OutcomeCounts.model_validate(dict(zip(fields[::2], fields[1::2], strict=True))) if fields else None

    def expire_leases(self, run: str) -> dict[str, list[int]]:
        """Remove expired leases, and return their jobs by queue."""
        expired, by_queue = self._run_script("expire", run), defaultdict(list)
        for job, queue in zip(expired[::2], expired[1::2], strict=True):
            by_queue[queue].append(int(job))
        return by_queue

    def pop_unpublished_jobs(self, run: str, queue: str) -> list[int]:
        return [int(job) for job in self._run_script("feed", run, queue, _PUBLISH_WINDOW, _REPUBLISH_DELAY_MS)]

    def claim_summary_publication(self, run: str) -> bool:
        return bool(self._run_script("summary_due", run, _REPUBLISH_DELAY_MS))

    def halt_run(self, run: str, reason: str, *, cancel: bool = False) -> None:
        """Start no more jobs. With `cancel`, stop the running ones too."""
        if self.get_active_run(run):
            self.redis.hset(f"ef:{run}:state", mapping={"halt": reason} | ({"cancelled": "1"} if cancel else {}))

    def get_halt_state(self, run: str) -> tuple[str, bool]:
        """Return the halt reason (empty if there is none), and whether the run was cancelled."""
        reason, cancelled = self.redis.hmget(f"ef:{run}:state", ["halt", "cancelled"])
        return reason or "", bool(cancelled)

    def get_counts(self, run: str) -> OutcomeCounts:
        return OutcomeCounts.model_validate(self.redis.hgetall(f"ef:{run}:tally"))

    def iter_outcomes(self, run: str, start_index: int = 0) -> Iterator[Outcome]:
        key = f"ef:{run}:outcomes"
        for start in range(start_index, self.redis.llen(key), _BATCH_SIZE):
            yield from map(OUTCOME_ADAPTER.validate_json, self.redis.lrange(key, start, start + _BATCH_SIZE - 1))

    def count_unfinished_jobs(self, run: str) -> int:
        """Count the jobs that are queued, running or lost."""
        return int(self.redis.hlen(f"ef:{run}:open"))

    def count_queued_jobs(self, run: str, queue: str) -> int:
        return sum(int(self.redis.llen(name)) for name in (queue, f"{queue}#1", f"ef:{run}:todo:{queue}"))

    def get_lease_holders(self, run: str) -> dict[int, str]:
        """Return the worker of each running job."""
        tokens = self.redis.hgetall(f"ef:{run}:holders")
        return {int(job): token.rpartition(" ")[0] for job, token in tokens.items()}

    def claim_periodic_task(self, task: str, seconds: float) -> bool:
        """Return True for one caller every `seconds`, so that `task` costs the same on a fleet of any size."""
        return bool(self.redis.set(f"ef:turn:{task}", 1, nx=True, px=int(seconds * 1000)))

    def register_worker(self, worker: WorkerInfo) -> None:
        with self.redis.pipeline() as pipeline:
            pipeline.set(f"ef:worker:{worker.name}", worker.model_dump_json(), px=LEASE_MS)
            pipeline.sadd("ef:workers", worker.name)
            pipeline.execute()

    def unregister_worker(self, name: str) -> None:
        self.redis.delete(f"ef:worker:{name}")

    def list_workers(self) -> list[WorkerInfo]:
        names = sorted(self.redis.smembers("ef:workers"))
        stored = self.redis.mget([f"ef:worker:{name}" for name in names]) if names else []
        if expired := [name for name, info in zip(names, stored, strict=True) if not info]:
            self.redis.srem("ef:workers", *expired)
        return [WorkerInfo.model_validate_json(info) for info in stored if info]

    def retire_worker(self, worker: str) -> bool:
        """If `worker` is idle, block its claims for ten minutes so that it can be removed, and return True."""
        return bool(self._run_script("retire", "", worker, _RETIREMENT_MS))

    def set_scaling_notes(self, general: str, by_run: dict[str, str]) -> None:
        """Publish the autoscaler's reasons for having no worker. They expire after a few of its iterations."""
        notes = by_run | {"*": general}
        self.redis.pipeline().delete("ef:scaling").hset("ef:scaling", mapping=notes).expire("ef:scaling", 30).execute()

    def get_scaling_note(self, run: str) -> str | None:
        return next(filter(None, self.redis.hmget("ef:scaling", [run, "*"])), None)

    def is_retired(self, worker: str) -> bool:
        return bool(self.redis.exists(f"ef:retired:{worker}"))
