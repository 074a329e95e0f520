"""The plain-process backend, for machines without bubblewrap. It cleans up after a command but isolates nothing."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import psutil

from evalfleet.environments.host import HostEnvironment
from evalfleet.errors import HarnessError
from evalfleet.filesystem.scratch import wait_for_lock
from evalfleet.filesystem.trees import remove_path
from evalfleet.sandbox import linux
from evalfleet.sandbox.base import Command, CommandResult, HostSandbox, Sandbox, SandboxBackend, SandboxSpec
from evalfleet.sandbox.supervisor import LaunchSpec, supervise_command
lazy from evalfleet.sandbox.proxy_bridge import open_shared_bridge

_MACHINE_LOCK = Path("/tmp/.sbx-trial.lock")
# The shell reports a program that cannot be executed, with exit code 126 or 127.
_SHELL_PREFIX = ["/bin/sh", "-c", 'exec "$@"', "sandbox"]


class ProcessBackend(SandboxBackend):
    name = "process"

    def __init__(self, scratch: Path, fallback_reason: str) -> None:
        super().__init__(scratch, HostEnvironment())
        self.fallback_reason = fallback_reason
        # Trials are serialized, so all can run at one path, which keeps absolute paths from setup (a venv's) valid.
        self.active_directory = scratch.parent / "current"

    @property
    def image_error(self) -> str:
        if not psutil.LINUX:
            return "images need Linux; run the worker in a Linux VM"
        return f"images need a worker that isolates trials with bubblewrap ({self.fallback_reason})"

    def create_sandbox(self, spec: SandboxSpec) -> Sandbox:
        if spec.environment:
            raise HarnessError(
                f"only bubblewrap can run a custom environment, and it is not in use: {self.fallback_reason}"
            )
        return _ProcessSandbox(self, spec)

    @contextmanager
    def acquire_trial_lock(self, check_stop: Callable[[], None]) -> Iterator[None]:
        with suppress(FileExistsError):
            _MACHINE_LOCK.touch(exist_ok=False)
            _MACHINE_LOCK.chmod(0o444)
        with wait_for_lock(_MACHINE_LOCK, check_stop):
            if self.active_directory.exists():  # left by a worker that was killed
                _kill_all(partial(_find_processes_in, self.active_directory))
                remove_path(self.active_directory)
            yield


class _ProcessSandbox(HostSandbox):
    def __init__(self, backend: ProcessBackend, spec: SandboxSpec) -> None:
        super().__init__(backend, spec)
        self._active_directory = backend.active_directory
        self.workspace_path, self.home_path = f"{self._active_directory}/w", f"{self._active_directory}/h"
        self.env |= {"HOME": self.home_path, "TMPDIR": f"{self._active_directory}/tmp"}

    def mount_path(self, path: Path, target: str, *, writable: bool = False) -> str:
        is_in_scratch = path.is_relative_to(self.spec.scratch)
        return str(self._active_directory / path.relative_to(self.spec.scratch) if is_in_scratch else path)

    def has_program(self, program: str) -> bool:
        return shutil.which(program, path=self.env["PATH"]) is not None

    def _run_command(self, command: Command) -> CommandResult:
        if psutil.LINUX:
            linux.adopt_orphans()
        preexisting = set(psutil.Process().children(recursive=True))

        def list_processes() -> list[psutil.Process]:
            children = [child for child in psutil.Process().children() if child not in preexisting]
            descendants = []
            for child in children:
                with suppress(psutil.Error):
                    descendants += child.children(recursive=True)
            return list({*children, *descendants, *_find_processes_in(self._active_directory)})

        def kill_processes(process: subprocess.Popen[bytes]) -> None:
            process.kill()
            process.wait()
            _kill_all(list_processes)

        bridge = open_shared_bridge(self, command.network) if command.network else nullcontext(self.env)
        with self._activate(), bridge as env:
            launch = LaunchSpec(
                [*_SHELL_PREFIX, *command.argv],
                env,
                kill_processes=kill_processes,
                resolve_exit_code=_resolve_exit_code,
            )
            launch.list_processes, launch.cwd = lambda _: list_processes(), command.workdir or self.workspace_path
            return supervise_command(launch, command, self.spec)

    @contextmanager
    def _activate(self) -> Iterator[None]:
        """Move the scratch directory to the fixed path, leaving a symlink for the worker."""
        scratch = self.spec.scratch
        (self.home.root.parent / "tmp").mkdir(exist_ok=True)
        scratch.rename(self._active_directory)
        scratch.symlink_to(self._active_directory)
        try:
            yield
        finally:
            scratch.unlink()
            self._active_directory.rename(scratch)
            for root in (self.workspace.root, self.home.root):
                if root.is_symlink() or not root.is_dir():  # the command removed or replaced it
                    remove_path(root)
                    root.mkdir()


def _resolve_exit_code(code: int, stderr: str) -> int:
    return code if code >= 0 else 128 - code


def _find_processes_in(directory: Path) -> list[psutil.Process]:
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and f"{process.cwd()}/".startswith(f"{directory}/"):
                processes.append(process)
    return processes


def _kill_all(list_processes: Callable[[], list[psutil.Process]]) -> None:
    deadline = time.monotonic() + 10
    while (processes := list_processes()) and time.monotonic() < deadline:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=0.1)
