"""The documents of the trial view: its details, and its transcript while it runs and afterwards."""

import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from evalfleet.filesystem.scratch import get_scratch_root
from evalfleet.records.evidence import Grade
from evalfleet.records.plan import Plan
from evalfleet.records.task import FULL
from evalfleet.reports.dashboard.transcript_entries import iter_entries
from evalfleet.reports.views.trial_view import TrialView, describe_tool_calls
from evalfleet.runs.live import iter_live_chunks
from evalfleet.store import Store
lazy from evalfleet.transcripts import read_events

_MAX_LIVE_FILES = 8


def build_trial_document(plan: Plan, view: TrialView) -> dict[str, Any]:
    ablation = plan.arms[view.trial.arm].ablation
    evidence, grade = view.evidence, view.record if isinstance(view.record, Grade) else None
    return view.to_document() | {
        "ablation": None if ablation == FULL else ablation,
        "score": grade.score if grade else None,
        "has_scores": bool(grade and any(result.weight for result in grade.grades)),
        "has_evidence": evidence is not None,
        "transcript_format": view.transcript_format,
        "image": evidence.base.image if evidence else None,
        "environment": {
            "agent": evidence.environment if evidence else {},
            "graders": grade.environment if grade else {},
        },
    }


def iter_trial_part(store: Store, run: str, view: TrialView, part: str) -> Iterator[Any]:
    if part != "transcript" or part not in view.parts:
        return view.iter_part(part)
    if view.evidence or not (view.marker and view.marker.attempt):
        return iter_entries(view.iter_transcript())
    live_file = _get_live_file(store, run, view.trial.id, view.marker.attempt, view.get_part_file(part))
    return iter_entries(describe_tool_calls(read_events(live_file.update(), view.transcript_format)))


class _LiveFile:
    """A local copy of a file that a running trial uploads, so that each poll downloads only the new chunks."""

    def __init__(self, store: Store, run: str, trial: str, attempt: str, name: str) -> None:
        self._source, self._lock = (store, run, trial, attempt, name), threading.Lock()
        self._file = tempfile.NamedTemporaryFile(dir=get_scratch_root(None))  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def update(self) -> Path:
        with self._lock:
            self._file.writelines(iter_live_chunks(*self._source, self._file.tell()))
            self._file.flush()
        return Path(self._file.name)


_get_live_file: Callable[..., _LiveFile] = lru_cache(_MAX_LIVE_FILES)(_LiveFile)
