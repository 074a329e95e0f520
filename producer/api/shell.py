"""The operation that opens a trial's grader sandbox on this machine."""

import logging
import os
import signal
from collections.abc import Callable, Sequence
from typing import IO, Any

from evalfleet.errors import HarnessError, UsageError
from evalfleet.producer.api.debugging import find_task_trial, load_stored_run
from evalfleet.producer.api.run import Run
from evalfleet.records.base import load_record
from evalfleet.records.evidence import Evidence
from evalfleet.records.plan import Plan, Trial
from evalfleet.settings import Settings, load_settings
from evalfleet.store import layout
from evalfleet.store.overlay import OverlayStore
from evalfleet.workers.agents import get_agent
from evalfleet.workers.debug.grader_sandbox import GraderView as GraderView
from evalfleet.workers.debug.grader_sandbox import select_grader
from evalfleet.workers.debug.session import SessionRequest, run_session
from evalfleet.workers.debug.streams import Streams
from evalfleet.workers.runtime.machine import ISOLATION, Machine, open_machine
from evalfleet.workers.trials.requirements import list_requirements

logger = logging.getLogger(__name__)


def run_shell(
    run: str | Run,
    trial: str,
    command: Sequence[str] | None = None,
    *,
    grader: str | None = None,
    stdin: IO[Any] | None = None,
    stdout: IO[Any] | None = None,
    stderr: IO[Any] | None = None,
    on_start: Callable[[GraderView], object] | None = None,
    sandbox_ack: bool = False,
    store: str | os.PathLike[str] | None = None,
) -> int:
    """Run the argv `command`, or a shell, in a copy of what `grader` saw of `trial`, and return its exit code.

    As in `subprocess.run`, each stream is an open file, by default this process's own.
    """
    if isinstance(command, str):
        raise UsageError(f"command: give a list of arguments, such as ['sh', '-c', {command!r}]")
    loaded = load_stored_run(run, store)
    plan, selected = find_task_trial(loaded, trial)
    spec = select_grader(selected, grader)
    evidence = load_record(loaded.store, layout.get_trial_key(loaded.id, selected.id, layout.EVIDENCE), Evidence)
    if evidence is None:
        raise UsageError(
            f"{selected.id} has no stored workspace, since its agent has not finished; "
            f"`evalfleet show {loaded.id} {selected.id}` says why"
        )
    streams = Streams(*(file.fileno() if file else number for number, file in enumerate((stdin, stdout, stderr))))
    with open_machine(OverlayStore(loaded.store), load_settings(Settings), 1, sandbox_ack) as machine:
        _check_machine(machine, plan, selected)
        request = SessionRequest(machine, plan, selected, evidence, spec, list(command or ()), streams)
        try:
            result = run_session(request, on_start)
        except HarnessError as error:
            raise OSError(f"the sandbox of {selected.id} failed: {error}") from None
    if result.code is None:
        logger.warning("the command was killed: %s.", result.reason)
    return 128 + signal.SIGKILL if result.code is None else result.code


def _check_machine(machine: Machine, plan: Plan, trial: Trial) -> None:
    if trial.task.has_image and (problem := machine.backend.image_error):
        raise UsageError(f"this machine cannot run the task's image: {problem}")
    if get_agent(plan.arms[trial.arm].agent).is_live and machine.find_missing_requirements([ISOLATION]):
        raise UsageError(f"the workspace holds an agent's code, and {machine.describe_missing_isolation()}")
    if missing := machine.find_missing_requirements(map(str, list_requirements(plan, trial, include_agent=False))):
        logger.warning("this machine lacks %s, which the graders had.", ", ".join(missing))
