"""Lookup of a trial by name and access to its stored records and files, for `show` and the dashboard."""

import fnmatch
import json
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from evalfleet.errors import UsageError
from evalfleet.filesystem.scratch import get_scratch_root
from evalfleet.records.base import load_record
from evalfleet.records.evidence import Evidence, Grade, TrialError
from evalfleet.records.plan import Plan, Trial
from evalfleet.reports.formats.document import to_single_line, truncate_text
from evalfleet.reports.formats.numbers import ENDING_DESCRIPTIONS
from evalfleet.rows.details import RowDetail, iter_row_details
from evalfleet.runs.baseline import load_rerun_log
from evalfleet.runs.live import find_running_trial, get_transcript_format, iter_live_chunks, load_marker
from evalfleet.runs.lookup import load_plan
from evalfleet.runs.outcomes import load_trial_record
from evalfleet.store import Store, layout
from evalfleet.store.blobs import download_verified
from evalfleet.store.deltas import download_archive
lazy from evalfleet.records.cli_log import ShimCall, read_calls
lazy from evalfleet.records.model_calls import read_model_calls
lazy from evalfleet.reports.views.workspace_diff import BaseFiles, FileChange, iter_file_changes
lazy from evalfleet.transcripts import GATEWAY, read_events
lazy from evalfleet.transcripts.events import TranscriptEvent

TRIAL_PARTS = {
    "transcript": layout.TRANSCRIPT,
    "changes": layout.WORKSPACE,
    "calls": layout.CLI_LOG,
    "model_calls": layout.MODEL_CALLS,
    "hosts": layout.NETWORK_LOG,
    "stderr": layout.STDERR,
}
"""The file that each of a trial's lists is read from, by `TrialView.iter_<name>`."""
_MAX_LISTED_MATCHES = 20
RERUN_ID = re.compile(r"(?P<pair>.+)\.rerun(?P<confirmation>[1-9]\d{0,8})-(?P<side>base|new)-\d+")


def find_trial(store: Store, plan: Plan, name: str) -> Trial:
    def get_status(trial: Trial) -> str:
        record = load_trial_record(store, plan.run, trial.id)
        is_running = not isinstance(record, Grade) and find_running_trial(store, plan.run, trial.id)
        # Trial ids omit the model.
        model = plan.arms[trial.arm].model if len({arm.model for arm in plan.arms}) > 1 else None
        return ("running" if is_running else record.status if record else "not done") + (
            f"  {to_single_line(model)}" if model else ""
        )

    trials = map(plan.get_trial, range(plan.trial_count))
    return _select_trial(plan, name, ((trial.id, trial.task.name, trial) for trial in trials), get_status)


