"""The records derived from grades: trials.jsonl, progress.json and results.json."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainSerializer, PlainValidator, TypeAdapter, model_validator

from evalfleet.base_models import Model
from evalfleet.compressed_sequence import CompressedSequence, get_type_adapter, iter_chunks
from evalfleet.records import streaming
from evalfleet.records.base import (
    FORMAT,
    Record,
    Signals,
    Status,
    decode_record,
    get_utc_now,
    translate_validation_error,
)
from evalfleet.records.decisions import Confirmation, SequentialResult
from evalfleet.store import layout

RunState = Literal["running", "finished", "cancelled", "incomplete"]
Decision = Literal["better", "worse", "undecided"]
Range = tuple[float, float]
CaseDigest = tuple[str, str]
"""A case's id, and the digest of its input."""
# Above these, results.json is streamed: as Python objects, a document takes ten times its size.
_MAX_UNSTREAMED_CASES, _MAX_UNSTREAMED_BYTES = 10_000, 1 << 20
_MIN_TRIALS_FOR_ESTIMATE = 20


@dataclass(slots=True)
class Outcome:
    """One line of trials.jsonl."""

    trial: str
    case: str
    arm: int
    repeat: int
    status: Status
    failing: list[str] = field(default_factory=list)
    """The gating graders that failed."""
    detail: str = ""
    """The first line of the failure or error."""
    ending: str | None = None
    version: str | None = None
    seconds: float | None = None
    tokens: int | None = None
    cost: float | None = None
    signals: Signals = field(default_factory=dict)
    not_ablated: bool | None = None
    """True if the arm's ablation matched no file in this case."""
    judge_cost: float | None = None
    """The cost of grading it, which is in the run's cost but in no arm's."""
    models: dict[str, list[str]] | None = None
    """For each model that the agent requested, the models that answered."""
    grader_errors: dict[str, str] | None = None
    """The first line of each non-gating grader's error, by grader id."""
    score: float | None = None
    """From 0 to 1. Default: 1 or 0 by `status`. None for an error, or if `unscored`."""
    unscored: bool | None = None
    """True if a non-gating grader that scores had an error."""
    format: int = FORMAT

    def __post_init__(self) -> None:
        if self.score is None and self.status != "error" and not self.unscored:
            self.score = float(self.status == "pass")


OUTCOME_ADAPTER = TypeAdapter(Outcome)


class OutcomeCounts(Model):
    passed: int = 0
    failed: int = 0
    errors: int = 0
    cost: float = 0
    unpriced: int = 0
    """Graded trials whose cost is unknown."""
    model_errors: int = 0
    """Errors that came from a model's API."""

    @property
    def done(self) -> int:
        return self.passed + self.failed + self.errors

    def add_outcome(self, outcome: Outcome) -> None:
        self.passed += outcome.status == "pass"
        self.failed += outcome.status == "fail"
        self.errors += outcome.status == "error"
        self.cost += (outcome.cost or 0) + (outcome.judge_cost or 0)
        self.unpriced += outcome.cost is None and outcome.status != "error"

    def add_counts(self, other: OutcomeCounts) -> None:
        for name, value in vars(other).items():
            if value:
                setattr(self, name, getattr(self, name) + value)


class Progress(Record):
    """progress.json: rewritten every few seconds during a run, and as the run's last write."""

    state: RunState = "running"
    trials: int
    tally: OutcomeCounts = Field(default_factory=OutcomeCounts)
    started: datetime = Field(default_factory=get_utc_now)
    done_at_start: int = 0
    updated: datetime = Field(default_factory=get_utc_now)
    fleet: bool = False
    process: tuple[str, int, float] | None = None
    """The host name, pid and start time of a local run's process."""

    @property
    def remaining_seconds(self) -> float | None:
        if self.state != "running":
            return None
        elapsed = (self.updated - self.started).total_seconds()
        return estimate_remaining_seconds(elapsed, self.tally.done - self.done_at_start, self.trials - self.tally.done)


def estimate_remaining_seconds(seconds: float, done: int, remaining: int) -> float | None:
    """Return the remaining seconds, or None while start-up time still dominates the trials that are done."""
    return seconds / done * remaining if done > 0 and done >= min(_MIN_TRIALS_FOR_ESTIMATE, remaining / 2) else None


