"""Detection of stored verdicts that the current grading rules could change, so that `diff` does not compare them."""

from evalfleet.records.plan import GRADING_VERSION, Plan, compute_short_digest
from evalfleet.records.results import Results
from evalfleet.records.verdict import NoVerdictError
from evalfleet.rows.details import StoredRowTrial, iter_row_trials
from evalfleet.rows.matching.modes import match_output
from evalfleet.rows.reasoning import extract_answer
from evalfleet.store import Store


def mark_outdated_verdicts(store: Store, plan: Plan, results: Results) -> Results:
    """Return `results` with another grader digest for each case whose verdict would or could differ now."""
    if plan.rows is None or plan.rows.grading_version == GRADING_VERSION:
        return results
    digest = compute_short_digest(plan.rows.verifier.digest, str(plan.rows.grading_version))
    outdated = {trial.row.id: digest for trial in iter_row_trials(store, plan) if _is_outdated(plan, trial)}
    return results.model_copy(update={"grader_digests": results.grader_digests | outdated})


def _is_outdated(plan: Plan, trial: StoredRowTrial) -> bool:
    output, grade, match = trial.output, trial.grade, plan.rows_plan.verifier.match
    if not output or not grade or grade.status == "error" or output.ending in ("limit", "context_overflow"):
        return False
    if match is None:  # the verifier model saw the reasoning, and would not now
        return extract_answer(output.text) != output.text
    try:
        return match_output(match, trial.row, output.text).passed != (grade.status == "pass")
    except NoVerdictError:
        return True
