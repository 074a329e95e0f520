"""Reading one log of a trial as a stream that continues from its live chunks into the stored file."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from evalfleet.filesystem.scratch import get_scratch_root
from evalfleet.records.base import load_record
from evalfleet.records.evidence import Evidence, TrialError
from evalfleet.runs import live
from evalfleet.runs.lookup import load_progress
from evalfleet.runs.progress import get_run_state
from evalfleet.store import Store, layout
from evalfleet.store.blobs import download_verified

_POLL_SECONDS = 0.5
_CHUNK_BYTES = 1 << 20


class LogChunk(NamedTuple):
    attempt: str
    """A new value means that the trial was retried, and that its log starts again."""
    data: bytes
    """Complete lines, except at the end of an attempt's log and within a line of several MiB."""


class LogReader:
    """Each read yields only what earlier reads have not."""

    def __init__(self, store: Store, run: str, trial: str, name: str) -> None:
        self._store, self._run, self._trial, self._name = store, run, trial, name
        self._attempt: str | None = None
        self._offsets: dict[str, int] = {}
        self._ended_attempts: set[str] = set()
        self._has_evidence = False
        self._running: live.RunningTrial | None = None
        self._latest_error: TrialError | None = None

    def read_available(self) -> Iterator[LogChunk]:
        """Yield the log of the committed attempt, else of the running one, else of the last one that ended."""
        # The marker is deleted last, so if it is absent here, the reads below see the trial's records.
        latest = live.find_running_trial(self._store, self._run, self._trial, include_stale=True)
        marker = live.load_marker(self._store, latest) if latest else None
        is_fresh = latest and time.time() - latest.heartbeat.timestamp() < live.HEARTBEAT_TIMEOUT_SECONDS
        self._running = latest if is_fresh and marker else None
        if evidence := load_record(self._store, self._get_key(layout.EVIDENCE), Evidence):
            self._has_evidence = True
            yield from self._switch_attempt(evidence.attempt)
            if stored := evidence.files.get(self._name):
                yield from self._read_stored(evidence.attempt, evidence.get_file_key(self._name), stored.sha256)
            return
        attempt = marker.attempt if marker else None
        if not self._running and (failed := self._find_latest_error()):
            failed_attempt, self._latest_error = failed
            if not latest or not attempt or self._latest_error.created > latest.started:
                attempt = failed_attempt
        if attempt:
            yield from self._switch_attempt(attempt)
            yield from self._read_uncommitted(attempt)

    def follow(self) -> Iterator[LogChunk]:
        """Yield the log as it grows, until it is committed, the trial ends in an error, or the run stops."""
        idle_since: float | None = None
        while True:
            progress = load_progress(self._store, self._run)
            yield from self.read_available()
            if self._has_evidence or (progress and get_run_state(progress) != "running"):
                return
            # An error from before a resume is retried. So may a newer one be, until a marker would have appeared.
            # A run has no progress only while it is being stored.
            is_idle = not progress or (self._latest_error and self._latest_error.created >= progress.started)
            idle_since = (idle_since or time.monotonic()) if is_idle and not self._running else None
            if idle_since and time.monotonic() - idle_since > 2 * live.UPLOAD_INTERVAL_SECONDS:
                return
            time.sleep(_POLL_SECONDS)

    def _get_key(self, name: str) -> str:
        return layout.get_trial_key(self._run, self._trial, name)

    def _switch_attempt(self, attempt: str) -> Iterator[LogChunk]:
        """Yield the rest of the previous attempt's log."""
        previous, self._attempt = self._attempt, attempt
        if previous and previous != attempt:
            yield from self._read_uncommitted(previous)

    def _read_uncommitted(self, attempt: str) -> Iterator[LogChunk]:
        offset = self._offsets.get(attempt, 0)
        for data in live.iter_live_chunks(self._store, self._run, self._trial, attempt, self._name, offset):
            self._offsets[attempt] = offset = offset + len(data)
            yield LogChunk(attempt, data)
        # A failed attempt's logs are stored after its error.
        if attempt not in self._ended_attempts and self._store.exists(key := self._get_key(f"{attempt}/{self._name}")):
            self._ended_attempts.add(attempt)
            yield from self._read_stored(attempt, key, None)

    def _read_stored(self, attempt: str, key: str, digest: str | None) -> Iterator[LogChunk]:
        with tempfile.TemporaryDirectory(dir=get_scratch_root(None)) as directory:
            path = Path(directory, "log")
            download_verified(self._store, key, digest, path) if digest else self._store.download(key, path)
            with path.open("rb") as file:
                file.seek(self._offsets.get(attempt, 0))
                while data := file.read(_CHUNK_BYTES) + file.readline(_CHUNK_BYTES):
                    self._offsets[attempt] = file.tell()
                    yield LogChunk(attempt, data)

    def _find_latest_error(self) -> tuple[str, TrialError] | None:
        keys = (key for key in self._store.keys(self._get_key("")) if key.endswith(f"/{layout.ERROR}"))
        errors = [(key.split("/")[-2], error) for key in keys if (error := load_record(self._store, key, TrialError))]
        return max(errors, key=lambda pair: pair[1].created, default=None)
