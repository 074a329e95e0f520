"""Publishing a running trial's marker and growing logs. `core/runs/live.py` describes the objects and reads them."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from evalfleet.errors import StoreError
from evalfleet.masking import Masker
from evalfleet.runs import live
from evalfleet.store import Store, layout

logger = logging.getLogger(__name__)
MAX_CHUNK_BYTES = 4 << 20
# The trial's result must not wait for a store that does not respond.
_CLEANUP_TIMEOUT_SECONDS = 3.0


@dataclass
class _LogSource:
    attempt: str
    directory: Path
    get_secrets: Callable[[], dict[str, str]] | None
    """None once the agent has ended."""
    offsets: dict[str, int] = field(default_factory=dict)
    unsent: dict[str, bytes] = field(default_factory=dict)
    """Chunks whose upload failed. It may have succeeded unacknowledged, so a retry must send the same bytes."""


class LivePublisher:
    """A thread that writes nothing during its first interval, and deletes what it wrote when the block ends."""

    def __init__(self, store: Store, run: str, trial: str, worker: str) -> None:
        self._store, self._run, self._trial, self._worker = store, run, trial, worker
        self._marker_key = live.get_marker_key(run, trial, time.time())
        self._sources: list[_LogSource] = []
        self._marker_time, self._marker_content = 0.0, object()
        self._secrets_lock, self._has_ended = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._publish_until_ended, name="live", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        self._thread.join(_CLEANUP_TIMEOUT_SECONDS)

    @contextmanager
    def publish_logs(self, attempt: str, directory: Path, get_secrets: Callable[[], dict[str, str]]) -> Iterator[None]:
        """Upload the `LIVE_FILES` in `directory`. `get_secrets` returns the variables to mask, during the block."""
        self._sources.append(source := _LogSource(attempt, directory, get_secrets))
        try:
            yield
        finally:
            with self._secrets_lock:
                source.get_secrets = None

    def _publish_until_ended(self) -> None:
        if self._has_ended.wait(live.UPLOAD_INTERVAL_SECONDS):
            return
        while not self._has_ended.is_set():
            next_time = time.monotonic() + live.UPLOAD_INTERVAL_SECONDS
            with _ignore_store_errors():
                self._publish(next_time)
            self._has_ended.wait(max(0, next_time - time.monotonic()))
        with _ignore_store_errors():
            self._store.delete(self._marker_key)
        for source in self._sources:
            if source.offsets or source.unsent:
                with _ignore_store_errors():
                    prefix = layout.get_trial_key(self._run, self._trial, f"{source.attempt}/{layout.LIVE}")
                    self._store.delete_prefix(prefix)

    def _publish(self, deadline: float) -> None:
        marker = live.RunningMarker(worker=self._worker)
        for source in self._sources[-1:]:
            for name in layout.LIVE_FILES:
                while self._upload_chunk(source, name) and time.monotonic() < deadline:
                    pass
            marker.attempt, marker.files = source.attempt, list(source.offsets)
        is_due = time.monotonic() - self._marker_time >= live.HEARTBEAT_TIMEOUT_SECONDS / 4
        if is_due or (marker.attempt, marker.files) != self._marker_content:
            self._store.put(self._marker_key, marker.encode())
            self._marker_time, self._marker_content = time.monotonic(), (marker.attempt, marker.files)

    def _upload_chunk(self, source: _LogSource, name: str) -> bool:
        """Return whether the file may have another chunk ready."""
        offset = source.offsets.get(name, 0)
        if not (chunk := source.unsent.get(name) or self._read_chunk(source, name, offset)):
            return False
        source.unsent[name] = chunk
        self._store.put(layout.get_live_chunk_key(self._run, self._trial, source.attempt, name, offset), chunk)
        source.offsets[name] = offset + len(source.unsent.pop(name))
        return len(chunk) > MAX_CHUNK_BYTES // 2

    def _read_chunk(self, source: _LogSource, name: str, offset: int) -> bytes:
        with suppress(FileNotFoundError), self._secrets_lock:
            # The size is read first: a secret is registered before the agent can print it.
            size = (source.directory / name).stat().st_size
            if source.get_secrets and size > offset:
                return read_masked_chunk(source.directory / name, offset, size, Masker(source.get_secrets()))
        return b""


def read_masked_chunk(path: Path, offset: int, size: int, masker: Masker) -> bytes:
    """Return the complete lines from `offset` to at most `size`, masked as they will be in the complete file."""
    margin = masker.max_secret_length
    start, end = max(0, offset - margin), min(size, offset + MAX_CHUNK_BYTES + margin)
    with path.open("rb") as file:
        file.seek(start)
        window = file.read(end - start)
    chunk = masker.mask_bytes(window)[offset - start : masker.find_incomplete_secret(window)]
    lines = chunk[: chunk.rfind(b"\n") + 1]
    return lines or (chunk if len(chunk) >= MAX_CHUNK_BYTES else b"")


@contextmanager
def _ignore_store_errors() -> Iterator[None]:
    try:
        yield
    except (StoreError, OSError) as error:
        logger.debug("cannot update a live transcript: %s", error)
