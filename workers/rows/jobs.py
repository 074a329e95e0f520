"""The workload of a rows run: each job is one batch."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from evalfleet.compressed_sequence import CompressedSequence
from evalfleet.filesystem.scratch import get_scratch_root
from evalfleet.llm.endpoint import get_endpoint_requirement
from evalfleet.records.plan import Plan
from evalfleet.records.results import Outcome, OutcomeCounts, Results, RunState
from evalfleet.reports.analysis.rows_summary import summarize_rows
from evalfleet.reports.formats.rows_files import write_rows_files
from evalfleet.rows.details import iter_row_trials
from evalfleet.rows.journal import JournalEntry, RowGrade
from evalfleet.store import Store
from evalfleet.workers.rows.batch import OpenBatch
from evalfleet.workers.runtime.workload import Backlog, JobControl, JobResult
lazy from evalfleet.workers.rows.runner import RowsRunner
lazy from evalfleet.workers.runtime.machine import ISOLATION, Machine


def count_jobs(plan: Plan) -> int:
    return len(plan.rows_plan.batches)


def get_requirements(plan: Plan, job: int) -> tuple[str, ...]:
    requirements = set(map(get_endpoint_requirement, plan.called_models))
    for options in map(plan.get_options, plan.arms):
        if options.agent_cmd and not plan.regrade_of:
            requirements.update([ISOLATION, *(f"${name}" for name in options.pass_env)])
            if "/" not in options.agent_cmd[0]:
                requirements.add(options.agent_cmd[0])
    return tuple(sorted(requirements))


def get_label(plan: Plan, job: int) -> str:
    return f"batch {job + 1} of {count_jobs(plan)}"


def run_job(machine: Machine, plan: Plan, job: int, control: JobControl) -> JobResult:
    counts = OutcomeCounts()
    halt = RowsRunner(machine.store, plan, control, counts.add_counts, machine).run([job])
    return JobResult(counts, halt_reason=halt)


def abandon_job(machine: Machine, plan: Plan, job: int, message: str) -> JobResult:
    batch = OpenBatch(machine.store, plan, job)
    with batch.journal:
        entries = [JournalEntry(index, verdict=RowGrade("error", message)) for index in batch.ungraded]
        return JobResult(batch.commit_entries(entries))


def load_backlog(store: Store, plan: Plan) -> Backlog:
    jobs, counts = set(), OutcomeCounts()
    for trial in iter_row_trials(store, plan):
        outcome = trial.to_outcome(plan.rows_plan.verifier.name)
        if outcome and outcome.status != "error":
            counts.add_outcome(outcome)
        else:
            jobs.add(trial.batch)
            counts.cost += trial.spend.cost or 0  # an output may be paid for but not yet graded
    return Backlog(sorted(jobs), counts)


def load_outcomes(store: Store, plan: Plan, known: Iterable[Outcome]) -> CompressedSequence[Outcome]:
    trial_outcomes = (trial.to_outcome(plan.rows_plan.verifier.name) for trial in iter_row_trials(store, plan))
    return CompressedSequence(Outcome, filter(None, trial_outcomes))


def compute_results(
    store: Store, plan: Plan, known: Iterable[Outcome], incomplete_state: RunState, reason: str
) -> tuple[Results, CompressedSequence[Outcome]]:
    return summarize_rows(plan, iter_row_trials(store, plan), incomplete_state, reason)


def iter_result_files(store: Store, plan: Plan) -> Iterator[tuple[str, Path]]:
    with tempfile.TemporaryDirectory(dir=get_scratch_root(None)) as directory:
        for path in write_rows_files(plan, iter_row_trials(store, plan), Path(directory)):
            yield path.name, path
