"""Finding runs in a store and reading them."""

import re
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from evalfleet.errors import CorruptDataError, UsageError
from evalfleet.filesystem.scratch import get_scratch_root
from evalfleet.records.base import Record, commit_record, load_record
from evalfleet.records.plan import Plan
from evalfleet.records.results import OUTCOME_ADAPTER, Outcome, Progress, Results
from evalfleet.store import Store, layout

_TIMESTAMP = re.compile(r"\d{8}-\d{6}")


class StoreIdentity(Record):
    id: str


def get_store_id(store: Store) -> str:
    """Return the store's random id, which is independent of the URL that it is opened by."""
    identity = load_record(store, layout.IDENTITY, StoreIdentity)
    return (identity or commit_record(store, layout.IDENTITY, StoreIdentity(id=secrets.token_hex(8)))).id


def list_run_ids(store: Store) -> list[str]:
    """Return the run ids, newest first. A name without a timestamp sorts last, so it is never `latest`."""
    runs = set(store.list_directories("runs/")) - list_deleted_runs(store)
    return sorted(runs, key=lambda run: (get_run_timestamp(run), run), reverse=True)


def list_deleted_runs(store: Store) -> set[str]:
    """Return the runs that were deleted, but whose files are still stored."""
    return {key.removeprefix(layout.TOMBSTONES).removesuffix(".json") for key in store.keys(layout.TOMBSTONES)}


def get_run_timestamp(run: str) -> str:
    """Return the timestamp prefix of the id `run`, or an empty string if it has none."""
    return match[0] if (match := _TIMESTAMP.match(run)) else ""


def find_run(store: Store, name: str, *, skip_calibrations: bool = False) -> Plan:
    """Return the plan for `name`: an id, a unique prefix or `latest`. `skip_calibrations` affects only `latest`."""
    ids = list_run_ids(store)
    if name == "latest":
        for timestamp in dict.fromkeys(map(get_run_timestamp, ids)):
            loaded = (
                load_record(store, layout.get_run_key(run, layout.PLAN), Plan)
                for run in ids
                if get_run_timestamp(run) == timestamp
            )
            if plans := [plan for plan in loaded if plan and not (skip_calibrations and plan.kind == "calibration")]:
                return max(plans, key=lambda plan: plan.created)
        exception = " but calibrations" if ids and skip_calibrations else ""
        raise UsageError(f"{store.url} holds no runs{exception}; check --store")
    return load_plan(store, resolve_run_id(store, ids, name))


def resolve_run_id(store: Store, ids: list[str], name: str) -> str:
    """Return the item of `ids` that equals `name` or else is the only one with that prefix."""
    matches = [name] if name in ids else [run for run in ids if run.startswith(name)]
    if len(matches) > 1:
        raise UsageError(f"'{name}' matches {len(matches)} runs ({', '.join(matches[:3])}); give more of the id")
    if not matches:
        raise _create_missing_run_error(store, name)
    return matches[0]


def _create_missing_run_error(store: Store, name: str) -> UsageError:
    return UsageError(f"no run '{name}' in {store.url}; `evalfleet runs` lists them")


def load_plan(store: Store, run: str) -> Plan:
    plan = None if "/" in run else load_record(store, layout.get_run_key(run, layout.PLAN), Plan)
    if plan is None:
        raise _create_missing_run_error(store, run)
    return plan


def load_results(store: Store, run: str) -> Results | None:
    return load_record(store, layout.get_run_key(run, layout.RESULTS), Results)


def load_progress(store: Store, run: str) -> Progress | None:
    return load_record(store, layout.get_run_key(run, layout.PROGRESS), Progress)


def iter_aggregated_outcomes(store: Store, run: str) -> Iterator[Outcome]:
    """Yield the outcomes in trials.jsonl, as of the last aggregation, in plan order."""
    key = layout.get_run_key(run, layout.TRIALS)
    if not store.exists(key):
        return
    try:
        with tempfile.TemporaryDirectory(dir=get_scratch_root(None)) as directory:
            store.download(key, copy := Path(directory, layout.TRIALS))
            with copy.open("rb") as lines:
                yield from map(OUTCOME_ADAPTER.validate_json, lines)
    except ValidationError:
        raise CorruptDataError(f"{key} is corrupt; `evalfleet resume` rebuilds it from the grades") from None
