"""The dispatchers' interface to a run of either workload: numbered jobs, their requirements and their outcomes.

The numbers after those of the planned jobs are rerun jobs, which confirm suspected regressions.
"""

from array import array
from collections.abc import Collection, Iterable

from evalfleet.compressed_sequence import CompressedSequence
from evalfleet.records.plan import Plan
from evalfleet.records.results import Outcome
from evalfleet.runs.baseline import load_baseline, load_rerun_log
from evalfleet.store import Store
from evalfleet.workers.runtime.workload import Backlog, JobControl, JobResult, Workload
lazy from evalfleet.reports.analysis.diff import compare_arms, pair_arms
lazy from evalfleet.reports.analysis.early_stopping import iter_trial_order
lazy from evalfleet.reports.analysis.gate import get_gated_indices
lazy from evalfleet.workers.decisions import row_reruns, trial_reruns
lazy from evalfleet.workers.decisions.early_stop import create_monitor, load_batch_outcomes
lazy from evalfleet.workers.decisions.rerun_log import open_confirmations, retry_errors, update_rerun_log
lazy from evalfleet.workers.rows import jobs as row_jobs
lazy from evalfleet.workers.runtime.machine import Machine
lazy from evalfleet.workers.trials import jobs as trial_jobs


def get_workload(plan: Plan) -> Workload:
    if plan.rows:
        return row_jobs
    return trial_jobs


def create_full_backlog(plan: Plan) -> Backlog:
    return Backlog(array("I", _iter_job_order(plan)))  # a tenth of the size of a list


def _iter_job_order(plan: Plan) -> Iterable[int]:
    if plan.early_stop and not plan.rows:  # rows are shuffled before they are batched
        return iter_trial_order(plan, plan.early_stop)
    return range((plan.early_stop and plan.early_stop.max_batches) or get_workload(plan).count_jobs(plan))


def load_remaining_backlog(store: Store, plan: Plan, *, only_reruns: bool = False) -> Backlog:
    """Return the jobs that have no outcome or an error, else the rerun jobs. A pass or a fail is never repeated."""
    backlog = get_workload(plan).load_backlog(store, plan)
    if plan.early_stop:
        monitor = create_monitor(store, plan, outcomes := load_outcomes(store, plan, backlog.outcomes))
        backlog.outcomes = CompressedSequence(Outcome, (outcome for outcome in outcomes if outcome.status != "error"))
        remaining = set() if monitor and monitor.is_decided else set(backlog.jobs)
        backlog.jobs = [job for job in _iter_job_order(plan) if job in remaining]
    if only_reruns:
        backlog.jobs = []
    if load_rerun_log(store, plan.run):
        backlog.counts.cost += update_rerun_log(store, plan.run, retry_errors).rerun_cost
        backlog.jobs = backlog.jobs or plan_rerun_jobs(store, plan, backlog.outcomes)
    return backlog


def plan_rerun_jobs(store: Store, plan: Plan, known_outcomes: Iterable[Outcome] = ()) -> list[int]:
    """Return the jobs to run once no other is left. Call it again after them, until it returns none."""
    log = load_rerun_log(store, plan.run)
    if plan.gate.max_reruns != 0 and (base := load_baseline(store, plan)):
        results, outcomes = get_workload(plan).compute_results(store, plan, known_outcomes, "incomplete", "")
        if monitor := create_monitor(store, plan, outcomes):
            monitor.update_results(results)
        gated = get_gated_indices(results.arms)
        compared = [(pair, compare_arms(base, results, pair)) for pair in pair_arms(base, results) if pair[1] in gated]
        suspected = [(pair, comparison) for pair, comparison in compared if comparison.unconfirmed]
        # After a significant drop, no rerun could change the exit code.
        if results.state == "finished" and suspected and not any(comparison.is_drop for _, comparison in compared):
            cost = sum((outcome.cost or 0) + (outcome.judge_cost or 0) for outcome in outcomes)
            log = open_confirmations(
                store, plan, base, suspected, planned_cost=cost, max_reruns=plan.gate.max_reruns, renew_budget=False
            )
    if log is None:
        return []
    first_job = get_workload(plan).count_jobs(plan)
    return [first_job + job for job in (row_reruns if plan.rows else trial_reruns).list_jobs(plan, log)]


def load_outcomes(store: Store, plan: Plan, known_outcomes: Iterable[Outcome] = ()) -> Collection[Outcome]:
    return get_workload(plan).load_outcomes(store, plan, known_outcomes)


def is_rerun_job(plan: Plan, job: int) -> bool:
    return job >= get_workload(plan).count_jobs(plan)


def _resolve_job(plan: Plan, job: int) -> tuple[Plan, int]:
    """Return the plan to run `job` with, and the planned job that it is or that it repeats."""
    if not is_rerun_job(plan, job):
        return plan, job
    # The rerun of a regrade runs the subject too.
    return plan.replace(regrade_of=None) if plan.regrade_of else plan, job - get_workload(plan).count_jobs(plan)


def get_job_requirements(plan: Plan, job: int) -> tuple[str, ...]:
    return get_workload(plan).get_requirements(*_resolve_job(plan, job))


def get_job_label(plan: Plan, job: int) -> str:
    label = get_workload(plan).get_label(*_resolve_job(plan, job))
    return label if not is_rerun_job(plan, job) else "reruns" if plan.rows else f"reruns of {label}"


def run_job(machine: Machine, plan: Plan, job: int, control: JobControl) -> JobResult:
    if is_rerun_job(plan, job):
        return _run_rerun_job(machine, plan, job, control, None)
    result = get_workload(plan).run_job(machine, plan, job, control)
    if plan.rows and plan.early_stop:
        result.outcomes += filter(None, load_batch_outcomes(machine.store, plan, job))
    return result


def abandon_job(machine: Machine, plan: Plan, job: int, message: str) -> JobResult:
    """Record `message` as the error of the job's unfinished trials."""
    if is_rerun_job(plan, job):
        return _run_rerun_job(machine, plan, job, JobControl(lambda: None), message)
    return get_workload(plan).abandon_job(machine, plan, job, message)


def _run_rerun_job(machine: Machine, plan: Plan, job: int, control: JobControl, failure: str | None) -> JobResult:
    run = row_reruns.run_job if plan.rows else trial_reruns.run_job
    return run(machine, *_resolve_job(plan, job), control, failure)
