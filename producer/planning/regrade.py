"""Planning a regrade: an earlier run's trials and evidence, with new graders."""

from pathlib import Path

from evalfleet.errors import UsageError
from evalfleet.masking import find_credentials
from evalfleet.producer.bundles.uploader import BundleUploader
from evalfleet.producer.planning.floors import is_measured
from evalfleet.producer.planning.rates import get_rates
from evalfleet.producer.planning.rows_options import create_verifier
from evalfleet.producer.planning.suite_plan import read_suite
from evalfleet.records.base import get_utc_now
from evalfleet.records.plan import GRADING_VERSION, Gate, Plan, generate_run_id
from evalfleet.rows.batch import load_batch
from evalfleet.rows.inputs import check_verifiable
from evalfleet.store import Store
from evalfleet.version import __version__
from evalfleet.workers.trials.harbor.checks import check_verifier_grants
from evalfleet.workers.trials.secrets import get_run_variables

# A task's other keys describe what the agent received, which a regrade cannot change.
_GRADING_KEYS = ("directory", "graders", "env", "requires", "expect_fail", "harbor")


def draft_regrade(original: Plan, fail_under: float | None) -> Plan:
    """Return a new run of the same trials, without `max_cost` and without the baseline, which had other graders."""
    gate = Gate(fail_under=original.gate.fail_under if fail_under is None else fail_under, floors=original.gate.floors)
    return original.replace(
        run=generate_run_id(),
        created=get_utc_now(),
        version=__version__,
        gate=gate,
        max_cost=None,
        regrade_of=original.run,
        rows=original.rows and original.rows.replace(grading_version=GRADING_VERSION),
    )


def replace_graders(store: Store, plan: Plan, directory: Path | None) -> Plan:
    """Take the graders from the suite in `directory`, by default the run's own."""
    if directory is None and not Path(plan.source.path).is_dir():
        raise UsageError(
            f"the run's suite directory, {plan.source.path}, is not on this machine; "
            "give the current one with --suite DIR, or use the run's own graders with --stored"
        )
    suite = read_suite(directory or Path(plan.source.path))
    current_tasks, tasks = {task.name: task for task in suite.tasks}, []
    for task in plan.tasks:
        if task.name not in current_tasks:
            raise UsageError(f"{suite.root} has no task '{task.name}'; restore it, or regrade with --stored")
        tasks.append(task.model_copy(update={key: getattr(current_tasks[task.name], key) for key in _GRADING_KEYS}))
    check_verifier_grants(tasks, plan.options)
    uploader = BundleUploader(store, plan.limits, find_credentials(get_run_variables(plan.replace(tasks=tasks))))
    source, tasks = uploader.upload_suite(suite, tasks, builds_bases=False)
    return plan.replace(source=source, tasks=tasks)


def replace_verifier(store: Store, plan: Plan, model: str | None, prompt: Path | None, match: str | None) -> Plan:
    """A parameter that is None keeps the run's value. A prompt file is read again."""
    rows, previous = plan.rows_plan, plan.rows_plan.verifier
    if match is None:
        model = model or previous.model
        match = None if model or prompt else previous.match
        if prompt is None and previous.prompt and previous.prompt.path:
            prompt = Path(previous.prompt.path)
            if not prompt.is_file():
                raise UsageError(f"the run's verifier, {prompt}, is not on this machine; give --verifier or --stored")
    verifier = create_verifier(model, prompt, match, plan.limits)
    if verifier != previous:
        for row in (row for digest in rows.batches for row in load_batch(store, digest).rows):
            try:
                check_verifiable(verifier, rows.columns, row)
            except ValueError as error:
                raise UsageError(f"row '{row.id}': {error}") from None
    plan = plan.replace(rows=rows.replace(verifier=verifier, rates=rows.rates | get_rates([verifier.model])))
    floors = {name: floor for name, floor in plan.gate.floors.items() if is_measured(plan, name)}
    return plan.replace(gate=plan.gate.replace(floors=floors))
