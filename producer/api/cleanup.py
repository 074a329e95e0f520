"""The operations that free space in a store: deleting runs, and garbage collection."""

import math
import os
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import batched

from evalfleet.durations import parse_duration
from evalfleet.errors import CorruptDataError, UsageError
from evalfleet.producer.api.run import Run, get_run_name, get_store_url
from evalfleet.records.base import Record
from evalfleet.runs.live import HEARTBEAT_TIMEOUT_SECONDS, list_running_trials
from evalfleet.runs.lookup import find_run, list_deleted_runs, list_run_ids, load_progress, resolve_run_id
from evalfleet.runs.progress import get_run_state
from evalfleet.runs.references import DIGEST, ReferenceScanner, RunReferences, find_referrers
from evalfleet.store import Store, layout, open_store
from evalfleet.store.listing import ObjectInfo
from evalfleet.store.locks import hold_sweep_lock, list_abandoned_locks

# Short, so that a delete that is being retried cannot outlive the sweep lock.
_RETRY_TIMEOUT_SECONDS = 10
_CACHE_PREFIXES = ("bases/", "images/")


@dataclass(frozen=True)
class RunRemoval:
    run: str
    size: int
    """The bytes under the run's prefix. Blobs are not included."""
    needed_by: list[str] = field(default_factory=list)
    """The runs that refer to it. If there are any, it is only hidden, and its files stay."""


@dataclass(frozen=True)
class Removal:
    """What an operation removes."""

    store: str
    runs: list[RunRemoval]
    blobs: dict[str, int] = field(default_factory=dict)
    """The size of each, by digest."""
    other_objects: dict[str, int] = field(default_factory=dict)
    """The size of each, by key: cache records that name a removed blob, and what killed processes left."""
    is_applied: bool = False

    @property
    def size(self) -> int:
        """The bytes that it frees."""
        run_bytes = sum(run.size for run in self.runs if not run.needed_by)
        return run_bytes + sum(self.blobs.values()) + sum(self.other_objects.values())

    @property
    def is_empty(self) -> bool:
        return not (self.runs or self.blobs or self.other_objects)


type ConfirmCallback = Callable[[Removal], bool]


def delete_runs(
    runs: str | Run | Sequence[str | Run],
    *,
    confirm: ConfirmCallback | None = None,
    store: str | os.PathLike[str] | None = None,
) -> Removal:
    """Delete `runs`, unless `confirm` returns False. Their blobs stay until `collect_garbage`."""
    if not (names := [runs] if isinstance(runs, str | Run) else list(runs)):
        raise UsageError("give at least one run to delete")
    opened = open_store(get_store_url(store, names[0]), _RETRY_TIMEOUT_SECONDS)
    ids, scanner = list_run_ids(opened), ReferenceScanner(opened)
    sizes = {
        run: _measure_run(opened, run)
        for name in map(get_run_name, names)
        # A damaged run can be deleted, so only `latest` needs a plan.
        for run in [find_run(opened, name).run if name == "latest" else resolve_run_id(opened, ids, name)]
    }
    removal = _plan_deletion(opened, sizes, scanner)
    if confirm and not confirm(removal):
        return removal
    with hold_sweep_lock(opened) as lock:
        scanner.on_activity = lock.renew
        removal = _plan_deletion(opened, sizes, scanner)
        for run in sizes:
            lock.renew()
            opened.put(layout.get_tombstone_key(run), Record().encode())
    _remove_run_files(opened, removal.runs)
    return replace(removal, is_applied=True)


def collect_garbage(
    *,
    min_age: str | float = "24h",
    confirm: ConfirmCallback | None = None,
    store: str | os.PathLike[str] | None = None,
) -> Removal:
    """Remove blobs older than `min_age` and deleted runs that no run refers to, unless `confirm` returns False."""
    max_time = time.time() - _parse_age(min_age) if _parse_age(min_age) else math.inf
    opened = open_store(get_store_url(store), _RETRY_TIMEOUT_SECONDS)
    candidates = {
        digest: item.size
        for item in opened.list_objects(layout.BLOBS)
        if DIGEST.fullmatch(digest := item.key.removeprefix(layout.BLOBS)) and item.modified <= max_time
    }
    scanner = ReferenceScanner(opened, candidates)
    blobs, deleted_runs, abandoned = _mark_garbage(opened, candidates, scanner)
    leftovers = {item.key: item.size for item in abandoned if item.modified <= max_time}
    runs = [RunRemoval(run, _measure_run(opened, run)) for run in sorted(deleted_runs)]
    removal = Removal(opened.url, runs, blobs, leftovers | _list_stale_cache_records(opened, blobs, scanner))
    if removal.is_empty or (confirm and not confirm(removal)):
        return removal
    with hold_sweep_lock(opened) as lock, ThreadPoolExecutor(opened.parallelism) as pool:
        # Runs may have started since. Only what both marks found, and so what was confirmed, is removed.
        scanner.on_activity = lock.renew
        blobs, deleted_runs, _ = _mark_garbage(opened, blobs, scanner)
        runs = [run for run in runs if run.run in deleted_runs]
        removal = Removal(opened.url, runs, blobs, leftovers | _list_stale_cache_records(opened, blobs, scanner), True)
        for keys in batched(
            [*removal.other_objects, *map(layout.get_blob_key, blobs)], opened.parallelism, strict=False
        ):
            lock.renew()
            list(pool.map(opened.delete, keys))
    _remove_run_files(opened, runs)
    return removal