def find_trial_or_rerun(store: Store, plan: Plan, name: str) -> tuple[Plan, Trial]:
    """Also return the plan that the trial ran under. For a rerun of the baseline, that is the baseline's."""
    match = RERUN_ID.fullmatch(name)
    log = load_rerun_log(store, plan.run) if match else None
    if not (match and log and int(match["confirmation"]) <= len(log.confirmations)):
        return plan, find_trial(store, plan, name)
    trial = get_trial_by_id(plan, f"{match['pair']}.1")
    if match["side"] == "base":
        confirmation = log.confirmations[int(match["confirmation"]) - 1]
        plan, expected = (
            load_plan(store, confirmation.base).replace(run=plan.run),
            (trial.task.name, confirmation.base_arm),
        )
        trials = map(plan.get_trial, range(plan.trial_count // plan.repeats))
        if not (base_trial := next((item for item in trials if (item.task.name, item.arm) == expected), None)):
            raise UsageError(f"run {confirmation.base} has no trial of {trial.task.name}")
        trial = base_trial
    return plan, trial._replace(id=name)


def select_trials(plan: Plan, names: Iterable[str], reruns: Iterable[str]) -> set[str]:
    """Return the planned ids and `reruns` that `names` select. Each is an id, a task's name, a glob or a prefix."""
    tasks = {trial.id: trial.task.name for trial in map(plan.get_trial, range(plan.trial_count))}
    tasks |= {trial: tasks.get(f"{match['pair']}.1", "") for trial in reruns if (match := RERUN_ID.fullmatch(trial))}
    selected: set[str] = set()
    for name in names:
        matches = [name] if name in tasks else [trial for trial, task in tasks.items() if task == name]
        if not (matches := matches or fnmatch.filter(tasks, name) or fnmatch.filter(tasks, f"{name}*")):
            raise _create_missing_trial_error(plan, name, next(iter(tasks)))
        selected.update(matches)
    return selected


def find_row(store: Store, plan: Plan, name: str) -> RowDetail:
    rows = ((row.trial, row.id, row) for row in iter_row_details(store, plan))
    return _select_trial(plan, name, rows, lambda row: row.status or "not done")


def _select_trial[T](plan: Plan, name: str, trials: Iterable[tuple[str, str, T]], get_status: Callable[[T], str]) -> T:
    """Select from (trial id, case id, value) tuples by trial id, then by case id, then by trial id prefix."""
    by_case: list[tuple[str, T]] = []
    by_prefix: list[tuple[str, T]] = []
    first_id = ""
    for trial, case, value in trials:
        if trial == name:
            return value
        first_id = first_id or trial
        matches = by_case if case == name else by_prefix if trial.startswith(name) else None
        if matches is not None and len(matches) <= _MAX_LISTED_MATCHES:
            matches.append((trial, value))
    matches = by_case or by_prefix
    if not matches:
        raise _create_missing_trial_error(plan, name, first_id)
    if len(matches) > 1:
        lines = [
            f"  {' '.join(truncate_text(trial).split())}  {get_status(value)}"
            for trial, value in matches[:_MAX_LISTED_MATCHES]
        ]
        rest = ["  and more"] if len(matches) > _MAX_LISTED_MATCHES else []
        raise UsageError("\n".join([f"'{name}' matches several trials; give one of:", *lines, *rest]))
    return matches[0][1]


def _create_missing_trial_error(plan: Plan, name: str, example: str) -> UsageError:
    case_term = "row id" if plan.rows else "task name"
    hint = f"give a trial id (such as {truncate_text(example)}), its prefix, or a {case_term}"
    return UsageError(f"run {plan.run} has no trial '{name}'; {hint}")


def get_trial_by_id(plan: Plan, name: str) -> Trial:
    """Return the trial whose id is exactly `name`, or raise `UsageError`."""
    repeat, per_repeat = name.rpartition(".")[2], plan.trial_count // plan.repeats
    if plan.tasks and repeat.isdecimal() and 0 < int(repeat[:20]) <= plan.repeats:
        start = (int(repeat) - 1) * per_repeat
        for trial in map(plan.get_trial, range(start, start + per_repeat)):
            if trial.id == name:
                return trial
    raise UsageError(f"run {plan.run} has no trial '{name}'")


class TrialView:
    def __init__(self, store: Store, plan: Plan, trial: Trial) -> None:
        self._store, self._plan, self.trial = store, plan, trial
        prefix = layout.get_trial_key(plan.run, trial.id, "")
        # Read first, so that a trial that ends between the reads is not reported as pending.
        running = find_running_trial(store, plan.run, trial.id)
        marker = load_marker(store, running) if running else None
        self.evidence = evidence = load_record(store, prefix + layout.EVIDENCE, Evidence)
        self.record: Grade | TrialError | None = load_record(store, prefix + layout.GRADE, Grade)
        self.files: dict[str, int | None] = {}
        """File sizes by name. A size is None if the attempt is running or ended in an error."""
        self._keys: dict[str, str] = {}
        self.marker = None if self.record else marker
        """Set while the trial is running."""
        if self.marker and self.marker.attempt:
            self.files = dict.fromkeys(self.marker.files)
        elif self.record is None and not self.marker:
            self._read_latest_error(prefix)
        if evidence:
            self._keys = {name: evidence.get_file_key(name) for name in evidence.files}
            self.files = {name: stored.size for name, stored in evidence.files.items()}
        self.agent = evidence.agent if evidence else self.record.agent if self.record else None

    def _read_latest_error(self, prefix: str) -> None:
        keys = [key for key in self._store.keys(prefix) if not layout.is_live_chunk(key)]
        records = {key: load_record(self._store, key, TrialError) for key in keys if key.endswith(f"/{layout.ERROR}")}
        if errors := [(error.created, key) for key, error in records.items() if error]:
            latest = max(errors)[1]
            self.record, attempt = records[latest], latest.removesuffix(layout.ERROR)
            self._keys = {key.removeprefix(attempt): key for key in keys if key.startswith(attempt) and key != latest}
            self.files = dict.fromkeys(sorted(self._keys))

    @property
    def parts(self) -> list[str]:
        return [part for part in TRIAL_PARTS if self.files.get(self.get_part_file(part), 0) != 0]

    @property
    def transcript_format(self) -> str:
        if self.agent:
            return self.agent.transcript_format
        return GATEWAY if layout.CONVERSATION in self.files else get_transcript_format(self._plan, self.trial)

    def get_part_file(self, part: str) -> str:
        is_conversation = part == "transcript" and self.transcript_format == GATEWAY
        return layout.CONVERSATION if is_conversation else TRIAL_PARTS[part]

    def to_document(self) -> dict[str, Any]:
        record, evidence = self.record, self.evidence
        return {
            "run": self._plan.run,
            "suite": self._plan.name,
            "trial": self.trial.id,
            "task": self.trial.task.name,
            "tags": self.trial.task.tags,
            "arm": self._plan.arms[self.trial.arm].label,
            "repeat": self.trial.repeat,
            "status": record.status if record else "running" if self.marker else "pending",
            "error": {"step": record.step, "message": record.message} if isinstance(record, TrialError) else None,
            "grades": [grade.model_dump() for grade in record.grades] if record else [],
            "prompt": evidence.prompt if evidence else self.trial.task.prompt,
            "agent": self.agent.model_dump() if self.agent else None,
            "stopped": ENDING_DESCRIPTIONS.get(self.agent.ending) if self.agent else None,
            "tokens": self.agent.usage.total if self.agent and self.agent.usage else None,
            "worker": evidence.worker if evidence else self.marker.worker if self.marker else None,
            "sandbox": evidence.sandbox if evidence else None,
            "masked": evidence.masked if evidence else [],
            "files": self.files,
            "parts": self.parts,
        }

    def download(self, name: str, target: Path) -> None:
        if name not in self.files:
            raise UsageError(f"trial {self.trial.id} has no file '{name}'")
        if self.evidence:
            download_verified(self._store, self._keys[name], self.evidence.files[name].sha256, target)
        elif self.marker and self.marker.attempt:
            with target.open("wb") as file:
                file.writelines(iter_live_chunks(self._store, self._plan.run, self.trial.id, self.marker.attempt, name))
        else:
            self._store.download(self._keys[name], target)

    @contextmanager
    def download_temporarily(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=get_scratch_root(None)) as directory:
            self.download(name, path := Path(directory, "file"))
            yield path

    def iter_part(self, part: str) -> Iterator[Any]:
        read_part: Callable[[], Iterator[Any]] = getattr(self, f"iter_{part}")
        return read_part() if part in self.parts else iter(())

    def iter_transcript(self) -> Iterator[TranscriptEvent]:
        with self.download_temporarily(self.get_part_file("transcript")) as path:
            yield from describe_tool_calls(read_events(path, self.transcript_format))

    def iter_model_calls(self) -> Iterator[dict[str, Any]]:
        with self.download_temporarily(layout.MODEL_CALLS) as path:
            for call in read_model_calls(path):
                yield call.model_dump(mode="json") | {"tokens": call.usage.total if call.usage else None}

    def iter_changes(self) -> Iterator[FileChange]:
        if self.evidence:
            with self.download_temporarily(layout.WORKSPACE) as path:
                yield from iter_file_changes(path, partial(get_base_files, self._store, self.evidence.base.workspace))

    def iter_calls(self) -> Iterator[ShimCall]:
        with self.download_temporarily(layout.CLI_LOG) as path:
            yield from read_calls(path)

    def iter_hosts(self) -> Iterator[dict[str, Any]]:
        """Yield each host that the agent requested with its request count, blocked hosts first."""
        by_host: dict[tuple[bool, str, int], dict[str, Any]] = {}
        with self.download_temporarily(layout.NETWORK_LOG) as path, path.open("rb") as lines:
            for line in map(json.loads, lines):
                fields = {name: line[name] for name in ("allowed", "host", "port")}
                entry = fields | {"reason": line.get("error") or line["reason"], "times": 0}
                by_host.setdefault((line["allowed"], line["host"], line["port"]), entry)["times"] += 1
        yield from sorted(by_host.values(), key=lambda host: host["allowed"])

    def iter_stderr(self) -> Iterator[str]:
        with self.download_temporarily(layout.STDERR) as path, path.open(encoding="utf-8", errors="replace") as lines:
            yield from (line.rstrip("\n") for line in lines)


def describe_tool_calls(events: Iterable[TranscriptEvent]) -> Iterator[TranscriptEvent]:
    """Yield `events`, with readable arguments in each tool call, and its call in each failed result."""
    calls: dict[str, TranscriptEvent] = {}
    for event in events:
        if event.kind == "tool_call":
            event.text = event.command or _format_arguments(event.text)
            calls[event.call_id] = event
        elif event.kind == "tool_result" and (call := calls.pop(event.call_id, None)) and event.failed:
            # A filter or a search can show a failed result without its call.
            event.tool, event.command = call.tool, truncate_text(call.text)
        yield event


def _format_arguments(text: str) -> str:
    """Format a tool call's JSON arguments one per line, with strings unescaped so that code is readable."""
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(text), dict):
            texts = (value if isinstance(value, str) else json.dumps(value) for value in arguments.values())
            pairs = zip(arguments, texts, strict=True)
            return "\n".join(name + (":\n" if "\n" in value else ": ") + value for name, value in pairs)
    return text


def _load_base_files(store: Store, digest: str) -> BaseFiles:
    with tempfile.TemporaryDirectory(dir=get_scratch_root(None)) as directory:
        return BaseFiles(download_archive(store, digest, Path(directory, "file")))


get_base_files: Callable[..., BaseFiles] = lru_cache(maxsize=4)(_load_base_files)
