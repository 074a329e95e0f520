"""The rerun job of a suite: one case of one arm, on each side in turn, until the confirmation rule decides."""

from evalfleet.errors import CorruptDataError, HarnessError
from evalfleet.records.base import load_record
from evalfleet.records.decisions import Rerun, RerunLog
from evalfleet.records.evidence import Evidence
from evalfleet.records.plan import Plan, Trial
from evalfleet.records.results import OutcomeCounts
from evalfleet.runs.baseline import load_rerun_log
from evalfleet.runs.outcomes import create_outcome
from evalfleet.store import Store, layout
from evalfleet.workers.decisions.rerun_log import RerunRequest, append_reruns, find_plan, list_requests
from evalfleet.workers.runtime.context import JobContext
from evalfleet.workers.runtime.machine import Machine
from evalfleet.workers.runtime.run_limits import BudgetSpentError
from evalfleet.workers.runtime.workload import JobControl, JobResult, describe_spent_budget
from evalfleet.workers.trials.live import LivePublisher
from evalfleet.workers.trials.requirements import check_requirements, list_environment_items, list_requirements
from evalfleet.workers.trials.trial import run_trial


def list_jobs(plan: Plan, log: RerunLog) -> list[int]:
    """Return the index of the first trial of each case and arm that needs a rerun."""
    needed = {(request.case, log.confirmations[request.confirmation].new_arm) for request in list_requests(log, plan)}
    trials = enumerate(map(plan.get_trial, range(plan.trial_count // plan.repeats)))
    return [index for index, trial in trials if (trial.task.name, trial.arm) in needed]


def run_job(machine: Machine, plan: Plan, job: int, control: JobControl, failure: str | None = None) -> JobResult:
    """With `failure`, record that message as the error of each rerun instead of running it."""
    planned, counts = plan.get_trial(job), OutcomeCounts()
    log = load_rerun_log(machine.store, plan.run) or RerunLog()
    while request := _find_request(log, plan, planned):
        control.check_stop()
        rerun = Rerun(request.case, request.side, request.number, "error", detail=failure or "")
        if failure is None:
            context = JobContext(machine, plan, control.check_stop, shared_state=control.shared_state)
            try:
                _run_rerun(context, log, request, planned, rerun)
            except BudgetSpentError:
                return JobResult(counts, halt_reason=describe_spent_budget(plan))
        counts.cost += rerun.cost or 0
        log = append_reruns(machine.store, plan.run, request.confirmation, [rerun])
    return JobResult(counts)


def _find_request(log: RerunLog, plan: Plan, planned: Trial) -> RerunRequest | None:
    for request in list_requests(log, plan):
        if (request.case, log.confirmations[request.confirmation].new_arm) == (planned.task.name, planned.arm):
            return request
    return None


def _run_rerun(context: JobContext, log: RerunLog, request: RerunRequest, planned: Trial, rerun: Rerun) -> None:
    """Set the result of `rerun`. If its trial is already committed, that is read back."""
    plan, confirmation = context.plan, log.confirmations[request.confirmation]
    try:
        source, trial = plan, planned
        if request.side == "base":
            source, trial = _load_base_trial(context.store, confirmation.base, confirmation.base_arm, request.case)
        evidence = _load_any_evidence(context.store, source, trial)
        if request.side == "base":
            _check_environment(context, source, trial, evidence.run)
    except (HarnessError, CorruptDataError) as error:
        rerun.detail = str(error)
        return
    context.plan = source.replace(run=plan.run, max_cost=plan.max_cost, rpm=plan.rpm, rebuild=False)
    context.base = evidence.base
    # The id does not end in a repeat's number, so that it is in no rate.
    name = f"rerun{request.confirmation + 1}-{request.side}-{request.number}"
    trial = trial._replace(id=f"{planned.id.rpartition('.')[0]}.{name}")
    with context.cleanup, LivePublisher(context.store, plan.run, trial.id, context.machine.name) as live:
        outcome = create_outcome(trial, run_trial(context, trial, live))
    rerun.status, rerun.score = outcome.status, outcome.score
    rerun.cost = (outcome.cost or 0) + outcome.judge_cost if outcome.judge_cost else outcome.cost
    rerun.trial, rerun.detail = trial.id, outcome.detail


def _load_base_trial(store: Store, run: str, arm: int, case: str) -> tuple[Plan, Trial]:
    if (base := find_plan(store, run)) is None:
        raise HarnessError(f"run {run} is no longer in the store")
    trials = map(base.get_trial, range(base.trial_count // base.repeats))
    if (trial := next((trial for trial in trials if (trial.task.name, trial.arm) == (case, arm)), None)) is None:
        raise HarnessError(f"run {run} has no trial of this case")
    return base.replace(regrade_of=None), trial


def _load_any_evidence(store: Store, plan: Plan, trial: Trial) -> Evidence:
    """Return the evidence of any repeat of `trial`. It names the files that the agent started from."""
    for repeat in range(1, plan.repeats + 1):
        key = layout.get_trial_key(plan.run, f"{trial.id.rpartition('.')[0]}.{repeat}", layout.EVIDENCE)
        if evidence := load_record(store, key, Evidence):
            return evidence
    raise HarnessError(f"run {plan.run} has no evidence for {trial.id}")


def _check_environment(context: JobContext, base: Plan, trial: Trial, executing_run: str) -> None:
    """Raise `HarnessError` unless this machine has the programs, at the versions, that `executing_run` used."""
    check_requirements(context.machine, requirements := list_requirements(base, trial))
    environment, items = context.machine.environment, list_environment_items(requirements)
    environment.load_pins(executing_run, items)
    if differences := environment.find_differences(executing_run, items, context.check_stop):
        raise HarnessError(f"the base cannot be rerun: this machine {'; it '.join(map(str, differences))}")
