import shlex
from dataclasses import asdict
from typing import Any

import typer

from evalfleet.errors import UsageError
from evalfleet.producer.api.requests import AddTaskRequest
from evalfleet.producer.cli.flags import accept_flags
from evalfleet.producer.cli.output import print_json
from evalfleet.text import pluralize
lazy from evalfleet.producer.api.authoring import add_tasks


@accept_flags(AddTaskRequest)
def main(*, as_json: bool, **options: Any) -> None:
    """Turn commits that fixed bugs into tasks. Needs no model.

    Runs the tests before and after each commit, in a sandbox, to find those that must start passing and those that
    must stay passing. Exits 1 if a commit that was named is refused, and 2 if no commit gave a task.

    \b
    Examples:
      evalfleet add-task my-suite --repo ../lib --commit 1a2b3c4,5d6e7f8 --test-command 'node --test' --setup 'npm ci'
      evalfleet add-task my-suite --repo . --commit v1.2..main --test-command '.venv/bin/python -m pytest' \\
        --setup 'python3 -m venv .venv && .venv/bin/pip install -e . pytest'
    """
    results = add_tasks(**options)
    if as_json:
        print_json({"commits": list(map(asdict, results))})
    if not any(result.directory for result in results):
        raise UsageError("no task was added")
    if not as_json:
        for result in results:
            if result.status == "added":
                flaky = f", {len(result.flaky):,} flaky left out" if result.flaky else ""
                print(
                    f"Added {result.directory}: {pluralize(len(result.fail_to_pass), 'test')} must start passing, "
                    f"{len(result.pass_to_pass):,} must stay passing{flaky}."
                )
            elif result.status == "exists":
                print(f"Kept {result.directory}, which is already the task of {result.commit[:7]}.")
        print(f"Review each draft prompt in task.yaml, then: evalfleet calibrate {shlex.quote(str(options['suite']))}")
    raise typer.Exit(int(any(result.status == "refused" for result in results)))
