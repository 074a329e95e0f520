from typing import Any

from evalfleet.producer.api.requests import ResumeRequest
from evalfleet.producer.cli.flags import accept_flags
lazy from evalfleet.producer.api.operations import resume_run
lazy from evalfleet.producer.cli.conclusion import run_and_exit


@accept_flags(ResumeRequest)
def main(**options: Any) -> None:
    """Continue a run and retry its errors. A pass or a fail is never run again.

    \b
    Examples:
      evalfleet resume latest
      evalfleet resume latest --max-cost 50
    """
    run_and_exit(resume_run, **options)
