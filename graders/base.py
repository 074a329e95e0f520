"""The grader interface and its input, `GradingContext`."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import ClassVar, Protocol

from pydantic import ValidationInfo

from evalfleet.base_models import StrictModel
from evalfleet.errors import HarnessError
from evalfleet.filesystem.trees import Entry
from evalfleet.masking import Masker
from evalfleet.network.access import NetworkAccess
from evalfleet.records.evidence import Evidence
from evalfleet.records.plan import Arm, Plan
from evalfleet.records.task import Task, Weight
from evalfleet.records.verdict import Verdict
from evalfleet.sandbox.base import Command, CommandResult, ImageSandbox, Sandbox

type RevertPredicate = Callable[[Entry], bool]


class JudgeAccess(Protocol):
    """The model gateway, as a grader uses it."""

    @property
    def missing_keys(self) -> list[str]:
        """The keys that a call needed, and that were not granted."""

    @property
    def has_reply(self) -> bool: ...

    @property
    def should_stop(self) -> bool:
        """Whether the API has failed for good."""

    def open_local_urls(self) -> dict[str, str]:
        """Return the variables for a client in this process: placeholders, and base URLs on loopback."""

    def find_error(self, *, has_succeeded: bool) -> HarnessError | None:
        """Close the gateway. Return an error if the last call to the judge failed."""


def undo_all(entry: Entry) -> bool:
    """The `RevertPredicate` that gives the base. On an image, only it also omits the change outside the workspace."""
    return True


class GradingContext(Protocol):
    """A stored trial, as the input of a grader."""

    plan: Plan
    task: Task
    arm: Arm
    evidence: Evidence
    masker: Masker
    """Masks every secret of the run. Apply it to output before truncating that."""

    @property
    def suite(self) -> Path:
        """The suite's local directory, without any solutions/ or hidden/ directory."""

    @property
    def base_directory(self) -> Path:
        """The extracted base, which is immutable."""

    @property
    def change(self) -> tuple[Path, list[Entry]]:
        """The directory to which the agent's change was extracted, and the change's entries."""

    @property
    def before(self) -> dict[str, Entry]:
        """The base's entries by path. Symlinks are not followed."""

    @property
    def after(self) -> dict[str, Entry]:
        """The workspace after the agent's change. An untouched path has the same `Entry` object as in `before`."""

    @property
    def hidden(self) -> dict[str, Entry]:
        """The task's hidden files, by their path in the workspace."""

    def get_file(self, name: str) -> Path | None:
        """Return the evidence file `name`, such as `layout.TRANSCRIPT`, or None if the trial did not store it."""

    def open_sandbox(
        self, *, hidden: bool = False, undo: RevertPredicate | None = None
    ) -> AbstractContextManager[Sandbox]:
        """Open a fresh sandbox on the agent's workspace, with the suite at $SUITE and the task's directory at $TASK.

        Omit each entry of the agent's change for which `undo` returns true, with its descendants.
        """

    def run_grader_command(self, sandbox: Sandbox, command: Command) -> CommandResult:
        """Run the command that decides the verdict. `evalfleet shell` replaces it with the user's."""

    def open_live_sandbox(self) -> AbstractContextManager[ImageSandbox]:
        """Open a verifier (`ImageSandbox.open_verifier`) on the sandbox of an image task's agent.

        In a trial's first grading the agent's processes are alive. A later grading gets only its restored files.
        """

    def open_image_sandbox(self, task: Task) -> AbstractContextManager[ImageSandbox]:
        """Open a sandbox with none of the agent's files, on the image, `workdir`, `user` and `env` of `task`."""

    def open_gateway(
        self,
        variables: Mapping[str, str],
        sandbox: Sandbox | None = None,
        network: NetworkAccess | None = None,
        *,
        missing_keys: Sequence[str] = (),
        other_urls: Sequence[str] = (),
    ) -> AbstractContextManager[JudgeAccess]:
        """Give `sandbox` the `variables`, with placeholders for providers' keys, and `network` those providers' hosts.

        A call with one of `missing_keys` is only recorded. `other_urls` stand in for an unset base URL.
        """

    def check_stop(self) -> None:
        """Raise `StoppedError` if the job should end."""


class Grader(StrictModel):
    """The keys and logic of one grader type. `grade` raises `HarnessError` if it cannot reach a verdict."""

    runs_command: ClassVar[bool] = False
    """Whether `grade` calls `run_grader_command`."""

    id: str
    type: str
    gating: bool = True
    weight: Weight | None = None

    @property
    def always_scores(self) -> bool:
        """Whether it counts in the trial's score even if a verdict has no `score`, as 1 or 0."""
        return False

    @abstractmethod
    def grade(self, context: GradingContext) -> Verdict: ...


def get_task_directory(info: ValidationInfo) -> Path:
    """Return the task's directory from a validator's `info`."""
    assert info.context is not None
    return Path(info.context["task"])


def get_suite_directory(info: ValidationInfo) -> Path:
    assert info.context is not None
    return Path(info.context["suite"])
