from typer import Exit

from evalfleet.producer.cli import flags
from evalfleet.producer.cli.output import print_json
lazy from evalfleet.producer.cli.checks import run_checks
lazy from evalfleet.producer.cli.terminal import print_blocks
lazy from evalfleet.reports.analysis.gate import EXIT_INCOMPLETE
lazy from evalfleet.reports.formats.document import Table


def main(store: flags.StoreUrl = flags.DEFAULT_STORE, broker: flags.Broker = None, as_json: flags.Json = False) -> None:
    """Check the sandbox, the store, the broker and the agents. Exits 3 if one is broken.

    \b
    Example:
      evalfleet doctor --broker redis://host --store s3://bucket/evals
    """

    results = run_checks(store, broker)
    if as_json:
        print_json({"checks": [result._asdict() for result in results]})
    else:
        print_blocks([Table(["Check", "Status", "Detail"], [list(result) for result in results])])
    raise Exit(EXIT_INCOMPLETE if any(result.status == "broken" for result in results) else 0)
