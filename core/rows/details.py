"""Iteration over the stored trials of a rows run, in input order."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from evalfleet.records.base import Status
from evalfleet.records.plan import Plan, list_arm_slugs
from evalfleet.records.results import Outcome
from evalfleet.rows.batch import Row, load_batch
from evalfleet.rows.journal import CRITERION_PREFIX, Journal, Output, RowGrade, Spend
from evalfleet.store import Store

_UNBILLED_ENDINGS = ("context_overflow", "refusal")


class StoredRowTrial(NamedTuple):
    batch: int
    row: Row
    repeat: int
    output: Output | None
    grade: RowGrade | None
    arm: int = 0
    slug: str | None = None
    """The arm's part of the trial's id. None in a run with one arm."""
    label: bool | None = None

    @property
    def id(self) -> str:
        return f"{self.row.id}.{self.slug}.{self.repeat}" if self.slug else f"{self.row.id}.{self.repeat}"

    @property
    def spend(self) -> Spend:
        if self.grade and self.output:
            return self.grade.spend + self.output.spend
        part = self.grade or self.output
        return part.spend if part else Spend()

    def to_outcome(self, grader: str) -> Outcome | None:
        grade, output, spend = self.grade, self.output, self.spend
        if grade is None:
            return None
        outcome = Outcome(self.id, self.row.id, self.arm, self.repeat, grade.status, score=grade.score)
        if grade.status == "fail":
            outcome.failing, outcome.signals = [grader], {"recall@1": 0} if grader == "rank" else {}
        if grade.criteria:
            outcome.signals |= {CRITERION_PREFIX + name: score for name, score in grade.criteria.items()}
        # Without a model call the cost is unknown, since a --cmd program may call a model itself.
        tokens = spend.input_tokens + spend.output_tokens
        if tokens or spend.timeouts or (output and output.ending in _UNBILLED_ENDINGS):
            outcome.tokens, outcome.cost = tokens, spend.cost
        if grade.status != "pass":
            outcome.detail = grade.why.strip().partition("\n")[0][:300]
        if output:
            outcome.ending, outcome.seconds, outcome.version = output.ending, output.seconds, output.version
        return outcome


class RowDetail(NamedTuple):
    """One trial, for display. All of its text is untrusted."""

    trial: str
    id: str
    repeat: int
    input: str
    expected: str
    output: str | None
    status: Status | None
    """None until the trial has a grade."""
    why: str
    arm: str = ""
    """The arm's label, in a run with several."""
    reasoning: str = ""
    score: float | None = None
    """Set if the verifier gives partial credit."""
    fields: dict[str, Any] | None = None
    """The row's other columns."""


def iter_row_trials(store: Store, plan: Plan) -> Iterator[StoredRowTrial]:
    slugs = list_arm_slugs(plan.arms) if len(plan.arms) > 1 else [None]
    for batch_index, digest in enumerate(plan.rows_plan.batches):
        batch = load_batch(store, digest)
        with Journal(store, plan.run, batch_index) as journal:
            for index, trial in enumerate(batch.trials):
                output, grade = journal.read_output(index), journal.grades.get(index)
                row, slug = batch.rows[trial.row], slugs[trial.arm]
                yield StoredRowTrial(batch_index, row, trial.repeat, output, grade, trial.arm, slug, trial.label)


def iter_row_details(store: Store, plan: Plan) -> Iterator[RowDetail]:
    for trial in iter_row_trials(store, plan):
        row, output, grade = trial.row, trial.output.text if trial.output else None, trial.grade
        status, why = (grade.status, grade.why) if grade else (None, "")
        arm, reasoning = (
            plan.arms[trial.arm].label if trial.slug else "",
            trial.output.reasoning if trial.output else "",
        )
        extras = arm, reasoning, grade.score if grade else None, row.fields
        yield RowDetail(trial.id, row.id, trial.repeat, row.input, row.expected, output, status, why, *extras)
