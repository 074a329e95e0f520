from typing import Annotated

from typer import Option

from evalfleet.producer.cli import flags
from evalfleet.producer.cli.output import print_json, print_status
lazy from evalfleet.producer.cli.terminal import print_blocks
lazy from evalfleet.reports.views.run_list import build_run_list, read_newest_cards
lazy from evalfleet.runs.lookup import list_run_ids
lazy from evalfleet.store import open_store


def main(
    last: Annotated[int | None, Option(min=1, metavar="N", help="Only the newest N.")] = None,
    store: flags.StoreUrl = flags.DEFAULT_STORE,
    broker: flags.UnusedBroker = None,
    as_json: flags.Json = False,
) -> None:
    """List the runs in a store, newest first.

    \b
    Examples:
      evalfleet runs --last 10
      evalfleet runs --store s3://bucket/evals --json
    """

    opened_store = open_store(store)
    ids = list_run_ids(opened_store)
    cards = read_newest_cards(opened_store, ids, last or len(ids))[:last]
    if as_json:
        print_json([card.model_dump(mode="json") for card in cards])
    elif cards:
        print_blocks(build_run_list(cards))
    else:
        print_status(f"{opened_store.url} holds no runs. Start one with `evalfleet run`, or give another --store.")
