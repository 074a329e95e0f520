"""Exception types, and helpers for error messages."""

import difflib
import re
from collections.abc import Iterable


class UsageError(Exception):
    """Invalid usage or input. Nothing was run; the command exits 2."""


class StoreError(Exception):
    """The store rejected a request, was unavailable past the retry timeout, or returned corrupt data."""


class CorruptDataError(StoreError):
    """A stored object is missing or invalid. Retrying does not help."""


class HarnessError(Exception):
    """The harness could not complete a step. The trial's status is `error`, never `fail`."""

    def __init__(
        self, message: str, *, temporary: bool = False, model_api: bool = False, stop_arm: bool = False
    ) -> None:
        super().__init__(message)
        self.stop_arm = stop_arm
        self.temporary = temporary
        self.model_api = model_api


class MachineError(HarnessError):
    """The machine ran out of memory or disk while a command was within its own limits."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message, temporary=True)
        self.seconds = seconds


class LimitError(Exception):
    """A size limit was exceeded. A trial that causes this fails."""


class StoppedError(Exception):
    """The job was cancelled, interrupted or taken over by another worker. It records nothing."""


def format_unknown_name_error(kind: str, name: str, known: Iterable[str]) -> str:
    """Return the error message for a `name` that is not in `known`, suggesting the closest match."""
    names = sorted(known)
    if matches := difflib.get_close_matches(name.lower(), names, n=1):
        return f"unknown {kind} '{name}'; did you mean '{matches[0]}'?"
    choices = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    return f"unknown {kind} '{name}'; " + (f"choose from: {choices}" if names else "there are none")


def mask_passwords(text: str) -> str:
    """Mask the password of every URL in `text`."""
    text = re.sub(r"(\b[a-z][a-z0-9+]{1,15}://[^\s:/@]*:)\S*@", r"\1***@", text)
    return re.sub(r"([?&](?:ssl_)?password=)[^\s&]+", r"\1***", text)
