"""Image sandboxes in a forked slot process, so that tests behave the same as root and as an ordinary user."""

import os
import traceback
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Pipe

import pytest

from evalfleet.producer.planning import suite_plan
from evalfleet.records.plan import Arm, RunOptions
from evalfleet.records.task import Task
from evalfleet.sandbox.base import Command, TruncatingBuffer
from evalfleet.settings import Settings
from evalfleet.store import open_store
from evalfleet.workers.runtime.context import JobContext
from evalfleet.workers.runtime.machine import open_machine


def run_script(sandbox, script, *, code=0, timeout=60, **options):
    """Return the output of a shell script, and check its exit code unless `code` is None."""
    output = TruncatingBuffer()
    result = sandbox.run(Command(["sh", "-ec", script], timeout, output, **options))
    assert code is None or result.code == code, f"{result}\n{output}"
    return str(output)


class Slot:
    def __init__(self, context, image):
        self.context, self.image = context, image

    def open_sandbox(self, **task_keys):
        return self.context.open_sandbox(Task(directory="t", **{"image": self.image} | task_keys), None)


@contextmanager
def open_slot(cli, image):
    """Make this process a slot, which cannot be undone, and yield it."""
    suite = suite_plan.read_suite(cli.suite({"t/task.yaml": "prompt: p", "t/verify.sh": "true"}))
    store, settings = open_store(cli.env["EVALFLEET_STORE"]), Settings()
    with open_machine(store, settings, 1, sandbox_ack=False) as machine, ExitStack() as cleanup:
        machine.backend.initialize_process()
        draft = suite_plan.draft_plan(suite, suite.tasks, [Arm(agent="noop")], RunOptions(), settings.limits)
        yield Slot(JobContext(machine, suite_plan.upload_suite(store, suite, draft), lambda: None, cleanup), image)


@pytest.fixture
def run_in_slot(api_environment, base_image):
    """A decorator that calls its function with a `Slot` in a child process, and fails if that raises."""

    def run_function(function):
        receiver, sender = Pipe(duplex=False)
        if not (pid := os.fork()):
            try:
                with open_slot(api_environment, base_image) as slot:
                    function(slot)
                sender.send(None)
            except BaseException:
                sender.send(traceback.format_exc())
            finally:
                os._exit(0)
        sender.close()
        failure = receiver.recv()
        os.waitpid(pid, 0)
        assert failure is None, failure

    return run_function
