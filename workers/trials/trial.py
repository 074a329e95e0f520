"""Advancing one trial from its stored state to a grade or a recorded error."""

import logging
import secrets
from pathlib import Path

from evalfleet.errors import CorruptDataError, HarnessError, StoppedError, StoreError
from evalfleet.filesystem.scratch import describe_full_disk
from evalfleet.records.base import commit_record, load_record
from evalfleet.records.evidence import AgentReport, Evidence, Grade, TrialError
from evalfleet.records.plan import Plan, Trial
from evalfleet.retry import RetryPolicy, call_with_retry
from evalfleet.runs.costs import CostCheckpoint, sum_attempt_costs
from evalfleet.store import Store, layout
from evalfleet.text import sanitize_text
from evalfleet.workers.agents import get_agent
from evalfleet.workers.agents.monitor import AgentError
from evalfleet.workers.runtime.context import JobContext
from evalfleet.workers.runtime.run_limits import BudgetSpentError
from evalfleet.workers.runtime.versions import EnvironmentMismatchError
from evalfleet.workers.runtime.workload import MachineUnavailableError
from evalfleet.workers.trials.bases import SetupError
from evalfleet.workers.trials.execute import commit_evidence, run_attempt
from evalfleet.workers.trials.grade import GradingError, grade_trial
from evalfleet.workers.trials.live import LivePublisher
from evalfleet.workers.trials.requirements import (
    check_requirements,
    choose_version_arguments,
    list_environment_items,
    list_requirements,
)

logger = logging.getLogger(__name__)
_regrade_sources: dict[str, str | None] = {}


class _RecordedError(Exception):
    def __init__(self, record: TrialError, *, temporary: bool) -> None:
        self.record, self.temporary = record, temporary


def run_trial(context: JobContext, trial: Trial, live: LivePublisher) -> Grade | TrialError:
    """Run the agent unless evidence is committed, then grade unless a grade is. Retry temporary errors.

    Raise `StoreError` if the store is unusable, and `MachineUnavailable` if another machine should run `trial`.
    """
    machine, store, run = context.machine, context.store, context.plan.run
    machine.spool.commit_run(run)
    try:
        evidence = load_record(store, layout.get_trial_key(run, trial.id, layout.EVIDENCE), Evidence)
        if evidence and (committed := load_record(store, layout.get_trial_key(run, trial.id, layout.GRADE), Grade)):
            return committed
    except CorruptDataError as error:
        cause = HarnessError(f"{error}; delete it, then resume the run")
        return record_error(context, trial, cause, None, secrets.token_hex(6))

    def execute_and_grade() -> Grade:
        nonlocal evidence  # once it is committed, a retry repeats only the grading
        context.check_stop()
        if problem := describe_full_disk(machine.backend.scratch):
            raise MachineUnavailableError(problem)
        attempt_id, directory = secrets.token_hex(6), context.create_scratch_directory()
        try:
            environment = _pin_environment(context, trial, evidence)
            with machine.backend.acquire_trial_lock(context.check_stop):
                if evidence is None and context.plan.regrade_of:
                    evidence = _copy_source_evidence(store, run, context.plan.regrade_of, trial)
                elif evidence is None:
                    evidence = _execute_agent(context, trial, attempt_id, directory, environment, live)
                    if evidence.attempt != attempt_id:  # a concurrent attempt committed first
                        directory = context.create_scratch_directory()
                return grade_trial(context, trial, evidence, directory, environment)
        except StoppedError:
            raise
        except Exception as error:
            if isinstance(error, StoreError) and not isinstance(error, CorruptDataError):
                raise  # every other trial would fail in the same way
            cause = _convert_to_harness_error(error)
        record = record_error(context, trial, cause, evidence, attempt_id)
        if evidence is None:
            _store_logs(context, trial, attempt_id, directory)
        raise _RecordedError(record, temporary=cause.temporary)

    try:
        return call_with_retry(
            execute_and_grade,
            # The two delays total half a lease.
            RetryPolicy(max_attempts=3, initial_delay=machine.settings.lease / 6, max_delay=4),
            retry_on=lambda error: isinstance(error, _RecordedError) and error.temporary,
            check_stop=context.check_stop,
        )
    except _RecordedError as error:
        return error.record


