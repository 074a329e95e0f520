"""Running a draft task's tests before and after its fix, in the sandboxes that a trial would get."""

import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from evalfleet.errors import HarnessError, StoppedError
from evalfleet.filesystem.trees import Entry, walk_tree
from evalfleet.graders.execution.junit import JUnitCase, group_by_id, read_cases
from evalfleet.graders.files.contents import UnreadableError
from evalfleet.graders.observer.runner import run_observed
from evalfleet.graders.types.command import CommandGrader
from evalfleet.processes import start_process
from evalfleet.producer.authoring.commits import CommitRefusedError
from evalfleet.producer.planning import suite_plan
from evalfleet.records.plan import Arm, Plan, RunOptions
from evalfleet.records.verdict import Verdict
from evalfleet.sandbox.base import Sandbox
from evalfleet.settings import Settings
from evalfleet.store import open_store
from evalfleet.workers.runtime.children import initialize_child
from evalfleet.workers.runtime.context import JobContext
from evalfleet.workers.runtime.machine import Machine, open_machine
from evalfleet.workers.trials.execute import run_attempt
from evalfleet.workers.trials.grade import StoredTrial
from evalfleet.workers.trials.live import LivePublisher
from evalfleet.workers.trials.requirements import check_requirements, list_requirements

_MAX_EXCERPT_LINES = 20


@dataclass
class TestRun:
    """One execution of the test command."""

    output: str = ""
    seconds: float = 0
    reports: dict[str, dict[str, list[JUnitCase]]] = field(default_factory=dict)
    """The tests of each JUnit report that the command wrote, by the report's path and the test's id."""

    @property
    def output_excerpt(self) -> str:
        """The first line, which says how the command ended, and the last lines, where a runner prints its errors."""
        first, *rest = self.output.split("\n")
        omission = ["..."] if len(rest) > _MAX_EXCERPT_LINES else []
        return "\n".join([first, *omission, *rest[-_MAX_EXCERPT_LINES:]]) or "(none)"


def call_with_trials[Result](
    suite_directory: Path, settings: Settings, function: Callable[[StoredTrial, StoredTrial], Result]
) -> Result:
    """Run setup for the only task of a suite, then call `function` with its ungraded trials by `noop` and `reference`.

    It runs in a child that is prepared as a worker's slot is, so it and its result must be picklable. The store is
    temporary, beside `suite_directory`.
    """
    suite, store = suite_plan.read_suite(suite_directory), open_store(str(suite_directory.with_name("store")))
    arms = [Arm(agent="noop"), Arm(agent="reference")]
    draft = suite_plan.draft_plan(suite, suite.tasks, arms, RunOptions(), settings.limits)
    plan = suite_plan.upload_suite(store, suite, draft)
    with open_machine(store, settings, 1, sandbox_ack=False) as machine:
        child = start_process(partial(_serve_call, machine, plan, function, os.getpid()))
        try:
            result: Result | CommitRefusedError = child.connection.recv()
        except EOFError:
            raise CommitRefusedError("the process that ran its tests ended unexpectedly") from None
        finally:
            with suppress(OSError):
                child.connection.send(None)  # stops it after an interrupt
            child.wait()
    if isinstance(result, CommitRefusedError):
        raise result
    return result


def _serve_call(
    machine: Machine,
    plan: Plan,
    function: Callable[[StoredTrial, StoredTrial], object],
    parent_pid: int,
    parent: Connection,
) -> None:
    initialize_child(parent_pid, machine.backend)

    def check_stop() -> None:
        if parent.poll():
            raise StoppedError

    context = JobContext(machine, plan, check_stop)
    try:
        with context.cleanup, machine.backend.acquire_trial_lock(check_stop):
            result = function(_run_agent(context, 0), _run_agent(context, 1))
    except StoppedError:
        return
    except (CommitRefusedError, HarnessError, OSError) as error:
        result = CommitRefusedError(str(error))
    parent.send(result)


def _run_agent(context: JobContext, trial_index: int) -> StoredTrial:
    trial, directory = context.plan.get_trial(trial_index), context.create_scratch_directory()
    check_requirements(context.machine, list_requirements(context.plan, trial))
    unstarted_publisher = LivePublisher(context.store, context.plan.run, trial.id, context.machine.name)
    evidence = run_attempt(context, trial, secrets.token_hex(6), directory, unstarted_publisher, lambda cost: None)
    if evidence.agent.ending != "finished":
        raise CommitRefusedError(f"after setup, {evidence.agent.detail}")
    return StoredTrial(context, trial, evidence, directory)


def run_tests(trial: StoredTrial, script: str, timeout: float) -> TestRun:
    """Run `script` as a `command` grader with hidden files would, and read every JUnit report that it writes."""
    grader, test_run = CommandGrader(id="tests", type="command", run=script, timeout=timeout), TestRun()

    def is_skipped(entry: Entry) -> bool:
        return entry.path.rpartition("/")[2] in (".git", *grader.dependencies)

    def list_xml_files(sandbox: Sandbox) -> list[Entry]:
        entries = walk_tree(sandbox.workspace.root, is_skipped, unlock=True)
        return [entry for entry in entries if entry.kind == "file" and entry.path.endswith(".xml")]

    def run_script(sandbox: Sandbox) -> Verdict:
        existing = {(entry.path, entry.mtime) for entry in list_xml_files(sandbox)}
        start = time.monotonic()
        test_run.output = grader.run_inline(trial, sandbox, script).detail
        test_run.seconds = time.monotonic() - start
        for entry in list_xml_files(sandbox):
            if (entry.path, entry.mtime) not in existing:
                with suppress(UnreadableError):  # another kind of XML, such as a coverage report
                    test_run.reports[entry.path] = group_by_id(read_cases(entry), sandbox.workspace_path)
        return Verdict(False)  # so that the observer starts no control run

    run_observed(trial, run_script, hidden=True, dependencies=grader.dependencies)
    return test_run
