from functools import partial
from typing import Annotated

from typer import Option

from evalfleet.producer.cli import flags
from evalfleet.producer.cli.removal import Yes, confirm_removal, format_size, report_removal
from evalfleet.text import pluralize
lazy from evalfleet.producer.api.cleanup import collect_garbage


def main(
    yes: Yes = False,
    min_age: Annotated[str, Option(metavar="TIME", help="Keep blobs that are newer than this. 0 is safe.")] = "24h",
    store: flags.StoreUrl = flags.DEFAULT_STORE,
    broker: flags.UnusedBroker = None,
    as_json: flags.Json = False,
) -> None:
    """Remove the blobs, and the files of deleted runs, that no run refers to. Safe while runs are in progress.

    \b
    Examples:
      evalfleet gc
      evalfleet gc --yes --min-age 7d
    """
    removal = collect_garbage(min_age=min_age, confirm=partial(confirm_removal, yes=yes, as_json=as_json), store=store)
    runs = f" and the files of {pluralize(len(removal.runs), 'deleted run')}" if removal.runs else ""
    summary = f"Removed {pluralize(len(removal.blobs), 'blob')}{runs}, which freed {format_size(removal.size)}."
    if removal.is_empty:
        summary = f"Nothing to remove: every blob is in use, or newer than --min-age {min_age}."
    report_removal(removal, summary, as_json=as_json)
