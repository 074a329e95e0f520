"""Reading a run's baseline and its reruns."""

from evalfleet.errors import StoreError
from evalfleet.records.base import load_record
from evalfleet.records.decisions import RerunLog
from evalfleet.records.plan import Plan
from evalfleet.records.results import Results
from evalfleet.store import Store, layout


def load_baseline(store: Store, plan: Plan) -> Results | None:
    if plan.gate.baseline is None:
        return None
    if (base := load_record(store, key := layout.get_blob_key(plan.gate.baseline), Results)) is None:
        raise StoreError(f"the run's baseline, {key}, is missing from {store.url}")
    return base


def load_rerun_log(store: Store, run: str) -> RerunLog | None:
    return load_record(store, layout.get_run_key(run, layout.RERUNS), RerunLog)
