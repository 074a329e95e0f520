"""`compare_runs`: the case-by-case comparison that `evalfleet diff` prints."""

import os
from dataclasses import dataclass, field
from functools import cache
from math import inf
from typing import Any

from evalfleet.errors import UsageError
from evalfleet.producer.api.run import Run, get_broker_url, get_store_url
from evalfleet.producer.dispatch.confirmation import confirm_regressions
from evalfleet.producer.dispatch.dispatcher import Dispatcher
from evalfleet.producer.dispatch.status import ProgressCallback
from evalfleet.producer.planning.arguments import require_prerequisite
from evalfleet.producer.planning.comparison import choose_arm_pairs, load_comparable, resolve_results
from evalfleet.reports.analysis.diff import compare_arms
from evalfleet.reports.analysis.gate import check_comparable, filter_gated
from evalfleet.reports.formats.document import Block, Heading
from evalfleet.reports.views.diff_report import build_diff_document, build_diff_report
from evalfleet.reports.views.evaluation import evaluate_diff
from evalfleet.store import open_store


@dataclass(frozen=True, kw_only=True)
class RunComparison:
    """The keys of `evalfleet diff --json`. The lists hold case ids, over the gated pairs of arms."""

    format: int
    base: str
    new: str
    exit_code: int
    reasons: list[str]
    regressions: list[str]
    unconfirmed: list[str]
    cleared: list[str]
    new_passes: list[str]
    flappy: list[str]
    errored: list[str]
    added: list[str]
    removed: list[str]
    not_run: list[str]
    pairs: list[dict[str, Any]]
    terminal: list[Block] = field(repr=False)
    page: list[Block] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("terminal", "page")}


def compare_runs(
    base: Run | str | os.PathLike[str],
    new: Run | str | os.PathLike[str],
    *,
    base_arm: str | int | None = None,
    new_arm: str | int | None = None,
    allow_mismatch: bool = False,
    store: str | os.PathLike[str] | None = None,
    confirm: bool = False,
    max_reruns: int | None = None,
    max_cost: float | None = None,
    broker: str | None = None,
    detach: bool = False,
    jobs: int | None = None,
    sandbox_ack: bool = False,
    on_progress: ProgressCallback | None = None,
) -> RunComparison:
    """Compare `new` with `base`. Each is a `Run`, a run's name, a results.json or a verdicts.jsonl.

    Nothing runs unless `confirm` is set. The parameters after it apply to its reruns, which are stored with `new`.
    """
    options = {"--max-reruns": max_reruns, "--max-cost": max_cost, "--jobs": jobs}
    require_prerequisite(
        "--confirm", confirm, {name: value is not None for name, value in options.items()} | {"--detach": detach}
    )
    for name, value in options.items():
        if value is not None and not 0 < value < inf:
            raise UsageError(f"{name}: give a number above 0, not {value}")
    source = new if isinstance(new, Run) else base
    get_store = cache(lambda: open_store(get_store_url(store, source)))
    # A `Run` caches its results, which reruns may have changed since.
    before, after = (
        load_comparable(run.store, run.plan) if isinstance(run, Run) else resolve_results(run, get_store)
        for run in (base, new)
    )
    pairs = choose_arm_pairs(before, after, base_arm, new_arm)
    comparisons = [compare_arms(before, after, pair) for pair in pairs]
    if not allow_mismatch:
        check_comparable(before.run, comparisons)
    if confirm and any(comparison.unconfirmed for comparison in filter_gated(comparisons)):
        dispatcher = Dispatcher(
            get_store_url(store, source), get_broker_url(broker, source), detach, jobs, sandbox_ack, on_progress
        )
        after = confirm_regressions(dispatcher, before, after.run, pairs, max_reruns=max_reruns, max_cost=max_cost)
        comparisons = [compare_arms(before, after, pair) for pair in pairs]
    gate = evaluate_diff(after, comparisons)
    title, body = Heading(f"From {before.run} to {after.run}", 1), list(build_diff_report(before, after, comparisons))
    document: dict[str, Any] = build_diff_document(before, after, comparisons, gate)
    return RunComparison(**document, terminal=[title, *body, *gate.to_blocks()], page=[title, *gate.to_blocks(), *body])
