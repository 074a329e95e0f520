from typing import Any

from evalfleet.producer.api.requests import SuiteRequest
from evalfleet.producer.cli.flags import accept_flags
lazy from evalfleet.producer.api.operations import run_suite
lazy from evalfleet.producer.cli.conclusion import run_and_exit


@accept_flags(SuiteRequest)
def main(**options: Any) -> None:
    """Run a suite's tasks with one or more agents.

    \b
    Examples:
      evalfleet run tasks/smoke --agent reference --trials 5
      evalfleet run my-suite --agent claude,codex --ablation full,bare --trials 10
      evalfleet run my-suite --config experiment.yaml --dry-run
      evalfleet run my-suite --agent command --agent-cmd '["./my-agent", "{prompt}"]'
      evalfleet run my-suite --agent claude --broker redis://host --store s3://bucket/evals --detach
    """
    run_and_exit(run_suite, **options)
