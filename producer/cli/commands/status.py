from typing import Annotated

from typer import Option

from evalfleet.producer.cli import flags
from evalfleet.producer.cli.output import print_json, print_warning
lazy from evalfleet.durations import format_duration
lazy from evalfleet.producer.api.debugging import list_running_trials
lazy from evalfleet.producer.api.run import load_run
lazy from evalfleet.producer.cli.conclusion import report_and_exit
lazy from evalfleet.producer.cli.progress import display_progress, format_progress
lazy from evalfleet.records.base import get_utc_now

_MAX_LISTED_TRIALS = 50


def main(
    run: flags.RunName,
    wait: Annotated[bool, Option("--wait", help="Wait for the end, then report and exit as `run` does.")] = False,
    store: flags.StoreUrl = flags.DEFAULT_STORE,
    broker: flags.Broker = None,
    as_json: flags.Json = False,
) -> None:
    """Show a run's progress, cost so far, time left and running trials.

    \b
    Examples:
      evalfleet status latest
      evalfleet status latest --wait --store s3://bucket/evals
    """
    loaded = load_run(run, store=store, broker=broker)
    if wait:
        with display_progress() as on_progress:
            loaded.wait(on_progress)
        report_and_exit(loaded, as_json)
    status = loaded.get_status()
    running = list_running_trials(loaded) if status.state == "running" else []
    for warning in status.warnings:
        print_warning(warning)
    if as_json:
        document = {name: value for name, value in vars(status).items() if name not in ("kind", "unpriced")}
        document["running"] = [{"trial": item.trial, "started": item.started.isoformat()} for item in running]
        print_json(document | {"cost": None if status.unpriced else status.cost})
    else:
        print(f"Run {status.run} is {status.state}. {format_progress(status)}")
        for item in running[:_MAX_LISTED_TRIALS]:
            seconds = max(0, round((get_utc_now() - item.started).total_seconds()))
            print(f"  {item.trial}  running for {format_duration(seconds)}")
        if len(running) > _MAX_LISTED_TRIALS:
            print(f"  and {len(running) - _MAX_LISTED_TRIALS:,} more; --json lists all")
