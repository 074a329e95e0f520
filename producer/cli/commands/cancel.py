from typing import Any

from evalfleet.producer.api.requests import CancelRequest
from evalfleet.producer.cli.flags import accept_flags
lazy from evalfleet.producer.api.operations import cancel_run
lazy from evalfleet.producer.cli.terminal import print_blocks
lazy from evalfleet.reports.views.run_report import build_summary_report


@accept_flags(CancelRequest)
def main(as_json: bool, **options: Any) -> None:
    """Stop a run's queued and running trials. Finished trials are kept and reported.

    \b
    Example:
      evalfleet cancel latest
    """
    results = cancel_run(**options).results
    if as_json:
        print(results.model_dump_json())
    else:
        print_blocks(build_summary_report(results))
