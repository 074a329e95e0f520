"""`rubric`: a model judges the agent's diff and transcript against weighted criteria."""

from math import fsum
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from evalfleet.base_models import StrictModel
from evalfleet.durations import Duration
from evalfleet.errors import UsageError
from evalfleet.graders.base import Grader, GradingContext
from evalfleet.graders.files.globs import GlobList, Globs
from evalfleet.llm.wire import get_wire_format
from evalfleet.records.verdict import Verdict
lazy from evalfleet.graders.rubric.judge import judge_submission
lazy from evalfleet.graders.rubric.submission import Submission

# Floating-point error can put a weighted mean slightly below a threshold that it equals.
_TOLERANCE = 1e-9


def _validate_model_name(model: str) -> str:
    try:
        get_wire_format(model)
    except UsageError as error:
        raise ValueError(str(error)) from None
    return model


class Criterion(StrictModel):
    text: str = Field(pattern=r"\S")
    """A statement about the work, which the judge finds true or false."""
    id: str | None = Field(None, pattern=r"^[A-Za-z0-9_-]{1,40}$")
    """Its name in signals. Default: c1, c2 and so on."""
    weight: float = Field(1, gt=0, le=1e6)

    @model_validator(mode="before")
    @classmethod
    def _accept_text(cls, value: Any) -> Any:
        return {"text": value} if isinstance(value, str) else value


class RubricGrader(Grader):
    gating: bool = False
    model: Annotated[str, AfterValidator(_validate_model_name)]
    """The judge: openai/NAME or anthropic/NAME."""
    criteria: list[Criterion] = Field(min_length=1, max_length=50)
    min_score: float = Field(1, ge=0, le=1)
    """The weighted fraction of the criteria that must be met for a pass."""
    files: GlobList = Field(default_factory=lambda: ["**"])
    """The changed files that the judge sees."""
    max_chars: int = Field(120_000, ge=1000, le=2_000_000)
    """The longest diff that the judge sees whole. The transcript gets half as much."""
    timeout: Duration | None = None

    @property
    def always_scores(self) -> bool:
        return True

    @property
    def _criteria_by_id(self) -> dict[str, Criterion]:
        return {criterion.id or f"c{number}": criterion for number, criterion in enumerate(self.criteria, 1)}

    @model_validator(mode="after")
    def _validate_ids(self) -> Self:
        if len(self._criteria_by_id) < len(self.criteria):
            raise ValueError("two criteria have the same `id`; rename one")
        return self

    def grade(self, context: GradingContext) -> Verdict:
        criteria, submission = self._criteria_by_id, Submission(context, Globs(self.files), self.max_chars)
        texts = {name: criterion.text for name, criterion in criteria.items()}
        timeout = self.timeout or context.plan.options.verify_timeout
        judgements = judge_submission(context, self.model, texts, submission.fields, timeout)
        met = [name for name, judgement in judgements.items() if judgement.met]
        score = fsum(criteria[name].weight for name in met) / fsum(criterion.weight for criterion in self.criteria)
        lines = [f"{len(met)} of {len(criteria)} criteria met"] + [
            f"{name} {'met' if judgement.met else 'not met'}: {texts[name]:.200}: {judgement.why:.500}"
            for name, judgement in judgements.items()
        ]
        if submission.shortened:
            lines.append(f"The judge saw only part of the {' and the '.join(sorted(submission.shortened))}.")
        verdict = Verdict(score >= self.min_score - _TOLERANCE, "\n".join(lines), score=score)
        verdict.signals = {f"{self.id}.{name}": judgement.met for name, judgement in judgements.items()}
        return verdict