@dataclass(slots=True)
class CaseResult:
    id: str
    passed: int = 0
    failed: int = 0
    errors: int = 0
    score: Annotated[float | None, Field(ge=0, le=1, exclude_if=lambda score: score is None)] = None
    """The mean score of its trials, if that is not their pass rate. Read `mean_score`."""
    unscored: Annotated[int, Field(exclude_if=lambda count: not count)] = 0
    """Graded trials whose score is unknown."""

    @property
    def graded(self) -> int:
        return self.passed + self.failed

    @property
    def mean_score(self) -> float | None:
        if self.graded == self.unscored:
            return None
        return self.passed / self.graded if self.score is None else self.score

    def add_status(self, status: Status) -> None:
        self.passed += status == "pass"
        self.failed += status == "fail"
        self.errors += status == "error"


def _validate_cases(value: Any) -> CompressedSequence[CaseResult]:
    if isinstance(value, CompressedSequence):
        return value
    batches = iter_chunks(value) if isinstance(value, Iterator) else [value]
    return CompressedSequence(
        CaseResult, chain.from_iterable(map(get_type_adapter(list[CaseResult]).validate_python, batches))
    )


def _validate_digests(value: Any) -> CompressedSequence[CaseDigest]:
    if isinstance(value, CompressedSequence):
        return value
    batches = map(dict, iter_chunks(value)) if isinstance(value, Iterator) else [value]
    return CompressedSequence(
        CaseDigest,
        (pair for batch in batches for pair in get_type_adapter(dict[str, str]).validate_python(batch).items()),
    )


class ArmResult(Model):
    agent: str
    model: str | None
    ablation: str
    label: str
    name: str | None = None
    slug: str | None = None
    """Its part of each trial id."""
    tested: dict[str, str] = Field(default_factory=dict)
    """Its own options, which override those in the run's `tested`."""
    k: int
    passed: int
    failed: int
    errors: int
    pass_at_1: float | None
    pass_at_k: float | None
    pass_all_k: float | None
    mean_score: float | None = None
    """The mean over cases of each case's mean score. Default: `pass_at_1`."""
    has_partial_credit: bool = False
    """Whether any trial's score is other than 1 for a pass and 0 for a fail."""
    bounds: dict[str, Range] = Field(default_factory=dict)
    """For each rate that is null, its lower and upper bound."""
    intervals: dict[str, Range] = Field(default_factory=dict)
    """For each known rate, its 95% interval."""
    failing_graders: dict[str, int]
    signals: dict[str, float] = Field(default_factory=dict)
    """The median of each numeric signal."""
    metrics: dict[str, float | None] = Field(default_factory=dict)
    """Means that --floor can gate, such as recall@3."""
    versions: list[str] = Field(default_factory=list)
    tokens: int | None = None
    cost: float | None = None
    cost_per_success: float | None = None
    median_seconds: float | None = None
    cases: Annotated[
        CompressedSequence[CaseResult], PlainValidator(_validate_cases), PlainSerializer(list, list[CaseResult])
    ]

    @model_validator(mode="after")
    def _default_mean_score(self) -> Self:
        if self.mean_score is None and not self.has_partial_credit:
            self.mean_score = self.pass_at_1
            for ranges in (self.bounds, self.intervals):
                if "pass_at_1" in ranges:
                    ranges["mean_score"] = ranges["pass_at_1"]
        return self


class Difference(Model):
    """An arm's mean minus its control's, paired by case."""

    cases: int
    control_mean: float
    difference: float
    interval: Range | None
    decision: Decision = "undecided"


class Effect(Model):
    """An arm's pass@1 minus its control's, paired by case."""

    arm: int
    against: int
    cases: int
    difference: float | None
    interval: Range | None
    """Widened for the number of comparisons, so that all of a run's intervals hold together at 95%."""
    reading: str
    """The conclusion, as a sentence."""
    decision: Decision = "undecided"
    score: Difference | None = None
    """Set if either arm has partial credit."""
    cost: Difference | None = None
    """In US dollars per trial."""
    seconds: Difference | None = None

    @model_validator(mode="after")
    def _default_decision(self) -> Self:
        if "decision" not in self.model_fields_set and self.interval:
            self.decision = "worse" if self.interval[1] < 0 else "better" if self.interval[0] > 0 else "undecided"
        return self


