"""Logging the pulls and builds that a run's workers report."""

import logging
import time
from contextlib import suppress

from evalfleet.errors import StoreError
from evalfleet.records.base import load_record
from evalfleet.records.plan import Plan
from evalfleet.runs.activity import FILE_NAME, Activity
from evalfleet.store import Store, layout

logger = logging.getLogger(__name__)
_READ_INTERVAL_SECONDS = 1.0


class ActivityFollower:
    """Logs the lines that are written after it is created."""

    def __init__(self, store: Store, plan: Plan) -> None:
        self._store, self._key = store, layout.get_run_key(plan.run, FILE_NAME)
        self._is_enabled = any(task.has_image for task in plan.tasks)
        self._line_count = self._load_activity().line_count
        self._next_read = 0.0

    def log_new_lines(self) -> None:
        if time.monotonic() < self._next_read:
            return
        self._next_read = time.monotonic() + _READ_INTERVAL_SECONDS
        activity = self._load_activity()
        if activity.line_count > self._line_count:
            for line in activity.lines[self._line_count - activity.line_count :]:
                logger.info("%s", line)
            self._line_count = activity.line_count

    def _load_activity(self) -> Activity:
        with suppress(StoreError):
            if self._is_enabled and (activity := load_record(self._store, self._key, Activity)):
                return activity
        return Activity()
