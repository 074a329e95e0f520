"""The records of a trial: its evidence, then its grade, or an error instead of either."""

from datetime import datetime
from math import fsum
from typing import Literal

from pydantic import Field, computed_field

from evalfleet.base_models import Model
from evalfleet.records.base import Record, Signals, Status, get_utc_now
from evalfleet.records.harbor import StepResult
from evalfleet.store import layout

TerminationReason = Literal[
    "finished", "exit_code", "timeout", "max_turns", "max_tokens", "context_overflow", "refusal", "limit", "max_cost"
]


class BaseSnapshot(Record):
    """The digests of the workspace and HOME that a task's trials start from."""

    workspace: str
    home: str | None = None
    not_ablated: bool = False
    """True if its ablation matched no file."""
    built_by: str | None = None
    """With `cache_setup`, the run that built it. If only its `repo_setup` was reused, the run that built that."""
    references: list[str] = Field(default_factory=list, exclude_if=lambda references: not references)
    """The blobs from which `workspace` and `home` are deltas, if they are."""
    image: str | None = Field(None, exclude_if=lambda image: image is None)
    """The digest of the task's image. `workspace` is then a copy of the workdir, for diffs and file graders."""
    layers: list[str] = Field(default_factory=list, exclude_if=lambda layers: not layers)
    """The blobs of the changes that repo/, setup and an ablation made to the image, lowest first."""

    def list_blobs(self) -> list[str]:
        return [self.workspace, *filter(None, [self.home]), *self.references, *self.layers]


class Usage(Model):
    """Each token is counted once: `input` excludes those read from or written to a cache."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0

    @property
    def total(self) -> int:
        return self.input + self.output + self.cache_read + self.cache_write

    def __add__(self, other: Usage) -> Usage:
        return Usage(**{name: count + getattr(other, name) for name, count in self})


class AgentReport(Model):
    """The agent's termination reason and resource usage."""

    ending: TerminationReason = "finished"
    detail: str = ""
    exit_code: int | None = None
    seconds: float = 0
    version: str | None = None
    transcript_format: str = "text"
    usage: Usage | None = None
    cost: float | None = None
    """In US dollars; None when unknown."""
    cost_of_retries: float = 0
    """The cost of the trial's earlier attempts, which ended in errors or were cancelled."""
    models: dict[str, list[str]] = Field(default_factory=dict)
    """For each model that the agent requested, the models that answered."""

    @property
    def transcript_file(self) -> str:
        """The evidence file that is in `transcript_format`."""
        return layout.CONVERSATION if self.transcript_format == "gateway" else layout.TRANSCRIPT


class StoredFile(Model):
    sha256: str
    size: int


class Evidence(Record):
    run: str
    """The run that executed the agent and stores the files. A regrade does not change it."""
    trial: str
    attempt: str
    created: datetime = Field(default_factory=get_utc_now)
    worker: str
    sandbox: str
    workspace_path: str
    """The workspace's path inside the sandbox."""
    prompt: str
    base: BaseSnapshot
    agent: AgentReport
    files: dict[str, StoredFile]
    had_live_processes: bool = Field(False, exclude_if=lambda is_set: not is_set)
    """Whether processes of an image task were alive when the agent ended. A regrade cannot restore them."""
    masked: list[str] = Field(default_factory=list)
    """Files in which a credential was masked."""
    masked_variables: list[str] = Field(default_factory=list)
    """The variables that were masked. Their values decrypt the unmasked `.enc` copies among `files`."""
    environment: dict[str, str] = Field(default_factory=dict)
    """The sandbox type and the version of each required tool, where the agent ran."""
    steps: list[StepResult] = Field(default_factory=list, exclude_if=lambda steps: not steps)
    """The steps that ran, for a Harbor task that has `steps`."""

    def get_file_key(self, name: str) -> str:
        return layout.get_trial_key(self.run, self.trial, f"{self.attempt}/{name}")


class GraderResult(Model):
    id: str
    status: Status
    gating: bool = True
    detail: str = ""
    signals: Signals = Field(default_factory=dict)
    score: float | None = None
    """From 0 to 1. None if the grader does not score, or had an error."""
    cost: float | None = None
    """The known cost of its calls to a judge, in US dollars."""
    weight: float | None = None
    """The weight of `score` in the trial's. None if the grader does not score."""


class Grade(Record):
    task: str
    status: Status
    grades: list[GraderResult]
    trial: str
    attempt: str
    agent: AgentReport
    """Copied from the evidence, so that aggregation reads one record per trial."""
    not_ablated: bool = False
    environment: dict[str, str] = Field(default_factory=dict)
    """The sandbox type and the version of each required tool, where the graders ran."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def score(self) -> float | None:
        """The weighted mean of the scoring graders, else 1 or 0 by `status`. None if one of them had an error."""
        scoring = [(result.score, result.weight) for result in self.grades if result.weight]
        if not scoring:
            return float(self.status == "pass")
        known = [score * weight for score, weight in scoring if score is not None]
        return fsum(known) / fsum(weight for _, weight in scoring) if len(known) == len(scoring) else None


class TrialError(Record):
    task: str
    status: Literal["error"] = "error"
    trial: str
    created: datetime = Field(default_factory=get_utc_now)
    step: Literal["setup", "agent", "grade", "worker"]
    message: str
    model_api: bool = False
    stop_arm: bool = False
    """Whether every other trial of its arm would have the same error, as with a refused key."""
    grades: list[GraderResult] = Field(default_factory=list)
    agent: AgentReport | None = None
