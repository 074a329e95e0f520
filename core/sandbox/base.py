"""The sandbox and backend interfaces."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from io import BytesIO
from pathlib import Path
from typing import Literal

from evalfleet.environments.base import Environment
from evalfleet.errors import HarnessError
from evalfleet.filesystem.trees import Entry, prepend_ancestors
from evalfleet.filesystem.workspace import Workspace, WorkspacePool, WritableTree
from evalfleet.network.access import NetworkAccess
from evalfleet.settings import Limits

type Sink = Callable[[bytes], object]
_HEAD_BYTES, _TAIL_BYTES = 4_000, 12_000


@dataclass
class Command:
    argv: list[str]
    timeout: float
    stdout: Sink
    stderr: Sink | None = None
    """None merges stderr into `stdout`."""
    stdin: Path | None = None
    network: NetworkAccess | None = None
    is_finished: Callable[[], bool] | None = None
    """Polled several times a second. True kills the command and its descendants."""
    user: str | None = None
    """`USER[:GROUP]`, by name or number. None is the sandbox's user. Only an `ImageSandbox` has other users."""
    workdir: str | None = None
    """An absolute path in the sandbox. None is the workspace."""


@dataclass
class CommandResult:
    code: int | None
    """None if the supervisor killed the command."""
    termination: Literal["exited", "finished", "timeout", "limit"]
    seconds: float
    reason: str = ""


class TruncatingBuffer:
    """A sink that keeps only the head and tail of its input."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._dropped_bytes = 0

    def __call__(self, chunk: bytes) -> None:
        self._buffer += chunk
        if (excess := len(self._buffer) - _HEAD_BYTES - _TAIL_BYTES) > 0:
            del self._buffer[_HEAD_BYTES : _HEAD_BYTES + excess]
            self._dropped_bytes += excess

    def __str__(self) -> str:
        gap = f"\n[{self._dropped_bytes:,} bytes left out]\n".encode() if self._dropped_bytes else b""
        return (self._buffer[:_HEAD_BYTES] + gap + self._buffer[_HEAD_BYTES:]).decode(errors="replace").strip()


@dataclass
class SandboxSpec:
    scratch: Path
    """An empty directory that the caller removes afterwards."""
    base: Path | None = None
    home: Path | None = None
    limits: Limits = field(default_factory=Limits)
    hidden_paths: tuple[str, ...] = ()
    """Host paths to mask even if they are under a visible directory."""
    check_stop: Callable[[], None] = lambda: None
    """Raises `StoppedError` to abort the command."""
    exceeded_limit: str = ""
    """Set from any thread to kill the command for a limit that the sandbox cannot measure."""
    base_bytes: int = 0
    """The size of the copies of `base` and `home`, which does not count towards `max_disk`."""
    environment: Environment | None = None
    """Overrides the backend's default, the host environment."""


class Sandbox(ABC):
    """A workspace and a HOME, in which commands run."""

    spec: SandboxSpec
    env: dict[str, str]
    workspace: WritableTree
    workspace_path: str
    home_path: str

    @property
    @abstractmethod
    def home(self) -> WritableTree: ...

    @abstractmethod
    def release(self) -> None:
        """Free the sandbox's resources. It is unusable afterwards."""

    def write_home_file(self, path: str, data: bytes) -> None:
        self.home.apply_entries(prepend_ancestors(Entry(path, "file", size=len(data), open=partial(BytesIO, data))))

    def prepend_path(self, directory: str) -> None:
        self.env["PATH"] = f"{directory}:{self.env['PATH']}"

    @abstractmethod
    def mount_path(self, path: Path, target: str, *, writable: bool = False) -> str:
        """Make `path` visible to commands, at `target` if the backend can mount. Return the path that they see."""

    def mount_program(self, program: str, *, prefer_image: bool = False) -> str:
        """Make the worker's `program`, a name on its PATH or a path, executable by commands. Return its `argv[0]`.

        With `prefer_image`, a program of that name in the task's image takes precedence.
        """
        return program

    @abstractmethod
    def has_program(self, program: str) -> bool:
        """Return whether `program` is on the commands' PATH."""

    @abstractmethod
    def run(self, command: Command) -> CommandResult:
        """Raise `MachineError` if this machine ran out of memory or disk while the command was within its limits."""


