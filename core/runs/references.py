"""The mark phase of garbage collection: the blobs and the other runs that each stored run refers to.

Marking is conservative. Any SHA-256 in a record counts as a reference, whichever field holds it.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from evalfleet.errors import CorruptDataError
from evalfleet.records.base import Record, decode_record, load_record
from evalfleet.records.decisions import RerunLog
from evalfleet.records.evidence import BaseSnapshot, Evidence
from evalfleet.records.plan import Plan
from evalfleet.records.results import Progress, Results
from evalfleet.runs.lookup import load_progress
from evalfleet.store import Store, layout
from evalfleet.store.listing import ObjectInfo

DIGEST = re.compile(r"(?<![0-9a-f])[0-9a-f]{64}(?![0-9a-f])")
_RUN_ID = re.compile(r"[^./\0][^/\0]{0,200}")
_UNMARKED_NAMES = (layout.PROGRESS, layout.STOP, layout.RESULTS, "overview.json")


@dataclass
class RunReferences:
    blobs: set[str] = field(default_factory=set)
    sources: set[str] = field(default_factory=set)
    """The runs whose evidence or outputs it reads."""
    baselines: set[str] = field(default_factory=set)
    """The runs that it repeats trials of, to confirm a regression."""
    live_objects: list[ObjectInfo] = field(default_factory=list)
    """The markers and chunks of its trials, which a killed worker leaves behind."""
    progress: Progress | None = None
    read_evidence: set[int] = field(default_factory=set)
    """A hash of the listing of each evidence record that has been read."""


def find_referrers(roots: Iterable[str], get_references: Callable[[str], RunReferences]) -> dict[str, set[str]]:
    """Return, for each run that `roots` need directly or indirectly, the runs that refer to it."""
    pending, referrers = list(roots), defaultdict[str, set[str]](set)
    root_set = set(pending)
    visited = set(root_set)
    while pending:
        references = get_references(run := pending.pop())
        # A deleted run is never resumed, so it no longer needs its baseline.
        baselines = references.baselines if run in root_set else set()
        # The id of a baseline that came from a file can be any text.
        for target in filter(_RUN_ID.fullmatch, (references.sources | baselines) - {run}):
            referrers[target].add(run)
            if target not in visited:
                visited.add(target)
                pending.append(target)
    return dict(referrers)


class ReferenceScanner:
    """Raises `CorruptDataError` for a record that cannot be read, since its references are then unknown."""

    def __init__(self, store: Store, blobs: Collection[str] = ()) -> None:
        """Only references to `blobs` are kept."""
        self._store, self._blobs = store, blobs
        self._scanned: dict[str, RunReferences] = {}
        self._baseline_runs: dict[str, str] = {}
        self.on_activity: Callable[[], object] = lambda: None
        """Called at least once for each request, to renew a lock."""

    def read_plan(self, run: str) -> RunReferences:
        """Return the references of the plan and the reruns. They lead to every run that its evidence refers to."""
        self.on_activity()
        references = RunReferences()
        for name in (layout.PLAN, layout.RERUNS):
            self._read_record(layout.get_run_key(run, name), references)
        return references

    def scan_run(self, run: str) -> RunReferences:
        """Return all references of `run`. A repeated call reads only what may have changed."""
        self.on_activity()
        progress, previous = load_progress(self._store, run), self._scanned.get(run)
        references = self._scanned.setdefault(run, RunReferences())
        prefix = layout.get_run_key(run, "")
        # Even after a run has ended, a worker that has not noticed can store a blob, but it claims it first.
        is_unchanged = previous and progress and progress == previous.progress and progress.state != "running"
        if not is_unchanged:
            references.progress, references.live_objects = progress, []
        keys, has_objects = [], False
        for item in self._store.list_objects(prefix + layout.CLAIMS if is_unchanged else prefix):
            self.on_activity()
            has_objects = True
            if self._classify_object(item, item.key.removeprefix(prefix), references):
                keys.append(item.key)
        if has_objects and not is_unchanged and prefix + layout.PLAN not in keys:
            self._check_plan_exists(run)
        with ThreadPoolExecutor(self._store.parallelism) as pool:
            for _ in pool.map(lambda key: self._read_record(key, references), keys, buffersize=64):
                self.on_activity()
        return references

    def _classify_object(self, item: ObjectInfo, name: str, references: RunReferences) -> bool:
        """Record what the listing alone shows. Return whether the object must be read."""
        if name.startswith(layout.CLAIMS):
            references.blobs.add(name.removeprefix(layout.CLAIMS))
        elif name.startswith(layout.RUNNING) or layout.is_live_chunk(item.key):
            references.live_objects.append(item)
        elif name.endswith(f"/{layout.EVIDENCE}"):
            is_new = hash(item) not in references.read_evidence
            references.read_evidence.add(hash(item))
            return is_new
        else:
            return name.endswith(".json") and name not in _UNMARKED_NAMES and not name.startswith("trials/")
        return False

    def _check_plan_exists(self, run: str) -> None:
        """Raise `CorruptDataError` unless `run` was stored or deleted during its listing."""
        key = layout.get_run_key(run, layout.PLAN)
        is_explained = self._store.exists(key) or self._store.exists(layout.get_tombstone_key(run))
        if not is_explained and any(self._store.keys(layout.get_run_key(run, ""))):
            raise CorruptDataError(f"{key} is missing")

    def _read_record(self, key: str, references: RunReferences) -> None:
        if (data := self._store.get(key)) is None:
            return
        name = key.split("/", 2)[2]
        if name == layout.PLAN:
            plan = decode_record(Plan, data, key)
            references.sources.update(filter(None, [plan.regrade_of]))
            if plan.gate.baseline and (baseline := self._get_baseline_run(plan.gate.baseline)):
                references.baselines.add(baseline)
        elif name == layout.RERUNS:
            references.baselines.update(item.base for item in decode_record(RerunLog, data, key).confirmations)
        elif name.endswith(f"/{layout.EVIDENCE}"):
            references.sources.add(decode_record(Evidence, data, key).run)
        else:
            decode_record(BaseSnapshot if name.startswith("bases/") else Record, data, key)
        references.blobs.update(digest for digest in DIGEST.findall(data.decode()) if digest in self._blobs)

    def _get_baseline_run(self, digest: str) -> str | None:
        if digest not in self._baseline_runs and (
            results := load_record(self._store, layout.get_blob_key(digest), Results)
        ):
            self._baseline_runs[digest] = results.run
        return self._baseline_runs.get(digest)
