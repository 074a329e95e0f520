"""Refusing to upload a file that holds a credential which the run passes."""

from collections.abc import Buffer, Mapping
from dataclasses import replace
from io import BufferedReader, RawIOBase
from typing import IO

from evalfleet.errors import UsageError
from evalfleet.filesystem.trees import Entry

type Credentials = Mapping[str, list[bytes]]
"""By variable name, the byte strings that are secret."""


def check_content(content: bytes, location: str, credentials: Credentials) -> None:
    """Raise `InputError`, naming `location` and the variable but not its value, if `content` holds a credential."""
    for variable, values in credentials.items():
        if any(value in content for value in values):
            raise UsageError(
                f"{location} holds the secret in {variable}, which this run passes, and would be stored; "
                "remove the value, or move it to a git-ignored .env file"
            )


def scan_on_read(entry: Entry, location: str, credentials: Credentials) -> Entry:
    """Return a copy of `entry` whose content is checked as it is read."""
    check_content(entry.target.encode(errors="surrogateescape"), location, credentials)
    return replace(entry, open=lambda: BufferedReader(_ScanningReader(entry.open(), location, credentials)))


class _ScanningReader(RawIOBase):
    def __init__(self, file: IO[bytes], location: str, credentials: Credentials) -> None:
        self._file, self._location, self._credentials = file, location, credentials
        # A value may span two reads.
        self._overlap_size = max((len(value) for values in credentials.values() for value in values), default=1)
        self._overlap = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer)
        chunk = self._file.read(len(view))
        window = self._overlap + chunk
        check_content(window, self._location, self._credentials)
        self._overlap = window[-self._overlap_size :]
        view[: len(chunk)] = chunk
        return len(chunk)

    def close(self) -> None:
        self._file.close()
        super().close()
