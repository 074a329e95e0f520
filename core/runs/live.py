"""Reading running trials: their markers, and the chunks of their logs that workers have uploaded so far.

    runs/<run>/running/<trial>.<start time in ms>.json              rewritten every interval, as a heartbeat
    runs/<run>/trials/<trial>/<attempt>/live/<file>.<byte offset>   a chunk

Masking preserves lengths, so an offset into the chunks is also an offset into the stored file.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime

from pydantic import Field

from evalfleet.records.base import Record, load_record
from evalfleet.records.plan import Plan, Trial
from evalfleet.store import Store, layout

UPLOAD_INTERVAL_SECONDS = 2.0
# Allows for a slow store, and for skew between its clock and the reader's.
HEARTBEAT_TIMEOUT_SECONDS = 20.0


class RunningMarker(Record):
    worker: str
    attempt: str | None = None
    """The latest attempt whose agent has started."""
    files: list[str] = Field(default_factory=list)
    """The files of `attempt` that have a chunk."""


@dataclass(frozen=True)
class RunningTrial:
    trial: str
    started: datetime
    heartbeat: datetime
    key: str = field(repr=False)


def get_marker_key(run: str, trial: str, start_time: float) -> str:
    return layout.get_run_key(run, f"{layout.RUNNING}{trial}.{round(start_time * 1000)}.json")


def list_running_trials(store: Store, run: str, *, include_stale: bool = False) -> list[RunningTrial]:
    """Return the running trials, oldest first, from one listing. A trial is listed from its first heartbeat."""
    prefix, now, markers = layout.get_run_key(run, layout.RUNNING), time.time(), []
    for item in store.list_objects(prefix):
        trial, _, milliseconds = item.key.removeprefix(prefix).removesuffix(".json").rpartition(".")
        if milliseconds.isdecimal() and (include_stale or now - item.modified < HEARTBEAT_TIMEOUT_SECONDS):
            started, heartbeat = (datetime.fromtimestamp(at, UTC) for at in (int(milliseconds) / 1000, item.modified))
            markers.append(RunningTrial(trial, started, heartbeat, item.key))
    # After a takeover, a trial has two markers until the older one expires.
    latest = {marker.trial: marker for marker in sorted(markers, key=lambda marker: marker.started)}
    return sorted(latest.values(), key=lambda marker: marker.started)


def find_running_trial(store: Store, run: str, trial: str, *, include_stale: bool = False) -> RunningTrial | None:
    running = list_running_trials(store, run, include_stale=include_stale)
    return next((marker for marker in running if marker.trial == trial), None)


def load_marker(store: Store, running: RunningTrial) -> RunningMarker | None:
    """Return None if the trial has ended since it was listed."""
    return load_record(store, running.key, RunningMarker)


def iter_live_chunks(store: Store, run: str, trial: str, attempt: str, name: str, offset: int = 0) -> Iterator[bytes]:
    """Yield the uploaded content of the file `name` from `offset`, which is 0 or the end of an earlier chunk."""
    while chunk := store.get(layout.get_live_chunk_key(run, trial, attempt, name, offset)):
        offset += len(chunk)
        yield chunk


def get_transcript_format(plan: Plan, trial: Trial) -> str:
    """Return the format of a transcript that has no report yet. A reader treats an unknown name as plain text."""
    arm = plan.arms[trial.arm]
    return (plan.get_options(arm).transcript_format or "text") if arm.agent == "command" else arm.agent
