import errno
import json
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from evalfleet.errors import UsageError
from evalfleet.producer.cli import flags
from evalfleet.producer.cli.output import print_json, print_status
lazy from evalfleet.producer.planning.arguments import split_names
lazy from evalfleet.reports.dashboard.documents import DocumentSource
lazy from evalfleet.reports.dashboard.export import export_site
lazy from evalfleet.reports.dashboard.server import DashboardServer, parse_hostname
lazy from evalfleet.runs.lookup import list_run_ids
lazy from evalfleet.store import open_store
lazy from evalfleet.text import pluralize
lazy from evalfleet.workers.aggregate import compute_results

_DEFAULT_PORT = 7878


def main(
    port: Annotated[
        int | None,
        Option(min=0, max=65535, metavar="N", help=f"[default: {_DEFAULT_PORT}, or any free one if it is taken]"),
    ] = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen. There is no login.")] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None,
        Option(envvar="EVALFLEET_ALLOW_HOST", metavar="NAME", help="Also answer to this name, besides localhost."),
    ] = None,
    export: Annotated[Path | None, Option(metavar="DIR", help="Write a static site there, and exit.")] = None,
    store: flags.StoreUrl = flags.DEFAULT_STORE,
    broker: flags.UnusedBroker = None,
    as_json: flags.Json = False,
) -> None:
    """Browse runs, trials, transcripts and comparisons in a web browser.

    \b
    Examples:
      evalfleet view
      evalfleet view --store s3://bucket/evals --port 8000
      evalfleet view --export site
    """

    # In a browser, reporting an outage is better than retrying for minutes.
    opened_store = open_store(store) if export else open_store(store, retry_timeout=5)
    run_count = len(list_run_ids(opened_store))
    if export:
        if not run_count:
            raise UsageError(f"{opened_store.url} holds no runs; check --store")
        if export.resolve().is_relative_to(f"{opened_store.url}/runs"):
            raise UsageError(f"{export} is among the store's runs; give another directory")
        count = export_site(opened_store, compute_results, export, print_status)
        print_status(f"Exported {pluralize(count, 'run')}. Open {export / 'index.html'}")
        if as_json:
            print_json({"folder": export, "runs": count})
        return
    with _create_server(DocumentSource(opened_store, compute_results), host, port, split_names(allow_host)) as server:
        print(json.dumps({"url": server.url}) if as_json else f"The dashboard is at {server.url}", flush=True)
        print_status(f"It reads {opened_store.url}, which holds {pluralize(run_count, 'run')}. Ctrl-C stops it.")
        if not server.is_loopback:
            print_status(f"warning: anyone who can reach {host} on that port can read every run.")
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # a container's process 1 ignores it by default
        with suppress(KeyboardInterrupt):
            server.serve_forever()


def _create_server(documents: DocumentSource, host: str, port: int | None, allowed: list[str]) -> DashboardServer:

    names = [parse_hostname(name) if "/" not in name and "*" not in name else None for name in allowed]
    if None in names:
        raise UsageError(f"--allow-host {allowed[names.index(None)]}: give one host's name, such as evals.example.com")
    try:
        return DashboardServer(documents, host, _DEFAULT_PORT if port is None else port, filter(None, names))
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return _create_server(documents, host, 0, allowed)
        raise UsageError(f"cannot listen on {host}, port {port or _DEFAULT_PORT}: {error.strerror}") from None
