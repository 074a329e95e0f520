"""Results of paid work that the store rejected, kept on this machine's disk until it does.

<scratch>/sbx-<uid>/spool/<store id>/<run>/
  trial-<attempt>/evidence.json, files/     an agent's evidence
  rows-<time>-<pid>/segment.json            outputs and verdicts of one batch
"""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from evalfleet.errors import StoreError
from evalfleet.filesystem.scratch import ensure_private_directory, get_scratch_root, hold_file_lock
from evalfleet.records.base import Record, commit_record, decode_record
from evalfleet.records.evidence import Evidence
from evalfleet.rows.journal import Journal, JournalEntry
from evalfleet.runs.lookup import get_store_id
from evalfleet.settings import Settings, load_settings
from evalfleet.store import Store, layout

_SEGMENT = "segment.json"


class _Segment(Record):
    batch: int
    entries: list[JournalEntry]


class Spool:
    """Shared by all of a user's processes on this machine. Adding an entry never waits for a commit."""

    def __init__(self, store: Store) -> None:
        self._store = store
        scratch = ensure_private_directory(get_scratch_root(load_settings(Settings).scratch))
        self.directory = scratch / "spool" / get_store_id(store)

    def list_runs(self) -> list[str]:
        """Return the runs that have spooled results."""
        return sorted({entry.parent.name for entry in self.directory.glob("[!.]*/*")})

    def describe_run(self, run: str) -> str | None:
        """Return where the spooled results of `run` are, or None if it has none."""
        return f"Finished work is kept in {self.directory / run}" if self._list_entries(run) else None

    def add_evidence(self, evidence: Evidence, files: Path) -> None:
        """Move the files of `evidence` from the directory `files` into the spool."""
        with self._create_entry(evidence.run, f"trial-{evidence.attempt}") as entry:
            (entry / "files").mkdir()
            (entry / layout.EVIDENCE).write_bytes(evidence.encode())
            for name in evidence.files:
                shutil.move(files / name, entry / "files" / name)

    def add_rows(self, run: str, batch: int, entries: list[JournalEntry]) -> None:
        with self._create_entry(run, f"rows-{time.time_ns()}-{os.getpid()}") as entry:
            (entry / _SEGMENT).write_bytes(_Segment(batch=batch, entries=entries).encode())

    def commit_run(self, run: str) -> None:
        """Move the spooled results of `run` to the store. Raise StoreError if it does not accept them."""
        if not self._list_entries(run):
            return
        with hold_file_lock(self.directory):
            is_deleted = not self._store.exists(layout.get_run_key(run, layout.PLAN))
            for entry in self._list_entries(run):
                if not is_deleted:
                    self._commit_entry(run, entry)
                # Renamed first, so that a kill leaves no entry with some of its files.
                shutil.rmtree(entry.rename(self.directory / f".{entry.name}"))
            with suppress(OSError):  # an entry may have been added meanwhile
                (self.directory / run).rmdir()

    def _list_entries(self, run: str) -> list[Path]:
        try:
            return sorted((self.directory / run).iterdir())
        except FileNotFoundError:
            return []

    def _commit_entry(self, run: str, entry: Path) -> None:
        if (path := entry / _SEGMENT).exists():
            segment = decode_record(_Segment, path.read_bytes(), str(path))
            with Journal(self._store, run, segment.batch) as journal:
                journal.append(segment.entries)
            return
        path = entry / layout.EVIDENCE
        evidence = decode_record(Evidence, path.read_bytes(), str(path))
        for name in evidence.files:  # put_files() needs a new prefix, and the failed commit may have used this one
            self._store.put(evidence.get_file_key(name), entry / "files" / name)
        commit_record(self._store, layout.get_trial_key(run, evidence.trial, layout.EVIDENCE), evidence)

    @contextmanager
    def _create_entry(self, run: str, name: str) -> Iterator[Path]:
        entry = self.directory / run / name
        partial = self.directory / f".{name}"
        try:
            partial.mkdir(parents=True)
            yield partial
            for path in partial.rglob("*"):
                _sync_path(path)
            while partial.exists():
                with suppress(FileNotFoundError):  # commit_run() removes an empty run directory
                    entry.parent.mkdir(exist_ok=True)
                    partial.rename(entry)
                    _sync_path(entry.parent)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise StoreError(f"neither {self._store.url} nor {self.directory} accepts writes: {error}") from error


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
