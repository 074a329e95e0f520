import os
import sys
from typing import Annotated

import typer

from evalfleet.producer.cli import flags
from evalfleet.producer.cli.commands.show import TrialName
from evalfleet.producer.cli.output import print_status, print_warning
lazy from evalfleet.producer.api.shell import GraderView, run_shell

_SIGINT_EXIT_CODE = 130


def main(
    run: flags.RunName,
    trial: TrialName,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND ...]", help="[default: an interactive shell]")
    ] = None,
    grader: Annotated[
        str | None, typer.Option(metavar="ID", help="Whose sandbox to open. [default: the first that runs a command]")
    ] = None,
    sandbox_ack: flags.SandboxAck = False,
    store: flags.StoreUrl = flags.DEFAULT_STORE,
    broker: flags.UnusedBroker = None,
) -> None:
    """Open a shell, or run COMMAND, in a copy of what a trial's grader saw. Nothing stored changes.

    \b
    Examples:
      evalfleet shell latest fix-parser.claude.2
      evalfleet shell latest fix-parser.claude.2 -- python -m pytest -x
    """
    code = run_shell(run, trial, command, grader=grader, sandbox_ack=sandbox_ack, on_start=_print_view, store=store)
    if code == _SIGINT_EXIT_CODE:  # as an exception, this code means that evalfleet itself was interrupted
        sys.stdout.flush()
        os._exit(code)
    raise typer.Exit(code)


def _print_view(view: GraderView) -> None:
    if view.masked_files:
        print_warning(
            f"secrets are masked in {', '.join(view.masked_files)}; set the agent's variables to restore them"
        )
    if view.has_lost_processes:
        print_warning("the agent left processes running, which the grader saw; only its files are restored")
    if view.grader is None:
        print_status(f"{view.trial}, as the agent left it; no selected grader runs a command.")
        return
    print_status(f"{view.trial}, as the grader `{view.grader}` saw it. It ran:\n  {view.command}")
    if view.script:
        print_status("\n".join(["which is:", *(f"  {line}" for line in view.script.strip().splitlines())]))
