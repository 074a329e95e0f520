from collections import defaultdict

from evalfleet.producer.cli import flags
from evalfleet.producer.cli.output import print_json
lazy from evalfleet.producer.cli.terminal import print_blocks
lazy from evalfleet.producer.dispatch.dispatcher import Dispatcher
lazy from evalfleet.producer.dispatch.following import list_run_problems
lazy from evalfleet.records.base import load_record
lazy from evalfleet.records.plan import Plan
lazy from evalfleet.reports.formats.document import Heading, Table
lazy from evalfleet.store import layout
lazy from evalfleet.text import pluralize
lazy from evalfleet.workers.fleet.registry import SUMMARY_JOB
lazy from evalfleet.workers.jobs import get_job_label


def main(
    broker: flags.RequiredBroker, store: flags.StoreUrl = flags.DEFAULT_STORE, as_json: flags.Json = False
) -> None:
    """Show the workers, their trials and the queues.

    \b
    Example:
      evalfleet fleet --broker redis://host --store s3://bucket/evals
    """

    dispatcher = Dispatcher(store, broker)
    registry = dispatcher.registry
    assert registry is not None
    workers, jobs_by_worker, queues, warnings = registry.list_workers(), defaultdict(list), [], []
    for active in registry.list_runs():
        plan = load_record(dispatcher.store, layout.get_run_key(active.run, layout.PLAN), Plan)
        for job, holder in registry.get_lease_holders(active.run).items():
            label = "summary" if job == SUMMARY_JOB else get_job_label(plan, job) if plan else f"job {job}"
            jobs_by_worker[holder].append(f"{active.run}/{label}")
        queues += [
            (active.run, requirements, registry.count_queued_jobs(active.run, queue))
            for queue, requirements in active.queues.items()
        ]
        warnings += [f"run {active.run}: {problem}" for problem in list_run_problems(registry, active)]
    unreported = (f"worker {info.name} takes no jobs: {info.problem}" for info in workers if info.problem)
    warnings += [problem for problem in unreported if not any(warning.endswith(problem) for warning in warnings)]
    if as_json:
        print_json(
            {
                "workers": [
                    info.model_dump(exclude={"lacks"}) | {"trials": jobs_by_worker[info.name]} for info in workers
                ],
                "queues": [
                    {"run": run, "needs": requirements, "waiting": count} for run, requirements, count in queues
                ],
                "warnings": warnings,
            }
        )
        return
    worker_rows = [
        [
            info.name + (" (draining)" if info.draining else ""),
            *(info.version, info.sandbox, str(info.slots), ", ".join(info.programs)),
            "\n".join(jobs_by_worker[info.name]) or ("unavailable" if info.problem else "idle"),
        ]
        for info in workers
    ]
    print_blocks(
        [
            Heading(pluralize(len(workers), "worker")),
            Table(["Worker", "Version", "Sandbox", "Slots", "Has", "Running"], worker_rows),
            Heading(pluralize(len(queues), "queue")),
            Table(["Run", "Needs", "Waiting"], [[run, ", ".join(names), f"{count:,}"] for run, names, count in queues]),
            *(f"warning: {warning.removesuffix('.')}." for warning in warnings),
        ]
    )
