"""Prometheus metrics of the autoscaler's latest snapshot."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.registry import Collector

from evalfleet.errors import UsageError
from evalfleet.producer.autoscale.scaler import Scaler, ScalerSnapshot


class _SnapshotCollector(Collector):
    def __init__(self, scaler: Scaler) -> None:
        self._scaler = scaler

    def collect(self) -> Iterator[Gauge]:
        snapshot = self._scaler.snapshot
        yield Gauge("evalfleet_up", "1 if the last poll of Redis and the driver succeeded.", snapshot is not None)
        # During an outage the other gauges are omitted: a zero would make an external autoscaler remove busy workers.
        if snapshot:
            yield from _iter_gauges(snapshot)


def _iter_gauges(snapshot: ScalerSnapshot) -> Iterator[Gauge]:
    runs, workers = snapshot.fleet.runs, snapshot.fleet.workers
    silent = set(snapshot.members).difference(worker.name for worker in workers)
    yield Gauge("evalfleet_workers_wanted", "Target number of workers, within --min and --max.", snapshot.target)
    yield Gauge("evalfleet_workers", "Live workers.", len(workers))
    yield Gauge("evalfleet_workers_silent", "Group members that have no live worker.", len(silent))
    slot_count = sum(worker.slots for worker in workers if not worker.draining)
    yield Gauge("evalfleet_slots", "Slots of live workers that are not draining.", slot_count)
    yield Gauge("evalfleet_runs", "Runs that have no summary yet.", len(runs))
    yield Gauge("evalfleet_jobs_unfinished", "Queued, running or lost jobs.", sum(run.unfinished_count for run in runs))
    yield Gauge("evalfleet_jobs_running", "Jobs leased by a worker.", sum(run.running_count for run in runs))

    busy = Gauge("evalfleet_worker_busy", "1 if the worker holds a job.", labels=["worker"])
    holders = snapshot.fleet.busy_workers
    for worker in workers:
        busy.add_metric([worker.name], worker.name in holders)
    trials = Gauge("evalfleet_run_trials", "A run's finished trials.", labels=["run", "status"])
    cost = Gauge("evalfleet_run_cost_usd", "Cost of a run's priced trials.", labels=["run"])
    for run in runs:
        for status, count in ("pass", run.counts.passed), ("fail", run.counts.failed), ("error", run.counts.errors):
            trials.add_metric([run.active.run, status], count)
        cost.add_metric([run.active.run], run.counts.cost)
    yield from (busy, trials, cost)


def serve_metrics(scaler: Scaler, host: str, port: int) -> None:
    registry = CollectorRegistry()
    registry.register(_SnapshotCollector(scaler))
    try:
        start_http_server(port, host, registry)
    except OSError as error:
        raise UsageError(f"cannot serve metrics on {host}, port {port}: {error.strerror}") from None
