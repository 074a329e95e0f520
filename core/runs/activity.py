"""Slow preparation of a run, such as pulls and builds, which workers write to activity.json for its terminal."""

import threading
import time
from contextlib import suppress

from pydantic import Field

from evalfleet.errors import StoreError
from evalfleet.records.base import Record, decode_record
from evalfleet.store import Store, layout

FILE_NAME = "activity.json"
_MAX_LINES = 50
_WRITE_INTERVAL_SECONDS = 3.0


class Activity(Record):
    line_count: int = 0
    lines: list[str] = Field(default_factory=list)
    """The last lines of all `line_count`."""


class ActivityWriter:
    """Safe to call from several threads."""

    def __init__(self, store: Store, run: str) -> None:
        self._store, self._key = store, layout.get_run_key(run, FILE_NAME)
        self._lock, self._next_write = threading.Lock(), 0.0

    def report_progress(self, line: str) -> None:
        """`write_line`, unless a line was written in the last few seconds."""
        if time.monotonic() >= self._next_write:
            self.write_line(line)

    def write_line(self, line: str) -> None:
        def append_line(stored: bytes | None) -> bytes:
            activity = decode_record(Activity, stored, self._key) if stored else Activity()
            return Activity(line_count=activity.line_count + 1, lines=[*activity.lines, line][-_MAX_LINES:]).encode()

        self._next_write = time.monotonic() + _WRITE_INTERVAL_SECONDS
        line = "".join(filter(str.isprintable, line))  # it may quote a build's output, and goes to a terminal
        with self._lock, suppress(StoreError):
            self._store.update(self._key, append_line)
