from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from evalfleet.errors import CorruptDataError
from evalfleet.producer.cli import flags
from evalfleet.producer.cli.output import print_json, print_status, print_warning
lazy from evalfleet.producer.api.run import load_run
lazy from evalfleet.producer.cli.counter import display_counter
lazy from evalfleet.runs.lookup import load_progress


def main(
    run: flags.RunName,
    directory: Annotated[Path, Argument(metavar="DIR", help="A new or empty directory.")],
    trial: Annotated[
        list[str] | None,
        Option(metavar="IDS", help="Only these trials, comma-separated: ids, their prefixes or globs, or task names."),
    ] = None,
    store: flags.StoreUrl = flags.DEFAULT_STORE,
    broker: flags.UnusedBroker = None,
    as_json: flags.Json = False,
) -> None:
    """Write a run as plain files: its reports, and each trial's workspace, logs and grade.

    \b
    Examples:
      evalfleet pull latest out
      evalfleet pull latest out --trial fix-parser.claude.2
    """
    loaded = load_run(run, store=store, broker="")
    with display_counter("trials pulled") as on_progress:
        loaded.pull(directory, trial=trial, on_progress=on_progress)
    print_status(f"Run {loaded.id} is in {directory}")
    with suppress(CorruptDataError):
        if not (progress := load_progress(loaded.store, loaded.id)) or progress.state == "running":
            print_warning("it has not ended, so its reports are missing or outdated; `evalfleet report` is current")
    if as_json:
        print_json({"run": loaded.id, "folder": directory})
