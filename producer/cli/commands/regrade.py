from typing import Any

from evalfleet.producer.api.requests import RegradeRequest
from evalfleet.producer.cli.flags import accept_flags
lazy from evalfleet.producer.api.operations import regrade_run
lazy from evalfleet.producer.cli.conclusion import run_and_exit


@accept_flags(RegradeRequest)
def main(**options: Any) -> None:
    """Grade a stored run again, as a new run. No agent runs, and the outputs of rows are reused.

    Here `latest` skips calibrations, so you can fix a grader, calibrate it, and then regrade.

    \b
    Examples:
      evalfleet regrade latest
      evalfleet regrade 20270102-1310 --stored --store s3://bucket/evals
      evalfleet regrade latest --verifier-model anthropic/claude-sonnet-5-6 --verifier strict.md
    """
    run_and_exit(regrade_run, **options)
