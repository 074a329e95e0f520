"""The environment interface. An environment defines what a command sees; a sandbox backend isolates it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

DEFAULT_WORKDIR = "/workspace"


class Mount(NamedTuple):
    kind: Literal["bind", "ro-bind", "symlink", "tmpfs"]
    source: str
    """A host path, the content of a symlink, or "" for a tmpfs."""
    target: str


class User(NamedTuple):
    name: str = "sandbox"
    uid: int = 1000
    gid: int = 1000
    home: str = "/home/sandbox"


class Environment(ABC):
    """Implementations must be picklable."""

    variables: dict[str, str]
    """Includes PATH. The sandbox adds HOME."""
    home_files: dict[str, bytes]
    """The initial content of HOME, by relative path."""
    workdir = DEFAULT_WORKDIR
    """The mount point of the workspace, where commands start."""
    user = User()

    @abstractmethod
    def build_root(self, scratch: Path, hidden_paths: Iterable[Path], host_programs: Iterable[str]) -> list[Mount]:
        """Return the mounts of the root file system in order, writing any generated file to `scratch`.

        `hidden_paths` must be invisible, and each of `host_programs` executable at `map_host_path(program)`.
        """

    @abstractmethod
    def has_program(self, name: str) -> bool:
        """Return whether `name` is on the environment's PATH."""

    def is_host_program(self, program: str) -> bool:
        """Return whether `program`, a command's `argv[0]`, must be among the `host_programs` of its root."""
        return False

    def map_host_path(self, path: Path | str) -> str:
        """Return the mount point of a host path, which is under /host if it collides with `workdir` or HOME."""
        return f"/host{path}" if is_under(path, (self.workdir, self.user.home)) else str(path)


def is_under(path: Path | str, directories: Iterable[Path | str]) -> bool:
    return any(map(Path(path).is_relative_to, directories))
