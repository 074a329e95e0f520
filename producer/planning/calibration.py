"""Planning a calibration run, and evaluating its results."""

from collections import defaultdict

from evalfleet.errors import UsageError
from evalfleet.records.plan import Arm, Plan
from evalfleet.records.results import Results
from evalfleet.records.task import Task
from evalfleet.reports.analysis.gate import EXIT_FAILED, EXIT_INCOMPLETE, EXIT_PASSED
from evalfleet.reports.formats.document import Block
from evalfleet.reports.views.calibration import REFERENCE, build_calibration_report, check_solutions
from evalfleet.store import Store


def create_calibration_arms(tasks: list[Task]) -> list[Arm]:
    """Return `noop` for every task, and each solution for the tasks that have it."""
    tasks_by_solution = defaultdict(list)
    for task in tasks:
        if REFERENCE in task.expect_fail:
            raise UsageError(f"{task.definition_path}: expect_fail names the reference, which must pass; rename it")
        for solution in task.solutions:
            tasks_by_solution[solution].append(task.name)
    shortcuts = {solution for task in tasks for solution in task.expect_fail}
    names = sorted(tasks_by_solution, key=lambda name: (name != REFERENCE, name in shortcuts, name))
    solutions = (
        Arm(agent=name if name == REFERENCE else f"solution:{name}", only=tasks_by_solution[name]) for name in names
    )
    return [Arm(agent="noop"), *solutions]


def evaluate_calibration(store: Store, plan: Plan, results: Results) -> tuple[list[Block], int]:
    """Return the report and the exit code."""
    checks = check_solutions(store, plan)
    blocks, verdicts = list(build_calibration_report(checks, results)), {check.verdict for check in checks}
    if verdicts & {"error", "pending"}:
        return [*blocks, f"{results.reason} `evalfleet resume {plan.run}` runs what is left.".strip()], EXIT_INCOMPLETE
    return blocks, EXIT_FAILED if verdicts & {"mismatch", "setup_failed"} else EXIT_PASSED