def _parse_age(age: str | float) -> float:
    """Unlike a timeout, an age may be zero or in days."""
    text = str(age).strip().lower()
    with suppress(ValueError):
        if not isinstance(age, str) and 0 <= age < math.inf:
            return age
        if float(text.rstrip("smhd")) == 0:
            return 0
    with suppress(ValueError):
        return (
            24 * parse_duration(f"{text[:-1]}h") if text[:-1].isdecimal() and text[-1] == "d" else parse_duration(text)
        )
    raise UsageError(f"--min-age: '{age}' is not a duration; write 0, or a number and a unit, such as 30m, 24h or 7d")


def _measure_run(store: Store, run: str) -> int:
    return sum(item.size for item in store.list_objects(layout.get_run_key(run, "")))


def _plan_deletion(store: Store, sizes: dict[str, int], scanner: ReferenceScanner) -> Removal:
    def read_references(run: str) -> RunReferences:
        try:
            return scanner.read_plan(run)
        except CorruptDataError:  # it may refer to any of them
            return RunReferences(sources=set(sizes))

    for run in sizes:
        scanner.on_activity()
        _check_not_running(store, run)
    referrers = find_referrers(set(list_run_ids(store)) - sizes.keys(), read_references)
    return Removal(store.url, [RunRemoval(run, size, sorted(referrers.get(run, ()))) for run, size in sizes.items()])


def _check_not_running(store: Store, run: str) -> None:
    state = "incomplete"
    with suppress(CorruptDataError):
        state = get_run_state(load_progress(store, run))
    # The heartbeat of a run on another machine can be late while its trials continue.
    if state == "running" or (state == "incomplete" and list_running_trials(store, run)):
        raise UsageError(f"run {run} is running, so nothing was deleted; wait for it, or `evalfleet cancel {run}`")


def _remove_run_files(store: Store, runs: Iterable[RunRemoval]) -> None:
    """No lock is needed: no run refers to these, and their tombstones hide them from any that starts."""
    for run in (item.run for item in runs if not item.needed_by):
        store.delete_prefix(layout.get_run_key(run, ""))
        store.delete(layout.get_tombstone_key(run))


def _mark_garbage(
    store: Store, candidates: dict[str, int], scanner: ReferenceScanner
) -> tuple[dict[str, int], set[str], list[ObjectInfo]]:
    """Return the `candidates` and the deleted runs that nothing refers to, and the objects of killed processes."""
    deleted, scanned = list_deleted_runs(store), list[RunReferences]()

    def scan_run(run: str) -> RunReferences:
        try:
            scanned.append(scanner.scan_run(run))
        except CorruptDataError as error:
            raise CorruptDataError(
                f"{error}. What run {run} refers to is unknown, so nothing was removed; "
                f"restore or remove that file, or `evalfleet delete {run}`"
            ) from None
        return scanned[-1]

    referrers = find_referrers(set(store.list_directories("runs/")) - deleted, scan_run)
    marked = {digest for references in scanned for digest in references.blobs}
    abandoned = [
        item
        for references in scanned
        if get_run_state(references.progress) != "running"
        for item in references.live_objects
        if time.time() - item.modified > HEARTBEAT_TIMEOUT_SECONDS
    ]
    blobs = {digest: size for digest, size in candidates.items() if digest not in marked}
    return blobs, deleted - referrers.keys(), [*abandoned, *list_abandoned_locks(store)]


def _list_stale_cache_records(store: Store, blobs: Collection[str], scanner: ReferenceScanner) -> dict[str, int]:
    """Return the size of each record of a cached base or image that names one of `blobs`, by key."""
    stale = {}
    for item in (item for prefix in _CACHE_PREFIXES if blobs for item in store.list_objects(prefix)):
        scanner.on_activity()
        text = (store.get(item.key) or b"").decode(errors="replace") if item.key.endswith(".json") else ""
        if any(digest in blobs for digest in DIGEST.findall(text)):
            stale[item.key] = item.size
    return stale
