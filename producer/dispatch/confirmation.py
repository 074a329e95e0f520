"""`diff --confirm`: resuming a run for the reruns that a comparison needs."""

from collections.abc import Sequence

from evalfleet.errors import UsageError
from evalfleet.producer.dispatch.dispatcher import Dispatcher
from evalfleet.producer.dispatch.following import check_not_running, get_results
from evalfleet.producer.dispatch.start_lock import acquire_start_lock, open_start_scope
from evalfleet.records.results import Results
from evalfleet.reports.analysis.diff import ArmPair, compare_arms, get_gated_indices
from evalfleet.runs.baseline import load_rerun_log
from evalfleet.store import layout
from evalfleet.workers.jobs import load_outcomes
lazy from evalfleet.workers.decisions.rerun_log import find_plan, open_confirmations


@open_start_scope()
def confirm_regressions(
    dispatcher: Dispatcher,
    base: Results,
    run: str,
    pairs: Sequence[ArmPair],
    *,
    max_reruns: int | None,
    max_cost: float | None,
) -> Results:
    """Rerun the unconfirmed regressions of `run` from `base`, and return the results of `run` with those reruns."""
    store = dispatcher.store
    if dispatcher.detach and not dispatcher.registry:
        raise UsageError("--detach needs --broker: without a fleet, this process does the work")
    if (plan := find_plan(store, run)) is None:
        raise UsageError(f"--confirm reruns cases of run {run}, which is not in {store.url}; give its --store")
    check_not_running(store, plan, fleet=False)
    dispatcher.check_plan(plan.replace(regrade_of=None))
    acquire_start_lock(store, run)
    cost = sum((outcome.cost or 0) + (outcome.judge_cost or 0) for outcome in load_outcomes(store, plan))
    spent = cost + (log.rerun_cost if (log := load_rerun_log(store, run)) else 0)
    if (limit := plan.max_cost if max_cost is None else max_cost) is not None and spent >= limit:
        raise UsageError(f"run {run} has cost ${spent:.2f}, and its --max-cost is {limit:g}; give a higher one")
    if limit != plan.max_cost:
        store.put(layout.get_run_key(run, layout.PLAN), (plan := plan.replace(max_cost=limit)).encode())
    results = get_results(store, plan)
    gated = [pairs[index] for index in get_gated_indices([results.arms[arm] for _, arm in pairs])]
    suspected = [(pair, comparison) for pair in gated if (comparison := compare_arms(base, results, pair)).unconfirmed]
    open_confirmations(store, plan, base, suspected, planned_cost=cost, max_reruns=max_reruns, renew_budget=True)
    return dispatcher.resume_run(plan, only_reruns=True) or get_results(store, plan)
