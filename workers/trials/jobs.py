"""The workload of a suite: each job is one trial."""

import secrets
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path

from evalfleet.base_models import Model
from evalfleet.errors import HarnessError
from evalfleet.graders.registry import load_grader_type
from evalfleet.records.evidence import AgentReport, BaseSnapshot, Evidence, Grade, GraderResult, StoredFile, TrialError
from evalfleet.records.plan import Plan, Trial
from evalfleet.records.results import Outcome, OutcomeCounts, Results, RunState
from evalfleet.reports.analysis.answering_models import iter_model_change_flags
from evalfleet.reports.analysis.reused_bases import find_reused_bases
from evalfleet.reports.analysis.summary import summarize_outcomes
from evalfleet.runs.costs import sum_unfinished_costs
from evalfleet.runs.lookup import iter_aggregated_outcomes
from evalfleet.runs.outcomes import create_outcome, delete_stale_summary, load_trial_record, read_outcomes
from evalfleet.store import Store
from evalfleet.workers.runtime.context import JobContext
from evalfleet.workers.runtime.machine import Machine
from evalfleet.workers.runtime.run_limits import BudgetSpentError
from evalfleet.workers.runtime.workload import Backlog, JobControl, JobResult, describe_spent_budget
from evalfleet.workers.trials.live import LivePublisher
from evalfleet.workers.trials.requirements import list_requirements
from evalfleet.workers.trials.trial import record_error, run_trial


def prebuild_models(graders: Iterable[str]) -> None:
    """Build the record and `graders` models once, so that forked children need not each build them."""
    models: list[type[Model]] = [
        Plan,
        BaseSnapshot,
        StoredFile,
        AgentReport,
        Evidence,
        GraderResult,
        Grade,
        OutcomeCounts,
    ]
    models += map(load_grader_type, graders)
    for model in models:
        model.model_rebuild()


def count_jobs(plan: Plan) -> int:
    return plan.trial_count


def get_requirements(plan: Plan, job: int) -> tuple[str, ...]:
    return tuple(map(str, list_requirements(plan, plan.get_trial(job))))


def get_label(plan: Plan, job: int) -> str:
    return plan.get_trial(job).id


def run_job(machine: Machine, plan: Plan, job: int, control: JobControl) -> JobResult:
    context, trial = (
        JobContext(machine, plan, control.check_stop, shared_state=control.shared_state),
        plan.get_trial(job),
    )
    try:
        with context.cleanup, LivePublisher(machine.store, plan.run, trial.id, machine.name) as live:
            record = run_trial(context, trial, live)
    except BudgetSpentError:
        return JobResult(OutcomeCounts(), halt_reason=describe_spent_budget(plan))
    result, limits = _build_job_result(trial, record), context.run_limits
    if isinstance(record, Grade):
        limits.record_grade(trial.arm)
    elif record.model_api:
        result.halt_reason = limits.record_api_error(trial.arm, result.outcomes[0].detail, stop_arm=record.stop_arm)
    elif limits.is_budget_spent():
        result.halt_reason = describe_spent_budget(plan)
    return result


def abandon_job(machine: Machine, plan: Plan, job: int, message: str) -> JobResult:
    context, trial = JobContext(machine, plan, lambda: None), plan.get_trial(job)
    record = load_trial_record(machine.store, plan.run, trial.id)
    if not isinstance(record, Grade):
        record = record_error(context, trial, HarnessError(message), None, secrets.token_hex(6))
    return _build_job_result(trial, record)


def _build_job_result(trial: Trial, record: Grade | TrialError) -> JobResult:
    outcome = create_outcome(trial, record)
    counts = OutcomeCounts(model_errors=int(isinstance(record, TrialError) and record.model_api))
    counts.add_outcome(outcome)
    return JobResult(counts, [outcome])


def load_backlog(store: Store, plan: Plan) -> Backlog:
    delete_stale_summary(store, plan.run)
    backlog, done = Backlog([]), set()
    for outcome in load_outcomes(store, plan, ()):
        if outcome.status != "error":
            done.add(outcome.trial)
            backlog.counts.add_outcome(outcome)
            backlog.outcomes.append(outcome)
    backlog.jobs += (job for job in range(plan.trial_count) if plan.get_trial(job).id not in done)
    return backlog


def load_outcomes(store: Store, plan: Plan, known: Iterable[Outcome]) -> Collection[Outcome]:
    return read_outcomes(store, plan, chain(iter_aggregated_outcomes(store, plan.run), known))


def compute_results(
    store: Store, plan: Plan, known: Iterable[Outcome], incomplete_state: RunState, reason: str
) -> tuple[Results, Collection[Outcome]]:
    stored = load_outcomes(store, plan, known)
    results = summarize_outcomes(plan, [task.name for task in plan.tasks], stored, incomplete_state, reason)
    results.reused_bases = find_reused_bases(store, plan)
    results.red_flags += iter_model_change_flags(plan.arms, stored)
    judge_cost = sum(outcome.judge_cost or 0 for outcome in stored)
    if judge_cost and (results.cost is not None or not any(outcome.tokens for outcome in stored)):
        results.cost = (results.cost or 0) + judge_cost
    is_interrupted = len(stored) < plan.trial_count and incomplete_state != "running"
    if is_interrupted and (cost := sum_unfinished_costs(store, plan.run, {outcome.trial for outcome in stored})):
        results.cost = (results.cost or 0) + cost
    return results, stored


def iter_result_files(store: Store, plan: Plan) -> Iterator[tuple[str, Path]]:
    return iter(())
