"""The append-only log of a batch's outputs and grades.

runs/<run>/batches/<batch>/<n>.jsonl      create-only segments, numbered from 0; the source of truth
runs/<run>/batches/<batch>/all.jsonl      a compacted prefix of the segments, to save requests

Segment numbers order all writers. A trial's first output and its first pass or fail take precedence.
"""

import io
import json
import threading
from dataclasses import dataclass, field
from functools import cache
from tempfile import SpooledTemporaryFile

from pydantic import TypeAdapter

from evalfleet.errors import StoreError
from evalfleet.records.base import FORMAT, Status
from evalfleet.records.verdict import Verdict
from evalfleet.store import Store, layout

RANK_SIGNAL_PREFIX = "rank:"  # --match rank gives one signal per expected item, named rank:<item>
CRITERION_PREFIX = "criteria."  # of signals and metrics
_MAX_MEMORY_BYTES, _MAX_PARSED_OUTPUT_BYTES = 8 << 20, 2048


@dataclass(slots=True)
class Spend:
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0.0
    """In US dollars; None when unknown."""
    timeouts: int = 0
    """Calls that timed out. `cost` includes an estimate for them, and the token counts do not."""

    def __add__(self, other: Spend) -> Spend:
        cost = None if self.cost is None or other.cost is None else self.cost + other.cost
        tokens = self.input_tokens + other.input_tokens, self.output_tokens + other.output_tokens
        return Spend(*tokens, cost, self.timeouts + other.timeouts)


@dataclass(slots=True)
class Output:
    text: str
    ending: str = "finished"
    detail: str = ""
    seconds: float | None = None
    version: str | None = None
    """The model name in the server's response."""
    refused_settings: list[str] = field(default_factory=list)
    spend: Spend = field(default_factory=Spend)
    reasoning: str = ""
    """From the API's reasoning fields. Reasoning between tags stays in `text`."""


@dataclass(slots=True)
class RowGrade:
    status: Status
    why: str
    ranks: list[int | None] | None = None
    """For --match rank, the 1-based rank of each expected item."""
    spend: Spend = field(default_factory=Spend)
    score: float | None = None
    criteria: dict[str, float] | None = None
    """The verifier's score for each named criterion, from 0 to 1."""

    @classmethod
    def from_verdict(cls, verdict: Verdict) -> RowGrade:
        values = [value for name, value in verdict.signals.items() if name.startswith(RANK_SIGNAL_PREFIX)]
        ranks = [value if isinstance(value, int) else None for value in values]
        criteria = {
            name.removeprefix(CRITERION_PREFIX): value
            for name, value in verdict.signals.items()
            if name.startswith(CRITERION_PREFIX) and isinstance(value, float)
        }
        status: Status = "pass" if verdict.passed else "fail"
        return cls(status, verdict.detail, ranks or None, score=verdict.score, criteria=criteria or None)


@dataclass(slots=True)
class JournalEntry:
    trial: int
    """An index into `Batch.trials`."""
    output: Output | None = None
    verdict: RowGrade | None = None


_get_entry_adapter = cache(lambda: TypeAdapter(JournalEntry))  # built on first use, to keep imports fast


class Journal:
    """Outputs can be large, so they are buffered in a temporary file and read on demand. Small ones stay parsed."""

    def __init__(self, store: Store, run: str, batch: int) -> None:
        self._store, self._prefix = store, layout.get_run_key(run, f"batches/{batch}")
        self._buffer = SpooledTemporaryFile(_MAX_MEMORY_BYTES)  # noqa: SIM115
        self._output_spans: dict[int, tuple[int, int]] = {}
        self._small_outputs: dict[int, Output] = {}
        self._size = self._segment_count = 0
        self._buffer_lock = threading.Lock()  # one thread may append while another reads
        self.grades: dict[int, RowGrade] = {}
        if compacted := store.get(f"{self._prefix}/all.jsonl"):
            self._load_segment(compacted)
        self._compacted_count = self._segment_count
        while segment := store.get(self._next_key):
            self._load_segment(segment)

    def __enter__(self) -> Journal:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._buffer.close()

    @property
    def _next_key(self) -> str:
        return f"{self._prefix}/{self._segment_count}.jsonl"

    def read_output(self, trial: int) -> Output | None:
        if trial in self._small_outputs or trial not in self._output_spans:
            return self._small_outputs.get(trial)
        start, length = self._output_spans[trial]
        with self._buffer_lock:
            self._buffer.seek(start)
            line = self._buffer.read(length)
        return _get_entry_adapter().validate_json(line).output

    def has_output(self, trial: int) -> bool:
        return trial in self._output_spans

    def is_graded(self, trial: int) -> bool:
        return trial in self.grades and self.grades[trial].status != "error"

    def append(self, entries: list[JournalEntry]) -> None:
        """Commit `entries` as the next segment, after reading any that another writer committed first."""
        lines = [_get_entry_adapter().dump_json(entry, exclude_defaults=True) + b"\n" for entry in entries]
        while not self._store.create(self._next_key, _encode_header(self._segment_count + 1) + b"".join(lines)):
            if (segment := self._store.get(self._next_key)) is None:
                raise StoreError(f"{self._next_key} was committed but no longer exists")
            self._load_segment(segment)
        self._segment_count += 1
        for entry, line in zip(entries, lines, strict=True):
            self._apply_entry(entry, line)

    def compact(self) -> None:
        """Write all.jsonl. A stale copy from another writer is valid too: readers continue from its last segment."""
        if self._segment_count > self._compacted_count + 1 and self._size <= _MAX_MEMORY_BYTES:
            with self._buffer_lock:
                self._buffer.seek(0)
                lines = self._buffer.read()
            self._store.put(f"{self._prefix}/all.jsonl", _encode_header(self._segment_count) + lines)

    def _load_segment(self, data: bytes) -> None:
        lines = io.BytesIO(data)
        try:
            header = json.loads(lines.readline())
            if header["format"] != FORMAT:
                raise StoreError(f"{self._prefix} has format {header['format']}, not {FORMAT}; upgrade evalfleet")
            self._segment_count = header["segments"]
            for line in lines:
                self._apply_entry(_get_entry_adapter().validate_json(line), line)
        except ValueError, KeyError, TypeError:
            raise StoreError(f"{self._prefix} in {self._store.url} is corrupt") from None

    def _apply_entry(self, entry: JournalEntry, line: bytes) -> None:
        if entry.output:
            if entry.trial in self._output_spans:
                return
            if len(line) <= _MAX_PARSED_OUTPUT_BYTES:
                self._small_outputs[entry.trial] = entry.output
            self._output_spans[entry.trial] = self._size, len(line)
        if entry.verdict:
            if self.is_graded(entry.trial):
                return
            self.grades[entry.trial] = entry.verdict
        with self._buffer_lock:
            self._buffer.seek(self._size)
            self._size += self._buffer.write(line)


def _encode_header(segment_count: int) -> bytes:
    return b'{"format":%d,"segments":%d}\n' % (FORMAT, segment_count)
