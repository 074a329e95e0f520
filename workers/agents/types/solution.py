"""`solution:NAME`: copies solutions/NAME/, then runs solutions/NAME.sh or else applies solutions/NAME.patch."""

import os
import shutil
import subprocess
from pathlib import Path

from evalfleet.errors import HarnessError, UsageError
from evalfleet.filesystem.workspace import Workspace
from evalfleet.records.evidence import AgentReport
from evalfleet.records.plan import RunOptions
from evalfleet.records.task import Task
from evalfleet.store import layout
from evalfleet.workers.agents.base import Agent, Attempt


class Solution(Agent):
    is_live = False

    @property
    def solution(self) -> str:
        return self.name.removeprefix("solution:")

    def validate_options(self, options: RunOptions, tasks: list[Task]) -> None:
        if missing := [task.name for task in tasks if self.solution not in task.solutions]:
            names = ", ".join(missing[:5]) + (f" and {len(missing) - 5} more" if len(missing) > 5 else "")
            raise UsageError(
                f"--agent {self.name}: there is no solutions/{self.solution}.sh, solutions/{self.solution}.patch "
                f"or solutions/{self.solution}/ in {names}; add one, or choose other tasks with --task"
            )

    def run_attempt(self, attempt: Attempt) -> AgentReport:
        suite, path = attempt.context.suite, f"{attempt.task.solutions_path}/{self.solution}"
        script = suite / f"{path}.sh"
        if (suite / path).is_dir():
            attempt.sandbox.workspace.copy_directory(suite / path)
        if not script.is_file():
            return _apply_patch(attempt, patch) if (patch := suite / f"{path}.patch").is_file() else AgentReport()
        return attempt.run(
            ["sh", f"{attempt.sandbox.mount_path(suite, '/suite')}/{path}.sh"], attempt.create_network(), None
        )


def _apply_patch(attempt: Attempt, patch: Path) -> AgentReport:
    """Use the worker's git, since an image may have none.

    An empty git directory replaces the workspace's own, whose config could name a program to run outside the sandbox.
    """
    if not (git := shutil.which("git")):
        raise HarnessError(f"this machine lacks git, which applies {patch.name}; install it, then resume the run")
    context, git_directory = attempt.context, attempt.context.create_scratch_directory()
    workspace = attempt.sandbox.workspace
    if attempt.task.has_image:  # its files belong to the image's users, so patch a copy
        workspace = Workspace(context.unpack_blob(attempt.base.workspace), context.create_scratch_directory() / "w")
        if (directory := patch.with_suffix("")).is_dir():
            workspace.copy_directory(directory)
    env = {"GIT_DIR": str(git_directory), "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    subprocess.run([git, "init", "--quiet", "--bare", "--template="], env=env, capture_output=True, check=True)
    workspace.prepare_for_command()
    result = subprocess.run(
        [git, "--work-tree=.", "apply", "--whitespace=nowarn", "-"],
        cwd=workspace.root,
        env=env,
        umask=0o022,
        input=patch.read_bytes().removesuffix(b"\n") + b"\n",  # an editor may drop the final newline
        capture_output=True,
        check=False,
    )
    (attempt.evidence_directory / layout.STDERR).write_bytes(result.stderr)
    if result.returncode == 0:
        if workspace is not attempt.sandbox.workspace:
            attempt.sandbox.workspace.apply_entries(workspace.iter_changes())
        return AgentReport()
    detail = f"{patch.name} does not apply\n{result.stderr.decode(errors='replace').strip()[-500:]}"
    return AgentReport(ending="exit_code", detail=detail)


AGENT = Solution
