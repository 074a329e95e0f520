"""run.json: the immutable plan of a run."""

import hashlib
import json
import secrets
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self, cast

from pydantic import ConfigDict, Field

from evalfleet.base_models import Model
from evalfleet.records.base import Record, get_utc_now
from evalfleet.records.task import FULL, Ablation, Task, UploadedInclude
from evalfleet.settings import Limits
from evalfleet.text import slugify
from evalfleet.version import __version__

Match = Literal["exact", "contains", "regex", "number", "math", "json", "rank"]
OnExit = Literal["error", "fail", "grade"]
GRADING_VERSION = 2
"""Increases when the same verifier could give a row's output a different verdict."""
TOKEN_LIMIT_ALIASES = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}


def compute_short_digest(*parts: str | None) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def omit_settings(settings: dict[str, Any], refused: set[str]) -> dict[str, Any]:
    """Return `settings` without those in `refused`. A token limit is renamed instead."""
    return {
        TOKEN_LIMIT_ALIASES[name] if name in refused else name: value
        for name, value in settings.items()
        if name not in refused or name in TOKEN_LIMIT_ALIASES
    }


class _Frozen(Model):
    model_config = ConfigDict(frozen=True)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes`. Unlike `model_copy`, it drops cached properties."""
        return cast(Self, self.model_construct(**dict(self) | changes))


class Prompt(_Frozen):
    text: str
    digest: str
    path: str | None = None
    """None for a built-in prompt."""
    git_sha: str | None = None
    git_dirty: bool | None = None
    is_template: bool = False
    """Whether `text` has `{{field}}` placeholders or is a JSON list of chat messages. If not, it is sent verbatim."""


class Subject(_Frozen):
    """The model, program, tool or outputs that a rows run tests."""

    kind: Literal["model", "cmd", "mcp", "outputs"]
    model: str | None = None
    """For `outputs`, this, the prompt and the settings are from the file's header. The prompt has no text."""
    prompt: Prompt | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    argv: list[str] | None = None
    """The command, or the MCP server's, as the user gave it."""
    cwd: str | None = None
    """The directory in which `argv` runs unsandboxed. None if it runs in a worker's sandbox."""
    allow_hosts: list[str] = Field(default_factory=list)
    url: str | None = None
    tool: str | None = None
    argument: str | None = None
    on_exit: OnExit = "grade"
    """The result of a command that exits non-zero or is killed."""

    def get_accepted_settings(self, refused: set[str]) -> dict[str, Any]:
        """Return the settings that were sent to a server that rejected those in `refused`."""
        return omit_settings(self.settings, refused)


class Verifier(_Frozen):
    """A model and its system prompt, or else a match."""

    model: str | None = None
    prompt: Prompt | None = None
    match: Match | None = None
    is_scored: bool = False
    """Whether the model must give a score."""
    criteria: list[str] = Field(default_factory=list)
    """The names of the criteria that the model must judge."""

    @property
    def name(self) -> str:
        return self.match or "verifier"

    @property
    def digest(self) -> str:
        options = bool(self.prompt and self.prompt.is_template), self.is_scored, self.criteria
        parts = [json.dumps(options)] if any(options) else []
        return compute_short_digest(self.match, self.model, self.prompt.digest if self.prompt else None, *parts)


class Columns(_Frozen):
    """The columns of the inputs file that the rows were read from. None where it has no such column."""

    id: str | None = "id"
    input: str | None = "input"
    expected: str | None = "expected"


class RowsPlan(_Frozen):
    subject: Subject
    """The first arm's. Read every arm's from `Plan.subjects`."""
    verifier: Verifier
    grading_version: int = 1
    columns: Columns = Field(default_factory=Columns)
    has_labels: bool = False
    """Whether any trial has a reference verdict, from --label-field."""
    digest: str = ""
    """The digest of the rows, independent of their file's format."""
    cases: int = 0
    trials: int = 0
    batches: list[str] = Field(default_factory=list)
    """The digests of the blobs that hold the rows. Each is one job."""
    in_flight: int
    per_minute: float | None = None
    timeout: float
    """The timeout of one call, in seconds."""
    rates: dict[str, dict[str, float]] = Field(default_factory=dict)
    """For each model with a known price, the dollars for one token of each kind in a Usage."""
    edited_since: str | None = None
    """The last run of the same file, if its rows were different."""


class RunOptions(_Frozen):
    """How agents and graders are run. Of `pass_env` and `grader_env`, only the names are stored."""

    timeout: float = 1200
    verify_timeout: float = 180
    provider: str | None = None
    max_turns: int | None = None
    max_tokens: int | None = None
    max_trial_cost: float | None = None
    agent_bin: str | None = None
    agent_cmd: list[str] | None = None
    agent_dir: str | None = None
    """The path that --agent-dir gave. The directory itself is among `shipped`."""
    transcript_format: str | None = None
    pass_env: list[str] = Field(default_factory=list)
    allow_net: bool = False
    grader_env: list[str] = Field(default_factory=list)
    grader_hosts: list[str] = Field(default_factory=list)
    shipped: list[UploadedInclude] = Field(default_factory=list)
    """The agent's own files. `{include}` in agent_bin and agent_cmd stands for their directory."""
    agent_args: list[str] = Field(default_factory=list)
    """Appended to the agent's command line."""
    env: dict[str, str] = Field(default_factory=dict)
    """Variables for the agent alone. Unlike `pass_env`, their values are stored, so none is a secret."""
    prompt_template: str | None = None
    """The agent's prompt, in which `{prompt}` stands for the task's."""


class Arm(_Frozen):
    agent: str
    model: str | None = None
    ablation: str = FULL
    only: list[str] | None = None
    """The cases that this arm attempts. None means all."""
    name: str | None = None
    slug: str | None = None
    """Its part of each trial id. If None, `list_arm_slugs` derives it."""
    control: int | None = None
    """The index of the arm that it is compared with. If None, `list_control_indices` derives it."""
    options: RunOptions | None = None
    """Its complete options, if they differ from the run's. Read them with `Plan.get_options`."""
    subject: Subject | None = None
    """In a rows run with several arms, what this one tests."""

    @property
    def label(self) -> str:
        parts = [self.agent, self.model, None if self.ablation == FULL else self.ablation]
        return self.name or " ".join(filter(None, parts))


class Gate(_Frozen):
    """The conditions that decide the exit code. With none set, any failed trial fails the run."""

    fail_under: float | None = None
    floors: dict[str, float] = Field(default_factory=dict)
    baseline: str | None = None
    max_reruns: int | None = None
    """The budget for confirming regressions from `baseline`, for each arm. None means the default."""


class EarlyStop(_Frozen):
    seed: int
    """Determines the order of the trials."""
    baseline_pairs: list[tuple[int, int]] = Field(default_factory=list)
    """The index of an arm of the baseline and of an arm of this run, for each gated pair."""
    min_rounds: int = 0
    """The number of trials of every case that the gate's floors need."""
    max_steps: int | None = None
    """For a regrade, the length of the prefix of the order that its source completed."""
    max_batches: int | None = None
    """For a regrade of rows, the number of batches that hold that prefix."""


class Source(_Frozen):
    """The origin of a suite or an inputs file."""

    path: str
    digest: str
    git_sha: str | None = None
    git_dirty: bool | None = None


class Trial(NamedTuple):
    id: str
    task: Task
    arm: int
    repeat: int


def generate_run_id() -> str:
    return f"{get_utc_now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


class Plan(Record, _Frozen):
    run: str = Field(default_factory=generate_run_id)
    created: datetime = Field(default_factory=get_utc_now)
    version: str = __version__
    kind: Literal["tasks", "calibration", "rows"] = "tasks"
    name: str
    source: Source
    arms: list[Arm]
    repeats: int = 1
    k: int = 1
    tasks: list[Task] = Field(default_factory=list)
    ablations: dict[str, Ablation] = Field(default_factory=dict)
    rows: RowsPlan | None = None
    """Set when `kind` is "rows". Then there are no tasks, and `source` is the inputs file."""
    options: RunOptions = Field(default_factory=RunOptions)
    limits: Limits = Field(default_factory=Limits)
    gate: Gate = Field(default_factory=Gate)
    early_stop: EarlyStop | None = None
    max_cost: float | None = None
    rpm: float | None = None
    """The limit on the model requests of a suite's agents and judges, per minute."""
    regrade_of: str | None = None
    rebuild: bool = False
    """Whether to ignore, and replace, the images and bases that earlier runs cached."""

    @property
    def trial_count(self) -> int:
        return self.rows.trials if self.rows else len(self._pairs) * self.repeats

    @property
    def rows_plan(self) -> RowsPlan:
        """`rows`, for code that only a rows run reaches."""
        assert self.rows
        return self.rows

    @property
    def subjects(self) -> list[Subject]:
        """The subject of each arm of a rows run."""
        return [arm.subject or self.rows.subject for arm in self.arms] if self.rows else []

    @property
    def called_models(self) -> list[str]:
        """The models that evalfleet itself calls in this run."""
        if self.rows is None:
            return []
        models = [subject.model for subject in self.subjects if subject.kind == "model" and not self.regrade_of]
        return list(dict.fromkeys(filter(None, [*models, self.rows.verifier.model])))

    def get_options(self, arm: Arm) -> RunOptions:
        return arm.options or self.options

    def get_trial(self, index: int) -> Trial:
        """Arms vary fastest and repeats slowest, so that drift in a model's service affects all arms equally."""
        repeat, pair = divmod(index, len(self._pairs))
        name, task, arm = self._pairs[pair]
        return Trial(f"{name}.{repeat + 1}", task, arm, repeat + 1)

    @cached_property
    def _pairs(self) -> list[tuple[str, Task, int]]:
        cases = create_unique_slugs([task.name for task in self.tasks])
        arms = list_arm_slugs(self.arms)
        selected_cases = [None if arm.only is None else set(arm.only) for arm in self.arms]
        return [
            (f"{case}.{arms[arm]}", task, arm)
            for case, task in zip(cases, self.tasks, strict=True)
            for arm, only in enumerate(selected_cases)
            if only is None or task.name in only
        ]


def list_arm_slugs(arms: Sequence[Arm]) -> list[str]:
    """Return each arm's part of its trial ids."""
    derived = create_unique_slugs([arm.replace(model=None).label for arm in arms])
    return [arm.slug or slug for arm, slug in zip(arms, derived, strict=True)]


def create_unique_slugs(names: list[str]) -> list[str]:
    # Compared in lower case, as a store may be on a case-insensitive file system.
    slugs = [slugify(name) for name in names]
    counts = Counter(name.lower() for name in slugs)
    return [name if counts[name.lower()] == 1 else f"{name}--{index + 1}" for index, name in enumerate(slugs)]
