"""Selection of the sandbox backend."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evalfleet.errors import UsageError
from evalfleet.sandbox.base import SandboxBackend
from evalfleet.sandbox.bubblewrap.backend import BubblewrapBackend
from evalfleet.sandbox.process import ProcessBackend
from evalfleet.settings import Settings

BUBBLEWRAP_INSTALL_HINT = (
    "On Linux, install bubblewrap (`apt install bubblewrap`, `dnf install bubblewrap`, or from conda-forge). "
    "Ubuntu 24.04 and later also need an AppArmor profile that lets bwrap use user namespaces; "
    "`evalfleet doctor` checks it."
)


@contextmanager
def open_sandbox_backend(settings: Settings, scratch: Path) -> Iterator[SandboxBackend]:
    """Yield the best backend that works here and that `settings` allows. `scratch` is a session directory."""
    if settings.sandbox == "process":
        yield ProcessBackend(scratch, "EVALFLEET_SANDBOX is `process`")
        return
    backend = BubblewrapBackend(program, scratch) if (program := shutil.which("bwrap")) else None
    error = backend.probe_error() if backend else "bwrap is not on PATH"
    if error and settings.sandbox == "bubblewrap":
        raise UsageError(f"bubblewrap does not work here: {error}. {BUBBLEWRAP_INSTALL_HINT}")
    yield backend if backend and not error else ProcessBackend(scratch, str(error))
