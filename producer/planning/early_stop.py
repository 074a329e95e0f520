"""Planning --early-stop."""

import hashlib
import secrets
from collections.abc import Iterator
from itertools import accumulate, groupby, product
from operator import attrgetter

from evalfleet.compressed_sequence import iter_sorted
from evalfleet.errors import UsageError
from evalfleet.records.plan import EarlyStop, Plan
from evalfleet.reports.analysis.diff import get_gated_indices, pair_arms
from evalfleet.rows.batch import Batch, Row, RowTrial, load_batch, put_batch
from evalfleet.runs.baseline import load_baseline
from evalfleet.store import Store
from evalfleet.workers.aggregate import compute_results
from evalfleet.workers.decisions.early_stop import create_monitor
from evalfleet.workers.jobs import load_outcomes

# A batch holds this fraction of the trials before it, which bounds both the number of batches and the overshoot.
_BATCH_FRACTION = 0.05
_MAX_BATCH_BYTES = 1 << 20


def plan_early_stop(store: Store, plan: Plan) -> Plan:
    """Return `plan`, which must already have its gate, with a seeded order."""
    if plan.rows and plan.rows.subject.kind == "outputs":
        raise UsageError("--early-stop needs a subject that is run; the trials of --outputs have already happened")
    pairs, seed = [], secrets.randbits(32)
    if base := load_baseline(store, plan):
        planned, _ = compute_results(store, plan)
        pairs = [pair for pair in pair_arms(base, planned) if pair[1] in get_gated_indices(planned.arms)]
    elif len(plan.arms) == 1:
        raise UsageError("--early-stop needs a comparison to decide; give two or more arms, or --baseline")
    floors = [*plan.gate.floors, *([] if plan.gate.fail_under is None else ["pass@1"])]
    min_rounds = plan.k if {f"pass@{plan.k}", f"pass^{plan.k}"} & set(floors) else min(1, len(floors))
    if plan.rows:
        plan = plan.replace(
            rows=plan.rows.replace(batches=[put_batch(store, batch) for batch in _shuffle_rows(store, plan, seed)])
        )
    return plan.replace(early_stop=EarlyStop(seed=seed, baseline_pairs=pairs, min_rounds=min_rounds))


def _shuffle_rows(store: Store, plan: Plan, seed: int) -> Iterator[Batch]:
    """Yield batches of whole rows in a seeded order. They start small, since a run stops only between batches."""
    max_size = len(load_batch(store, plan.rows_plan.batches[0]).trials)
    batches = (load_batch(store, digest) for digest in plan.rows_plan.batches)
    # A row whose trials span two batches is in both.
    rows = (next(group) for _, group in groupby((row for batch in batches for row in batch.rows), attrgetter("id")))
    batch, batch_bytes, trial_count = Batch(rows=[], trials=[]), 0, 0
    for row in iter_sorted(Row, rows, lambda row: hashlib.sha256(f"{seed}:{row.id}".encode()).digest()):
        size = min(max_size, max(plan.rows_plan.in_flight, trial_count * _BATCH_FRACTION))
        if len(batch.trials) >= size or batch_bytes > _MAX_BATCH_BYTES:
            yield batch
            batch, batch_bytes = Batch(rows=[], trials=[]), 0
        for repeat, arm in product(range(1, plan.repeats + 1), range(len(plan.arms))):
            batch.trials.append(RowTrial(len(batch.rows), repeat, arm=arm))
            trial_count += 1
        batch.rows.append(row)
        batch_bytes += len(row.input) + len(row.expected)
    yield batch


def limit_to_source(store: Store, regrade: Plan, source: Plan) -> Plan:
    """Return `regrade` without the trials that the early stop of `source` left out."""
    if source.early_stop is None:
        return regrade
    monitor = create_monitor(store, source, load_outcomes(store, source))
    max_steps = source.rows.cases if source.rows else len(source.tasks) * source.repeats
    if monitor and monitor.is_decided:
        max_steps = monitor.step_count
    if regrade.rows:
        counts = accumulate(len(load_batch(store, digest).rows) for digest in regrade.rows.batches)
        batch_count = next(index for index, count in enumerate(counts, 1) if count >= max_steps)
        return regrade.replace(
            early_stop=EarlyStop(seed=source.early_stop.seed, max_steps=max_steps, max_batches=batch_count)
        )
    return regrade.replace(early_stop=EarlyStop(seed=source.early_stop.seed, max_steps=max_steps))
