"""Storing similar bases once.

Tasks that are commits of one repository have nearly the same files and dependencies. So among the `cache_setup` tasks
of a suite that have the same setup, the first base is stored whole, and each later one as a delta from it.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from evalfleet.errors import CorruptDataError
from evalfleet.records.base import load_record
from evalfleet.records.evidence import BaseSnapshot
from evalfleet.records.task import Task
from evalfleet.store.blobs import claim_blobs, put_blob
from evalfleet.store.deltas import write_delta
from evalfleet.workers.runtime.context import JobContext

_MIN_ARCHIVE_BYTES = 1 << 17
# A base that has drifted further from the reference becomes the new reference.
_MAX_DELTA_RATIO = 0.5


class BaseUploader:
    """Uploads the archives of one base."""

    def __init__(self, context: JobContext, task: Task, parent: BaseSnapshot | None) -> None:
        self._context, self._task = context, task
        self.references = list(parent.references) if parent else []
        """The blobs that its deltas need. The base's record must name them, or garbage collection would remove them."""

    def put_archive(self, archive: Path) -> str:
        """Store `archive` and return its digest. Its file name tells a workspace from a HOME."""
        context, task = self._context, self._task
        if not task.cache_setup or archive.stat().st_size < _MIN_ARCHIVE_BYTES:
            return put_blob(context.store, archive, run=context.plan.run)
        group = json.dumps([context.plan.name, task.repo_setup, task.setup, archive.name])
        key = f"bases/reference-{hashlib.sha256(group.encode()).hexdigest()}.json"
        # Slots that finish setup together must not each store a whole base.
        with context.cache.hold_lock(key, context.check_stop):
            with suppress(CorruptDataError):
                if (record := load_record(context.store, key, BaseSnapshot)) and (
                    digest := self._put_delta(archive, record.workspace)
                ):
                    return digest
            digest = put_blob(context.store, archive, run=context.plan.run)
            context.store.put(key, BaseSnapshot(workspace=digest).encode())
            return digest

    def _put_delta(self, archive: Path, reference: str) -> str | None:
        store, run, delta = self._context.store, self._context.plan.run, archive.with_suffix(".delta")
        if not claim_blobs(store, run, [reference]) or not write_delta(store, archive, reference, delta):
            return None
        if delta.stat().st_size > archive.stat().st_size * _MAX_DELTA_RATIO:
            return None
        self.references = sorted({*self.references, reference})
        return put_blob(store, delta, run=run)
