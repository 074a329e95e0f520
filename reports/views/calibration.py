"""Calibration checks and their report: whether each solution got the result that its task expects."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Literal

from evalfleet.records.base import Status
from evalfleet.records.evidence import AgentReport, Grade, GraderResult, TrialError
from evalfleet.records.plan import Plan, Trial
from evalfleet.records.results import Outcome, Results
from evalfleet.records.task import Task
from evalfleet.reports.analysis.reused_bases import describe_reused_bases
from evalfleet.reports.formats.document import Block, Heading, Table, Verbatim, format_names, truncate_text
from evalfleet.runs.outcomes import load_trial_record
from evalfleet.store import Store
from evalfleet.text import pluralize

REFERENCE = "reference"
SolutionRole = Literal["nothing", "reference", "valid", "shortcut"]
CheckStatus = Literal["ok", "mismatch", "setup_failed", "error", "pending"]
# Tasks share one table if they have the same graders and at most this many.
_MAX_SHARED_TABLE_GRADERS = 3
_MAX_DETAIL_LINES = 15
_VERDICT_LABELS = {
    "mismatch": "with a mismatch",
    "setup_failed": "whose setup failed",
    "error": "with an error",
    "pending": "not finished",
}


@dataclass
class SolutionCheck:
    task: str
    solution: str
    trial: str
    role: SolutionRole
    graders: list[str]
    must_fail: list[str]
    grades: dict[str, GraderResult] = field(default_factory=dict)
    verdict: CheckStatus = "pending"
    problem: str = ""

    @property
    def summary(self) -> str:
        return self.problem.partition("\n")[0]


def check_solutions(store: Store, plan: Plan) -> list[SolutionCheck]:
    def check_trial(trial: Trial) -> SolutionCheck:
        return _check_solution(trial, plan.arms[trial.arm].agent, load_trial_record(store, plan.run, trial.id))

    with ThreadPoolExecutor(store.parallelism) as pool:
        return list(pool.map(check_trial, map(plan.get_trial, range(plan.trial_count))))


def _check_solution(trial: Trial, agent: str, record: Grade | TrialError | None) -> SolutionCheck:
    task, solution = trial.task, agent.removeprefix("solution:")
    must_fail = [] if agent == "noop" else task.expect_fail.get(solution, [])
    role: SolutionRole = (
        "nothing" if agent == "noop" else "shortcut" if must_fail else "reference" if agent == REFERENCE else "valid"
    )
    check = SolutionCheck(task.name, solution, trial.id, role, [grader.id for grader in task.graders], must_fail)
    # Harbor judges a solution by its reward alone, and published ones rely on that.
    is_rewarded = task.harbor and record and record.status == "pass"
    if record and not is_rewarded and (failure := _describe_script_failure(task, solution, record.agent)):
        # Grades of a failed script's output are no evidence about the graders, so they are omitted.
        check.verdict, check.problem = "mismatch", failure
    elif record:
        check.grades = {grade.id: grade for grade in record.grades}
        check.verdict, check.problem = _evaluate_record(check, record)
    return check


def _describe_script_failure(task: Task, solution: str, agent: AgentReport | None) -> str | None:
    if agent is None or agent.ending == "finished":
        return None
    if agent.ending == "exit_code" and agent.exit_code is None:  # no script ran, so the patch failed
        return f"solutions/{agent.detail}"
    termination = f"exited with {agent.exit_code}" if agent.ending == "exit_code" else "was stopped"
    script = "solution/solve.sh" if task.harbor else f"solutions/{solution}.sh"
    return f"the solution script {script} broke: it {termination}\n{agent.detail}"


def _evaluate_record(check: SolutionCheck, record: Grade | TrialError) -> tuple[CheckStatus, str]:
    if isinstance(record, TrialError):
        return "setup_failed" if record.step == "setup" else "error", record.message
    if check.role == "nothing":
        return ("ok", "") if record.status == "fail" else ("mismatch", "doing nothing passes the graders")
    if check.role == "shortcut":
        required_grades = [check.grades[grader] for grader in check.must_fail]
        if errored := [grade for grade in required_grades if grade.status == "error"]:
            return "error", f"grader {errored[0].id}: {errored[0].detail}"
        missed = ", ".join(grade.id for grade in required_grades if grade.status == "pass")
        return ("mismatch", f"the shortcut was not caught by {missed}") if missed else ("ok", "")
    if failing := [grade for grade in record.grades if grade.gating and grade.status == "fail"]:
        details = "\n".join(f"{grade.id}: {_truncate_lines(grade.detail)}" for grade in failing)
        return "mismatch", f"a valid solution was failed by {', '.join(grade.id for grade in failing)}\n{details}"
    return "ok", ""


def list_setup_failures(checks: Iterable[SolutionCheck]) -> list[SolutionCheck]:
    """Return one check for each task whose setup failed. Their messages may differ, as by a timestamp."""
    return list({check.task: check for check in checks if check.verdict == "setup_failed"}.values())


def convert_to_outcomes(checks: Sequence[SolutionCheck], outcomes: Iterable[Outcome]) -> list[Outcome]:
    """Return `outcomes` with the statuses of their `checks`, so that a shortcut that failed counts as a pass."""
    statuses: dict[str, Status] = {"ok": "pass", "mismatch": "fail", "setup_failed": "error", "error": "error"}
    by_trial = {check.trial: check for check in checks if check.verdict in statuses}
    return [
        replace(outcome, status=statuses[check.verdict], failing=[], ending=None, detail=truncate_text(check.summary))
        for outcome in outcomes
        if (check := by_trial.get(outcome.trial))
    ]


def build_calibration_report(checks: Sequence[SolutionCheck], results: Results) -> Iterator[Block]:
    by_task = defaultdict(list)
    for check in checks:
        by_task[check.task].append(check)
    yield Heading("Calibration", 1)
    graded = {task: group for task, group in by_task.items() if any(c.verdict != "setup_failed" for c in group)}
    if graded:
        yield from _build_tables(graded)
    yield from describe_reused_bases(results)
    if any(not grade.gating for check in checks for grade in check.grades.values()):
        yield "A result in brackets is from a grader that is not gating."
    if suspects := _find_suspect_graders(checks):
        yield f"These decide no trial, but did not pass a valid solution, so check them: {format_names(suspects, 20)}."
    yield from _report_problems(checks)
    unproven = [task for task, group in by_task.items() if all(check.role != "reference" for check in group)]
    yield Heading("Verdict")
    if unproven:
        yield f"Unproven, with no reference solution to show that a pass is possible: {', '.join(unproven)}."
    calibrated = {task for task, group in by_task.items() if all(check.verdict == "ok" for check in group)}
    parts = [f"{len(calibrated - set(unproven)):,} of {pluralize(len(by_task), 'task')} calibrated"]
    parts += [f"{len(unproven):,} unproven"] if unproven else []
    for verdict, label in _VERDICT_LABELS.items():
        if count := len({check.task for check in checks if check.verdict == verdict}):
            parts.append(f"{count:,} {label}")
    yield "; ".join(parts) + "."


def _find_suspect_graders(checks: Sequence[SolutionCheck]) -> list[str]:
    valid = (check for check in checks if check.role in ("reference", "valid"))
    grades = ((check.task, grade) for check in valid for grade in check.grades.values())
    return sorted({f"{grade.id} in {task}" for task, grade in grades if not grade.gating and grade.status != "pass"})


def _build_tables(by_task: dict[str, list[SolutionCheck]]) -> Iterator[Block]:
    checks = [check for group in by_task.values() for check in group]
    graders = checks[0].graders
    if len(graders) <= _MAX_SHARED_TABLE_GRADERS and all(check.graders == graders for check in checks):
        rows = [[check.task, *_build_row(check)] for check in checks]
        yield Table(["Task", "Solution", *graders, "Must", "Result"], rows)
        return
    for task, group in by_task.items():
        yield Heading(task)
        yield Table(["Solution", *group[0].graders, "Must", "Result"], [_build_row(check) for check in group])


def _build_row(check: SolutionCheck) -> list[str]:
    expected = "fail" if check.role in ("nothing", "shortcut") else "pass"
    result = {"mismatch": "MISMATCH", "setup_failed": "not run"}.get(check.verdict, check.verdict)
    return [check.solution, *(_format_cell(check, grader) for grader in check.graders), expected, result]


def _format_cell(check: SolutionCheck, grader: str) -> str:
    if (grade := check.grades.get(grader)) is None:
        return "-"
    names = {"fail": "caught", "pass": "MISSED"} if grader in check.must_fail else {}
    text = names.get(grade.status, grade.status)
    return text if grade.gating else f"({text})"


def _report_problems(checks: Sequence[SolutionCheck]) -> Iterator[Block]:
    """Yield each distinct problem once. A setup failure belongs to its task, or to all tasks that fail alike."""
    by_problem: dict[tuple[str | None, str], list[SolutionCheck]] = defaultdict(list)
    for check in list_setup_failures(checks):
        by_problem[None, check.summary].append(check)
    for check in checks:
        if check.problem and check.verdict != "setup_failed":
            by_problem[check.task, check.problem if check.grades else check.summary].append(check)
    if by_problem:
        yield Heading("Problems")
    for (task, _), group in by_problem.items():
        summary = group[0].summary
        if task is None:
            yield f"{format_names([check.task for check in group], 20)}: {summary}"
        else:
            yield f"{task} ({', '.join(check.solution for check in group)}): {summary}"
        if (detail := group[0].problem.partition("\n")[2].strip()) and not summary.endswith(detail):
            yield Verbatim(detail if group[0].grades else _truncate_lines(detail))


def _truncate_lines(text: str) -> str:
    lines = text.splitlines()
    return text if len(lines) <= _MAX_DETAIL_LINES else "\n".join([*lines[: _MAX_DETAIL_LINES - 5], "...", *lines[-4:]])