class HostSandbox(Sandbox):
    """A sandbox on the worker's toolchain, with copies of its bases. No process outlives its command."""

    def __init__(self, backend: SandboxBackend, spec: SandboxSpec) -> None:
        self.spec, self.environment = spec, spec.environment or backend.environment
        self.workspace_path, self.home_path = self.environment.workdir, self.environment.user.home
        self._pool = backend.workspace_pool
        self._workspaces: list[Workspace] = []
        self.workspace = self._acquire_workspace(spec.base, "w")
        self.env = {**self.environment.variables, "HOME": self.home_path}
        for path, data in self.environment.home_files.items():
            self.write_home_file(path, data)

    @cached_property
    def home(self) -> Workspace:
        return self._acquire_workspace(self.spec.home, "h")

    def _acquire_workspace(self, base: Path | None, name: str) -> Workspace:
        workspace = self._pool.acquire(base, self.spec.scratch / name)
        self._workspaces.append(workspace)
        self.spec.base_bytes += workspace.base_bytes
        return workspace

    def release(self) -> None:
        while self._workspaces:
            self._pool.release(self._workspaces.pop(), self.spec.scratch.parent)

    def run(self, command: Command) -> CommandResult:
        if command.user:
            raise HarnessError(f"a command can run as the user {command.user!r} only in a task that has an image")
        for workspace in self._workspaces:
            workspace.prepare_for_command()
        return self._run_command(command)

    @abstractmethod
    def _run_command(self, command: Command) -> CommandResult: ...


class ImageSandbox(Sandbox):
    """A sandbox whose root file system is a writable image. Its processes survive until it is released.

    A command that times out loses its process group; one that exceeds a limit loses every process of the sandbox.
    The file methods take absolute paths and resolve symlinks inside the image. They do not see `mount_path` mounts.
    """

    image_digest: str
    image_user: str
    """The image's own USER, for `Command.user`. The task's `user` does not affect it."""

    @abstractmethod
    def open_verifier(self) -> AbstractContextManager[ImageSandbox]:
        """Open a sandbox with the same files, processes and network, and with its own `env` and further mounts.

        No process of this sandbox can reach those mounts, or the verifier's memory, variables and descriptors.
        `env` starts as a copy of this sandbox's when it was opened for its task, without the agent's variables.
        """

    @abstractmethod
    def set_user(self, user: str) -> None:
        """Make `user`, which is `USER[:GROUP]`, the sandbox's user, and its home directory HOME."""

    @abstractmethod
    def has_processes(self) -> bool:
        """Return whether a process of an earlier command or of the image's ENTRYPOINT is alive."""

    @abstractmethod
    def iter_root_changes(self, *, include_workspace: bool = False) -> Iterator[Entry]:
        """Yield the change to the image and the base's layers, relative to `/`.

        Like every method that reads files, this pauses the sandbox's processes until the next command.
        """

    @abstractmethod
    def iter_workspace_entries(self) -> Iterator[Entry]:
        """Yield the whole workspace, with the mode of its directory."""

    @abstractmethod
    def stat_path(self, path: str) -> os.stat_result | None:
        """Return the status of `path`, following symlinks, or None if it does not exist."""

    @abstractmethod
    def read_entries(self, path: str) -> Iterator[Entry]:
        """Yield `path` and its descendants, named relative to its parent. Yield nothing if it does not exist."""

    @abstractmethod
    def write_entries(self, directory: str, entries: Iterable[Entry]) -> None:
        """Create `directory` if necessary, and extract `entries` into it. The default owner is the sandbox's user."""


class SandboxBackend(ABC):
    name: str

    def __init__(self, scratch: Path, environment: Environment) -> None:
        """`scratch` is the parent of each sandbox's scratch directory, and `environment` is their default."""
        self.scratch, self.environment, self.env = scratch, environment, environment.variables
        self.workspace_pool = WorkspacePool(scratch)

    @abstractmethod
    def create_sandbox(self, spec: SandboxSpec) -> Sandbox: ...

    @property
    @abstractmethod
    def image_error(self) -> str | None:
        """Why this machine cannot run image sandboxes and how to fix that, or None if it can."""

    def initialize_process(self) -> None:  # noqa: B027
        """Prepare a slot process, before it starts a thread. The backend is picklable until this is called."""

    @contextmanager
    def acquire_trial_lock(self, check_stop: Callable[[], None]) -> Iterator[None]:
        """Hold for the duration of a trial. A backend without isolation uses it to serialize trials."""
        yield
