"""The events that the hooks append to their log, one JSON object per line."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from evalfleet.graders.files.contents import UnreadableError

_MAX_LOG_BYTES = 256 << 20


class Frame(BaseModel, frozen=True):
    file: str
    line: int = 0
    function: str = ""
    has_pending_assertions: bool = False
    """Set for `python -c` and stdin scripts, whose source the worker cannot read."""


class ObserverEvent(BaseModel, frozen=True):
    kind: Literal[
        "start", "finish", "exit", "import", "replaced", "config", "collected", "body", "report", "skip", "interrupt"
    ]
    run_id: str
    parent_run_id: str = ""
    """start: the `node --test` process that spawned this test file."""
    command: str = ""
    name: str = ""
    """A runner, a module, a function or a test, depending on `kind`."""
    file: str = ""
    """The file of `name`. exit: the process's entry script."""
    files: tuple[str, ...] = ()
    """config: the configuration and plugins that were loaded. body: the file that defines the test function."""
    selection: str = ""
    """config: pytest's -k, -m and --deselect."""
    outcome: str = ""
    """body: returned, raised, not_executed or unknown. report: passed, failed or skipped."""
    status: int = 0
    stack: tuple[Frame, ...] = ()
    """Innermost first."""
    has_failed: bool = False
    """exit: the process had already failed."""
    is_complete: bool = False
    """exit: every declared node:test test had finished."""


def read_observer_events(path: Path) -> list[ObserverEvent]:
    """Return the valid events in `path`. Raise `Unreadable` if the log was removed or is too large."""
    if path.is_symlink() or not path.is_file() or path.stat().st_size > _MAX_LOG_BYTES:
        raise UnreadableError(f"the test observer's event log was removed or exceeds {_MAX_LOG_BYTES:,} bytes")
    events = []
    with path.open("rb") as lines:
        for line in lines:
            with suppress(ValidationError):  # a killed process can leave a partial line
                events.append(ObserverEvent.model_validate_json(line))
    return events
