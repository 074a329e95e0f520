from typing import Any

from evalfleet.producer.api.requests import CalibrationRequest
from evalfleet.producer.cli.flags import accept_flags
lazy from evalfleet.producer.api.operations import calibrate_suite
lazy from evalfleet.producer.cli.conclusion import run_and_exit


@accept_flags(CalibrationRequest)
def main(**options: Any) -> None:
    """Prove that a suite's graders tell right from wrong. Needs no model.

    Doing nothing must fail, each shortcut in `expect_fail` must be caught by each grader that it names, and every
    other solution must pass. Exits 1 on a mismatch, or if a setup or solution script breaks.

    \b
    Examples:
      evalfleet calibrate tasks/smoke
      evalfleet calibrate my-suite --task fix-parser --keep
      evalfleet calibrate my-suite --broker redis://host --store s3://bucket/evals
    """
    run_and_exit(calibrate_suite, **options)
