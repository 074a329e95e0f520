"""The records of sequential tests and of reruns: parts of results.json, and reruns.json."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from evalfleet.base_models import Model
from evalfleet.records.base import Record, Status

Side = Literal["base", "new"]
BaseSource = Literal["stored", "live", "unavailable"]
"""How the base is rerun: from its plan and blobs, from local files that may have changed since, or not at all."""


@dataclass(slots=True)
class EvidencePoint:
    """A sequential test after `pairs` observations. `better` and `worse` are e-values."""

    pairs: int
    difference: float
    better: float
    worse: float


class SequentialResult(Model):
    """A test of --early-stop, as of its decision, or else of its last observation."""

    arm: int
    against: int
    baseline: str | None = None
    """The run whose arm `against` is. None for the same run."""
    measure: Literal["pass_rate", "score"]
    cases: int
    pairs: int
    difference: float | None
    interval: tuple[float, float] | None
    decision: Literal["better", "worse", "undecided"]
    reading: str
    better_threshold: float
    worse_threshold: float
    """The e-values that decide the test."""
    trajectory: list[EvidencePoint]


@dataclass(slots=True)
class Suspect:
    """A case that passed every base trial and failed every new one, or whose score collapsed."""

    base_count: int
    new_count: int
    min_score: float | None = None
    """Set if it is suspected for its score. A rerun then counts as a pass if it scores this much."""


class ObservedChanges(Model):
    """What the planned trials of two arms show, as the input of the confirmation rule."""

    suspects: dict[str, Suspect] = Field(default_factory=dict)
    probes: list[str] = Field(default_factory=list)
    """Some newly passing cases. If the subject is noisy, their reruns are the most likely to show it."""
    case_count: int = 0
    """The number of cases that both arms graded."""
    candidate_count: int = 0
    """The number of cases that would be suspects under some assignment of their trials to the two arms."""
    has_flappy_case: bool = False
    alpha: float


@dataclass(slots=True)
class Rerun:
    case: str
    side: Side
    number: int
    """Counts from 1 for each case and side."""
    status: Status
    score: float | None = None
    cost: float | None = None
    trial: str | None = None
    detail: str = ""


class Confirmation(Model):
    """The reruns of the suspects of one pair of arms."""

    base: str
    base_arm: int
    new_arm: int
    base_source: BaseSource
    changes: ObservedChanges
    budget: int
    """No rerun starts once there are this many."""
    reruns: list[Rerun] = Field(default_factory=list)
    retry_index: int = 0
    """An error before this index of `reruns` does not prevent another rerun of its case and side."""


class RerunLog(Record):
    """reruns.json: updated atomically after each rerun."""

    confirmations: list[Confirmation] = Field(default_factory=list)
    planned_cost: float = 0
    """The cost of the run's planned trials, in US dollars."""
    batches: list[str] = Field(default_factory=list)
    """Identifies each batch of rerun rows. Their journals are numbered after those of the planned batches."""

    @property
    def rerun_cost(self) -> float:
        return sum(rerun.cost or 0 for confirmation in self.confirmations for rerun in confirmation.reruns)
