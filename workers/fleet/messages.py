"""The Celery app, and the messages of a run: a chord with its jobs as header and its summary as body."""

import hashlib
import secrets
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from celery import Celery
from celery.app.utils import Settings
from celery.loaders.app import AppLoader
from kombu.exceptions import OperationalError

from evalfleet.records.base import FORMAT
from evalfleet.records.plan import Plan
from evalfleet.retry import RetryPolicy, call_with_retry
from evalfleet.runs.lookup import get_store_id
from evalfleet.store import Store
from evalfleet.workers.fleet.broker import is_transient_error
from evalfleet.workers.fleet.records import ActiveRun
from evalfleet.workers.fleet.registry import REDIS_ERRORS, JobRegistry
from evalfleet.workers.jobs import get_job_requirements
from evalfleet.workers.runtime.workload import Backlog, get_halt_reason

JOB_TASK, SUMMARY_TASK = "evalfleet.job", "evalfleet.summarise"
BROKER_ERRORS = (*REDIS_ERRORS, OperationalError)
_RESULT_TTL_SECONDS = 7 * 86400
_ENQUEUE_RETRY = RetryPolicy(timeout=60, max_delay=0.5)


def get_summary_queue(store: str) -> str:
    return f"ef:q:{store}:format-{FORMAT}"


class _IsolatedSettings(Settings):  # type: ignore[misc]
    """Celery's own properties prefer CELERY_BROKER_URL and similar variables to the configured URL."""

    broker_url = broker_read_url = broker_write_url = result_backend = property(lambda self: self["broker_url"])


class _IsolatedLoader(AppLoader):  # type: ignore[misc]
    def read_configuration(self, env: str = "") -> dict[str, Any]:
        """Ignore CELERY_CONFIG_MODULE."""
        return {}


def create_app(url: str) -> Any:
    """Build an app that ignores Celery's environment variables. They stay set, since a task may need them."""
    socket_options = {"socket_timeout": 10, "socket_connect_timeout": 4, "socket_keepalive": True}
    # `loader` overrides CELERY_LOADER, and the default `fixups` would load DJANGO_SETTINGS_MODULE.
    app = Celery("evalfleet", broker=url, backend=url, loader=_IsolatedLoader, fixups=[], set_as_current=True)
    app.conf.update(
        accept_content=["json"],
        broker_transport_options={**socket_options, "priority_steps": [0, 1], "sep": "#", "polling_interval": 0.25},
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_channel_error_retry=True,
        redis_socket_timeout=10,
        redis_socket_connect_timeout=4,
        result_expires=_RESULT_TTL_SECONDS,
        result_chord_expires=_RESULT_TTL_SECONDS,
        task_ignore_result=True,
        task_publish_retry=False,
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
    )
    settings = _IsolatedSettings({})
    settings.swap_with(app.conf)
    app.conf = settings
    return app


class MessagePublisher:
    def __init__(self, registry: JobRegistry) -> None:
        self.registry, self.app = registry, create_app(registry.url)

    def enqueue_run(self, store: Store, plan: Plan, backlog: Backlog) -> ActiveRun:
        """Register `backlog`, retrying through a short outage. Any worker can then finish the run."""
        by_requirements = defaultdict(list)
        for job in backlog.jobs:
            by_requirements[get_job_requirements(plan, job)].append(job)
        names = {
            key: f"ef:q:{plan.run}:{hashlib.sha256(repr(key).encode()).hexdigest()[:8]}" for key in by_requirements
        }
        active = ActiveRun(
            run=plan.run,
            round=f"{plan.run}.{secrets.token_hex(3)}",
            store=get_store_id(store),
            store_url=store.url,
            light=plan.rows is not None,
            queues={name: list(requirements) for requirements, name in names.items()},
        )
        queues = {names[requirements]: jobs for requirements, jobs in by_requirements.items()}

        def register_round() -> None:
            self.app.backend.set_chord_size(active.round, len(backlog.jobs))
            self.registry.register_run(active, backlog, queues, get_halt_reason(plan, backlog.counts))

        call_with_retry(register_round, _ENQUEUE_RETRY, retry_on=is_transient_error)
        with suppress(*BROKER_ERRORS):  # an optimization: workers also refill the queues
            self.refill_queues(active)
        return active

    def refill_queues(self, active: ActiveRun) -> None:
        for queue in active.queues:
            self.publish_jobs(active, queue, self.registry.pop_unpublished_jobs(active.run, queue))

    def publish_jobs(self, active: ActiveRun, queue: str, jobs: Iterable[int], *, urgent: bool = False) -> None:
        # chord() would subscribe to each member's result, and cannot add a message to a running chord.
        body = self._build_summary_signature(active)
        with self.app.producer_or_acquire() as producer, producer.batch():
            for job in jobs:
                self.app.send_task(
                    JOB_TASK,
                    (active.run, job),
                    task_id=f"{active.round}.{job}",
                    group_id=active.round,
                    group_index=job,
                    chord=body,
                    priority=0 if urgent else 1,
                    producer=producer,
                    **_build_route(queue),
                )

    def publish_summary(self, active: ActiveRun) -> None:
        self._build_summary_signature(active).delay()

    def _build_summary_signature(self, active: ActiveRun) -> Any:
        return self.app.signature(
            SUMMARY_TASK, (active.run,), immutable=True, **_build_route(get_summary_queue(active.store))
        )

    def unregister_run(self, active: ActiveRun) -> None:
        self.registry.unregister_run(active)
        self.delete_chord(active)

    def delete_chord(self, active: ActiveRun) -> None:
        self.registry.redis.delete(
            *(self.app.backend.get_key_for_group(active.round, f".{suffix}") for suffix in "jtsd")
        )


def _build_route(queue: str) -> dict[str, Any]:
    """Publish directly to the list `queue`, with no exchange to declare, look up or delete."""
    return {"queue": queue, "declare": [], "ignore_result": True}
