from functools import partial
from typing import Annotated

from typer import Argument

from evalfleet.producer.cli import completion, flags
from evalfleet.producer.cli.removal import Yes, confirm_removal, format_size, report_removal
from evalfleet.text import pluralize
lazy from evalfleet.producer.api.cleanup import delete_runs


def main(
    runs: Annotated[
        list[str],
        Argument(
            metavar="RUN...",
            help="Each a run's id, a unique prefix of it, or `latest`.",
            autocompletion=completion.complete_run,
        ),
    ],
    yes: Yes = False,
    store: flags.StoreUrl = flags.DEFAULT_STORE,
    broker: flags.UnusedBroker = None,
    as_json: flags.Json = False,
) -> None:
    """Delete runs. The files that a regrade or a baseline gate still needs are kept.

    \b
    Example:
      evalfleet delete 20270102-1310 20270102-1355
    """
    removal = delete_runs(runs, confirm=partial(confirm_removal, yes=yes, as_json=as_json), store=store)
    summary = f"Deleted {pluralize(len(removal.runs), 'run')} and freed {format_size(removal.size)}."
    report_removal(removal, f"{summary} `evalfleet gc` removes the blobs that no run needs now.", as_json=as_json)
