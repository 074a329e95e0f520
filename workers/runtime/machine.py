"""A machine's resources (store, sandbox backend and cache), and the requirements that jobs have of it."""

import errno
import logging
import os
import shutil
import socket
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from evalfleet.filesystem.scratch import get_scratch_root, open_session_directory
from evalfleet.filesystem.trees import remove_path
from evalfleet.images.user_namespace import remove_mapped_path
from evalfleet.sandbox.base import SandboxBackend
from evalfleet.sandbox.process import ProcessBackend
from evalfleet.sandbox.selection import BUBBLEWRAP_INSTALL_HINT, open_sandbox_backend
from evalfleet.settings import Settings
from evalfleet.store import Store
from evalfleet.workers.runtime.cache import Cache
from evalfleet.workers.runtime.spool import Spool
from evalfleet.workers.runtime.versions import Environment
lazy from evalfleet.workers.images.provider import ImageProvider

logger = logging.getLogger(__name__)
ISOLATION = "bubblewrap (or --sandbox-ack)"
IMAGE_SUPPORT = "support for images (see `evalfleet doctor`)"


@dataclass(frozen=True)
class Requirement:
    """Its text form, used in Redis and in JSON output, is `program`, `$FIRST or $SECOND`, or a constant above."""

    kind: Literal["program", "variable", "isolation", "images"]
    names: tuple[str, ...] = ()
    """One program, or variables of which any one suffices."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if text.startswith("$"):
            return cls("variable", tuple(text[1:].split(" or $")))
        if text == IMAGE_SUPPORT:
            return cls("images")
        return cls("isolation") if text == ISOLATION else cls("program", (text,))

    def __str__(self) -> str:
        if self.kind == "variable":
            return " or ".join(f"${name}" for name in self.names)
        if self.kind == "images":
            return IMAGE_SUPPORT
        return self.names[0] if self.kind == "program" else ISOLATION


@dataclass
class Machine:
    """Picklable until its cache is first used."""

    name: str
    store: Store
    backend: SandboxBackend
    cache: Cache
    settings: Settings
    sandbox_ack: bool
    in_fleet: bool = False
    """Whether another machine can take a job that this one releases."""
    _program_paths: dict[str, str] = field(default_factory=dict)

    @cached_property
    def spool(self) -> Spool:
        """The first access reads the store's id, so it must precede any store failure."""
        return Spool(self.store)

    @cached_property
    def environment(self) -> Environment:
        return Environment(self.store, self.backend)

    @cached_property
    def images(self) -> ImageProvider:
        return ImageProvider(self.store, self.settings)

    @cached_property
    def _supports_images(self) -> bool:
        if (error := self.backend.image_error) and self.in_fleet:
            logger.warning("this worker takes no task that has an image: %s", error)
        return error is None

    def find_missing_requirements(self, requirements: Iterable[str]) -> list[str]:
        """Return those of `requirements`, in text form, that this machine does not satisfy."""
        return [text for text in requirements if not self.is_satisfied(Requirement.parse(text))]

    def is_satisfied(self, requirement: Requirement) -> bool:
        if requirement.kind == "isolation":
            return self.sandbox_ack or not isinstance(self.backend, ProcessBackend)
        if requirement.kind == "images":
            return self._supports_images
        if requirement.kind == "variable":
            return any(map(os.environ.get, requirement.names))
        (program,) = requirement.names
        if not os.access(self._program_paths.get(program, ""), os.X_OK):
            self._program_paths[program] = shutil.which(program) or ""
        return bool(self._program_paths[program])

    def describe_missing_isolation(self) -> str:
        assert isinstance(self.backend, ProcessBackend)
        return (
            f"a live agent would run with no isolation here ({self.backend.fallback_reason}). "
            f"{BUBBLEWRAP_INSTALL_HINT} "
            "On a disposable machine that holds no other secrets, pass --sandbox-ack."
        )


def _remove_session(directory: Path) -> None:
    try:
        remove_path(directory)
    except OSError:  # it holds files of an image's users
        remove_mapped_path(directory)


@contextmanager
def open_machine(store: Store, settings: Settings, slots: int, sandbox_ack: bool) -> Iterator[Machine]:
    parent = get_scratch_root(settings.scratch)
    with ExitStack() as stack:
        try:
            directory = stack.enter_context(open_session_directory(parent, _remove_session))
            backend = stack.enter_context(open_sandbox_backend(settings, directory))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise OSError(f"the scratch disk at {parent} is full; free space or set EVALFLEET_SCRATCH") from error
        cache = Cache(directory / "c", settings.max_cache)
        yield Machine(f"{socket.gethostname()}-{os.getpid()}", store, backend, cache, settings, sandbox_ack)