class _Counts(Record):
    passed: int
    failed: int
    errors: int


class Results(Record):
    run: str
    name: str
    kind: str
    state: RunState
    reason: str = ""
    """Why the run ended early."""
    stopped_early: bool = False
    """True if --early-stop left out planned trials. `trials` then counts only those that ran."""
    created: datetime
    updated: datetime = Field(default_factory=get_utc_now)
    regrade_of: str | None = None
    trials: int
    passed: int
    failed: int
    errors: int
    cost: float | None = None
    arms: list[ArmResult]
    effects: list[Effect] = Field(default_factory=list)
    sequential_tests: list[SequentialResult] = Field(default_factory=list)
    """The evidence of each comparison of --early-stop."""
    confirmations: list[Confirmation] = Field(default_factory=list)
    """The reruns of suspected regressions. They count in `cost`, and in no rate."""
    error_messages: dict[str, int] = Field(default_factory=dict)
    red_flags: list[str] = Field(default_factory=list)
    reused_bases: dict[str, str] = Field(default_factory=dict)
    """For each task whose base came from the setup cache, the run that built it."""
    input_digests: Annotated[
        CompressedSequence[CaseDigest], PlainValidator(_validate_digests), PlainSerializer(dict, dict[str, str])
    ] = Field(default_factory=lambda: CompressedSequence(CaseDigest))
    """By case, so that `diff` can tell from this file alone whether two runs are comparable."""
    grader_digests: dict[str, str] = Field(default_factory=dict)
    """By case, or under "*" for all of them."""
    tested: dict[str, str] = Field(default_factory=dict)
    """Other inputs that may differ between runs, by name: a flag, a prompt, an include."""
    task_settings: dict[str, dict[str, str]] = Field(default_factory=dict)
    """The same for each task: its instructions, timeout, shims and so on."""

    def copy_without_cases(self) -> Self:
        """Return a copy without `cases` and `input_digests`, which may have a million items."""
        arms = [arm.model_copy(update={"cases": CompressedSequence(CaseResult)}) for arm in self.arms]
        return self.model_copy(update={"arms": arms, "input_digests": CompressedSequence(CaseDigest)})

    def encode(self) -> bytes:
        if sum(len(arm.cases) for arm in self.arms) <= _MAX_UNSTREAMED_CASES:
            return super().encode()
        document = json.loads(self.copy_without_cases().model_dump_json())
        for arm, fields in zip(self.arms, document["arms"], strict=True):
            if arm.cases:
                fields["cases"] = streaming.StreamedArray(
                    {"id": case.id, "passed": case.passed, "failed": case.failed, "errors": case.errors}
                    | ({} if case.score is None else {"score": case.score})
                    | ({"unscored": case.unscored} if case.unscored else {})
                    for case in arm.cases
                )
        return streaming.encode_document(document | {"input_digests": streaming.StreamedObject(self.input_digests)})

    @classmethod
    def model_validate_json(cls, json_data: Any, **options: Any) -> Self:
        if len(json_data) <= _MAX_UNSTREAMED_BYTES:
            return super().model_validate_json(json_data, **options)
        collectors = {"/arms/*/cases": _validate_cases, "/input_digests": _validate_digests}
        return cls.model_validate(streaming.parse_document(json_data, collectors), **options)

    @staticmethod
    def decode_counts(data: bytes) -> tuple[int, int, int]:
        """Return `passed`, `failed` and `errors` without building the cases. Raise `CorruptDataError` if invalid."""
        if len(data) <= _MAX_UNSTREAMED_BYTES:
            counts = decode_record(_Counts, data, layout.RESULTS)
        else:
            with translate_validation_error(layout.RESULTS):
                counts = _Counts.model_validate(streaming.parse_keys(data, {"passed", "failed", "errors"}))
        return counts.passed, counts.failed, counts.errors