def _pin_environment(context: JobContext, trial: Trial, evidence: Evidence | None) -> dict[str, str]:
    """Check this machine against the trial's requirements and the run's pins. Return the pinned values."""
    machine, plan = context.machine, context.plan
    requirements = list_requirements(plan, trial, include_agent=evidence is None)
    check_requirements(machine, requirements)
    items = {item: choose_version_arguments(plan, trial, item) for item in list_environment_items(requirements)}
    try:
        values = machine.environment.pin_items(plan.run, items, context.check_stop)
    except EnvironmentMismatchError as error:
        if machine.in_fleet:
            raise MachineUnavailableError(str(error)) from None
        raise
    return (evidence.environment if evidence else {}) | values


def _execute_agent(
    context: JobContext,
    trial: Trial,
    attempt_id: str,
    directory: Path,
    environment: dict[str, str],
    live: LivePublisher,
) -> Evidence:
    if context.run_limits.is_budget_spent():
        raise BudgetSpentError
    cost_of_retries = _sum_failed_attempt_costs(context.store, context.plan, trial)
    if reason := context.run_limits.get_stop_reason(trial.arm):
        report = AgentReport(cost_of_retries=cost_of_retries)
        raise AgentError(f"not started, since an earlier trial of its arm had this error: {reason}", report)
    checkpoint = CostCheckpoint(context.store, context.plan.run, trial.id, attempt_id)
    try:
        evidence = run_attempt(context, trial, attempt_id, directory, live, checkpoint.set_cost)
    except AgentError as error:
        error.report.cost_of_retries = cost_of_retries
        raise
    except BaseException:
        checkpoint.store_cost()
        raise
    finally:
        checkpoint.cancel()
    evidence.agent.cost_of_retries, evidence.environment = cost_of_retries, environment
    try:
        return commit_evidence(context.store, evidence, directory)
    except CorruptDataError:
        raise
    except StoreError:
        context.machine.spool.add_evidence(evidence, directory)
        raise


def _copy_source_evidence(store: Store, run: str, source: str, trial: Trial) -> Evidence:
    """Commit to `run` the evidence of `source`, or of its own source if it is a regrade that lacks `trial`."""
    while (evidence := load_record(store, layout.get_trial_key(source, trial.id, layout.EVIDENCE), Evidence)) is None:
        if source not in _regrade_sources:  # a plan can be too large to read for each trial
            source_plan = load_record(store, layout.get_run_key(source, layout.PLAN), Plan)
            _regrade_sources[source] = source_plan.regrade_of if source_plan else None
        if (earlier_source := _regrade_sources[source]) is None:
            raise HarnessError(f"run {source} has no evidence for this trial; resume that run, then this one")
        source = earlier_source
    return commit_record(store, layout.get_trial_key(run, trial.id, layout.EVIDENCE), evidence)


def _sum_failed_attempt_costs(store: Store, plan: Plan, trial: Trial) -> float:
    """Read the store, to include attempts by other workers and attempts before a resume."""
    arm = plan.arms[trial.arm]
    if not get_agent(arm.agent).can_report_cost(plan.get_options(arm)):
        return 0
    return sum_attempt_costs(store, store.keys(layout.get_trial_key(plan.run, trial.id, "")))


def _convert_to_harness_error(error: Exception) -> HarnessError:
    if isinstance(error, HarnessError):
        return error
    if not isinstance(error, OSError | StoreError):
        logger.error("internal error in evalfleet", exc_info=error)
    return HarnessError(f"{type(error).__name__}: {error}", temporary=isinstance(error, OSError))


def record_error(
    context: JobContext, trial: Trial, cause: HarnessError, evidence: Evidence | None, attempt_id: str
) -> TrialError:
    error = TrialError(
        task=trial.task.name,
        trial=trial.id,
        step="grade" if evidence else "setup" if isinstance(cause, SetupError) else "agent",
        message=sanitize_text(str(cause)),
        model_api=cause.model_api,
        stop_arm=cause.stop_arm,
        grades=cause.grades if isinstance(cause, GradingError) else [],
        agent=evidence.agent if evidence else cause.report if isinstance(cause, AgentError) else None,
    )
    context.store.put(layout.get_trial_key(context.plan.run, trial.id, f"{attempt_id}/{layout.ERROR}"), error.encode())
    return error


def _store_logs(context: JobContext, trial: Trial, attempt_id: str, directory: Path) -> None:
    """Store a failed attempt's logs, which are often the only way to diagnose its error."""
    for name in (layout.TRANSCRIPT, layout.CONVERSATION, layout.MODEL_CALLS, layout.STDERR, layout.NETWORK_LOG):
        if (path := directory / name).exists() and path.stat().st_size:
            context.store.put(layout.get_trial_key(context.plan.run, trial.id, f"{attempt_id}/{name}"), path)
