import os
import signal
from typing import Annotated, Literal

from typer import Option

from evalfleet.errors import UsageError
from evalfleet.producer.cli import flags
from evalfleet.producer.cli.output import configure_service_logging
lazy from evalfleet.producer.autoscale.aws import AutoScalingGroup
lazy from evalfleet.producer.autoscale.local import LocalWorkers
lazy from evalfleet.producer.autoscale.metrics import serve_metrics
lazy from evalfleet.producer.autoscale.scaler import Scaler, ScalingPolicy
lazy from evalfleet.producer.autoscale.service import run_autoscaler
lazy from evalfleet.producer.planning.arguments import parse_timeout
lazy from evalfleet.workers.fleet.registry import JobRegistry

DriverName = Literal["local", "aws", "none"]
# The poll interval and the default --idle, in seconds. A VM takes minutes to replace, and AWS rate-limits calls.
_INTERVALS = {"local": (0.5, 30), "aws": (10, 300), "none": (2, 300)}


def main(
    broker: flags.RequiredBroker,
    driver: Annotated[
        DriverName | None, Option(help="What runs the workers; `none` only serves metrics. [default: local]")
    ] = None,
    group: Annotated[str | None, Option(metavar="NAME", help="An Auto Scaling group. Implies --driver aws.")] = None,
    minimum: Annotated[int, Option("--min", min=0, metavar="N", help="Workers to keep even with no work.")] = 0,
    maximum: Annotated[
        int | None,
        Option("--max", min=1, metavar="N", help="The maximum workers. [default: the group's limit, or a slot a CPU]"),
    ] = None,
    slots: Annotated[int, Option(min=1, max=256, metavar="N", help="Each worker's --slots.")] = 1,
    idle: Annotated[
        str | None, Option(metavar="TIME", help="How long an idle worker is kept. [default: 30s; on AWS 5m]")
    ] = None,
    metrics_port: Annotated[
        int | None, Option(min=1, max=65535, metavar="PORT", help="Serve Prometheus metrics at /metrics.")
    ] = None,
    metrics_host: Annotated[str, Option(metavar="ADDRESS", help="Where metrics are served.")] = "127.0.0.1",
    sandbox_ack: flags.SandboxAck = False,
    store: flags.StoreUrl = flags.DEFAULT_STORE,
) -> None:
    """Keep as many workers as the unfinished jobs need. A busy worker is never removed.

    \b
    Examples:
      evalfleet autoscale --max 4 --broker redis://localhost
      evalfleet autoscale --group evals-workers --slots 4 --broker redis://host
      evalfleet autoscale --driver none --metrics-port 9464 --broker redis://host
    """

    driver = driver or ("aws" if group else "local")
    if (driver == "aws") != bool(group):
        raise UsageError("--group names the Auto Scaling group of --driver aws; give both, or --group alone")
    if driver == "none" and metrics_port is None:
        raise UsageError("--driver none only serves metrics; give --metrics-port")
    if maximum is not None and minimum > maximum:
        raise UsageError(f"--min {minimum} is more than --max {maximum}")
    interval, default_idle_seconds = _INTERVALS[driver]
    idle_seconds = parse_timeout("--idle", idle, default_idle_seconds)
    configure_service_logging()
    registry, local, cloud = JobRegistry(broker), None, None
    if group:
        cloud = AutoScalingGroup(group)
        cloud.check_limits(minimum, maximum)
    elif driver == "local":
        local = LocalWorkers(broker, store, slots, sandbox_ack)
        maximum = maximum or max(minimum, (os.cpu_count() or 1) // slots, 1)
    scaler = Scaler(registry, cloud or local, ScalingPolicy(minimum, maximum, slots, idle_seconds))
    if metrics_port:
        serve_metrics(scaler, metrics_host, metrics_port)
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    run_autoscaler(scaler, interval, local, lambda: len(signals))
