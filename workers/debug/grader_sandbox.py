"""Opening the sandbox of a stored trial's grader, as it is when the grader starts its command.

The grader's own code prepares it, so its files, mounts, variables and network cannot differ from those of grading.
A session replaces the command, and the grader is abandoned before it reaches a verdict.
"""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import override

from evalfleet.errors import UsageError, format_unknown_name_error
from evalfleet.graders.registry import build_grader, load_grader_type
from evalfleet.records.evidence import Evidence
from evalfleet.records.plan import Trial
from evalfleet.records.task import GraderSpec
from evalfleet.sandbox.base import Command, CommandResult, Sandbox
from evalfleet.workers.runtime.context import JobContext
from evalfleet.workers.trials.grade import StoredTrial


@dataclass(frozen=True)
class GraderView:
    """What a shell shows of a trial."""

    trial: str
    grader: str | None
    """None if the grader runs no command. The workspace is then as the agent left it."""
    command: str | None
    """A shell command line that repeats the grader's inside the sandbox."""
    script: str | None
    """The text of the script that `command` runs, if the grader defines it inline."""
    masked_files: list[str]
    """Evidence in which secrets are masked, since this process lacks the variables that decrypt it."""
    has_lost_processes: bool
    """Whether the grader also saw processes that the agent left running."""


type Session = Callable[[GraderView, Sandbox, Command], CommandResult]
"""Receives the grader's command, for its network, user and working directory."""


class _SessionEnded(BaseException):
    """Unwinds the grader. It is not an `Exception`, so that no grader handles it."""

    def __init__(self, result: CommandResult) -> None:
        self.result = result


class _InterceptedTrial(StoredTrial):
    session: Session
    spec: GraderSpec | None

    @override
    def run_grader_command(self, sandbox: Sandbox, command: Command) -> CommandResult:
        view = GraderView(
            trial=self.evidence.trial,
            grader=self.spec.id if self.spec else None,
            command=_format_command(sandbox, command) if self.spec else None,
            script=getattr(self.spec, "run", None),
            masked_files=sorted(self.masked_files),
            has_lost_processes=self.has_lost_processes,
        )
        raise _SessionEnded(self.session(view, sandbox, command))


def select_grader(trial: Trial, grader: str | None) -> GraderSpec | None:
    """Return the grader whose id is `grader`, by default the first that runs a command. None if it runs none."""
    if grader is not None and grader not in (ids := [spec.id for spec in trial.task.graders]):
        raise UsageError(f"--grader: {format_unknown_name_error('grader', grader, ids)}")
    candidates = (spec for spec in trial.task.graders if grader in (None, spec.id))
    return next((spec for spec in candidates if load_grader_type(spec.type).runs_command), None)


def run_in_grader_sandbox(
    context: JobContext, trial: Trial, evidence: Evidence, spec: GraderSpec | None, session: Session
) -> CommandResult:
    """Call `session` in place of the command of the grader `spec`."""
    if evidence.steps:  # with stored rewards, the last step's verifier would not run
        last_step = evidence.steps[-1].model_copy(update={"rewards": None, "next_step_error": ""})
        evidence = evidence.model_copy(update={"steps": [*evidence.steps[:-1], last_step]})
    stored_trial = _InterceptedTrial(context, trial, evidence, context.create_scratch_directory())
    stored_trial.session, stored_trial.spec = session, spec
    try:
        if spec:  # it returns only if it reaches a verdict before its command
            build_grader(spec, context.suite / trial.task.directory, context.suite).grade(stored_trial)
        stored_trial.spec = None
        with stored_trial.open_sandbox() as sandbox:
            return stored_trial.run_grader_command(sandbox, Command([], 0, len))
    except _SessionEnded as ending:
        return ending.result


def _format_command(sandbox: Sandbox, command: Command) -> str:
    if command.stdin is None:
        return shlex.join(command.argv)
    return f"{shlex.join(command.argv)} < {shlex.quote(sandbox.mount_path(command.stdin, '/run/grader-input'))}"
