"""The grade job: turn stored evidence into a committed grade."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path

from evalfleet.errors import HarnessError
from evalfleet.filesystem.archive import read_archive
from evalfleet.filesystem.trees import Entry, extract_entries, read_entry, walk_tree
from evalfleet.filesystem.workspace import apply_change_to_listing, get_listing
from evalfleet.graders.base import RevertPredicate, undo_all
from evalfleet.graders.registry import build_grader
from evalfleet.masking import Masker
from evalfleet.network.access import NetworkAccess
from evalfleet.records.base import commit_record, load_record
from evalfleet.records.evidence import Evidence, Grade, GraderResult
from evalfleet.records.plan import Trial
from evalfleet.records.task import GraderSpec, Task
from evalfleet.runs.arms import add_arm_includes
from evalfleet.sandbox.base import Command, CommandResult, ImageSandbox, Sandbox
from evalfleet.store import layout
from evalfleet.store.blobs import download_verified
from evalfleet.text import sanitize_text
from evalfleet.workers.gateway.judges import JudgeGateway, open_judge_gateway
from evalfleet.workers.runtime.context import JobContext
from evalfleet.workers.trials.images import check_restored_grades
from evalfleet.workers.trials.secrets import get_run_variables
lazy from evalfleet.encryption import decrypt_file, derive_key

_NOT_FOUND_PATTERN = re.compile(r"not found|No such file|No module named|Cannot find (module|package)|ENOENT")
_EDITABLE_INSTALL_PATTERN = re.compile(r"\.(pth|egg-link)$|/__editable__[^/]*\.py$")


def _check_relocation(evidence: Evidence, workspace: dict[str, Entry], failure: str) -> None:
    """Raise `HarnessError` if `failure` may be due to a reference to the workspace's original path."""
    original_path = evidence.workspace_path
    for path, entry in workspace.items() if _NOT_FOUND_PATTERN.search(failure) else ():
        is_editable_install = entry.kind == "file" and _EDITABLE_INSTALL_PATTERN.search(path)
        if f"{entry.target}/".startswith(f"{original_path}/") or (
            is_editable_install and os.fsencode(original_path) in entry.read()
        ):
            raise HarnessError(
                f"{path} points into {original_path}, which is not the workspace's path on this machine; "
                f"grade it on one like {evidence.worker}, with the {evidence.sandbox} sandbox\n{failure}"
            )


class GradingError(HarnessError):
    def __init__(self, grader: str, cause: HarnessError, grades: list[GraderResult]) -> None:
        super().__init__(f"grader {grader}: {cause}", temporary=cause.temporary, model_api=cause.model_api)
        self.grades = grades


def grade_trial(
    context: JobContext, trial: Trial, evidence: Evidence, directory: Path, environment: dict[str, str]
) -> Grade:
    """Grade `evidence` and commit the grade. Files that `directory` lacks are downloaded to it on demand."""
    stored_trial = StoredTrial(context, trial, evidence, directory)
    if evidence.agent.ending == "limit":
        grades = [GraderResult(id="limits", status="fail", detail=f"stopped: {evidence.agent.detail}")]
    else:
        grades = _run_graders(stored_trial)
    if stored_trial.has_lost_processes:
        check_restored_grades(grades, stored_trial.load_original_grade())
    record = Grade(
        task=trial.task.name,
        status="pass" if all(result.status == "pass" for result in grades if result.gating) else "fail",
        grades=grades,
        trial=trial.id,
        attempt=evidence.attempt,
        agent=evidence.agent,
        not_ablated=evidence.base.not_ablated,
        environment=environment,
    )
    if stored_trial.masked_files:
        _check_verdict_unchanged(stored_trial, record)
    return commit_record(context.store, layout.get_trial_key(context.plan.run, trial.id, layout.GRADE), record)


def _check_verdict_unchanged(stored_trial: StoredTrial, record: Grade) -> None:
    """Raise `HarnessError` unless `record`, graded on masked files, has the status graded on the unmasked ones."""
    original = stored_trial.load_original_grade()
    if original is None or original.status != record.status:
        names = ", ".join(stored_trial.evidence.masked_variables)
        raise HarnessError(
            f"masking altered {', '.join(sorted(stored_trial.masked_files))}, which could decide the verdict; "
            f"set {names} to the value that the agent had, then resume the run"
        )


def _run_graders(stored_trial: StoredTrial) -> list[GraderResult]:
    grades: list[GraderResult] = []
    errors: list[tuple[GraderSpec, HarnessError]] = []
    mask = stored_trial.masker.mask_text
    for spec in stored_trial.task.graders:
        result = GraderResult(id=spec.id, status="error", gating=spec.gating, weight=spec.weight)
        suite = stored_trial.context.suite
        try:
            grader = build_grader(spec, suite / stored_trial.task.directory, suite)
            if result.weight is None and grader.always_scores:
                result.weight = 1
            verdict = grader.grade(stored_trial)
            if stored_trial.is_relocated and not verdict.passed:
                _check_relocation(stored_trial.evidence, stored_trial.after, verdict.detail)
            result.status, result.detail = "pass" if verdict.passed else "fail", sanitize_text(mask(verdict.detail))
            result.signals = {
                mask(name): mask(value) if isinstance(value, str) else value for name, value in verdict.signals.items()
            }
            if verdict.score is not None or result.weight is not None:
                result.score = float(verdict.passed if verdict.score is None else verdict.score)
                result.weight = 1 if result.weight is None else result.weight
        except HarnessError as error:
            error.args = (mask(str(error)),)
            result.detail = sanitize_text(str(error))
            errors.append((spec, error))
        result.cost, stored_trial.judge_costs = sum(stored_trial.judge_costs) or None, []
        grades.append(result)
    for spec, cause in errors:
        if spec.gating:
            raise GradingError(spec.id, cause, grades)
    return grades


class StoredTrial:
    """The `GradingContext` of a trial, backed by its stored evidence."""

    def __init__(self, context: JobContext, trial: Trial, evidence: Evidence, directory: Path) -> None:
        self.context, self.plan, self.task, self.evidence = context, context.plan, trial.task, evidence
        self.arm = context.plan.arms[trial.arm]
        self._directory = directory
        self.judge_costs: list[float] = []
        self.is_relocated = False
        """Whether a sandbox has mounted the workspace at another path than the agent's."""
        self.masker = Masker(get_run_variables(context.plan))
        self.masked_files: set[str] = set()
        """The evidence files that graders read in their masked form, for lack of the variables that decrypt them."""
        self.has_lost_processes = False
        """Whether a grader asked for the agent's live processes, and did not get them as the agent left them."""

    def load_original_grade(self) -> Grade | None:
        key = layout.get_trial_key(self.evidence.run, self.evidence.trial, layout.GRADE)
        return load_record(self.context.store, key, Grade)

    @property
    def suite(self) -> Path:
        return self.context.public_suite

    def check_stop(self) -> None:
        self.context.check_stop()

    def run_grader_command(self, sandbox: Sandbox, command: Command) -> CommandResult:
        return sandbox.run(command)

    def open_gateway(
        self,
        variables: Mapping[str, str],
        sandbox: Sandbox | None = None,
        network: NetworkAccess | None = None,
        *,
        missing_keys: Sequence[str] = (),
        other_urls: Sequence[str] = (),
    ) -> AbstractContextManager[JudgeGateway]:
        return open_judge_gateway(
            self.context, variables, sandbox, network, missing_keys, other_urls, self.judge_costs.append
        )

    def get_file(self, name: str) -> Path | None:
        if f"{name}{layout.ENCRYPTED_SUFFIX}" in self.evidence.files and name not in self.masked_files:
            path = self._unmasked_directory / name
            encrypted = self._download(f"{name}{layout.ENCRYPTED_SUFFIX}")
            if path.exists() or (encrypted and decrypt_file(encrypted, path, self._decryption_key)):
                return path
            self.masked_files.add(name)
        return self._download(name)

    @cached_property
    def _unmasked_directory(self) -> Path:
        return self.context.create_scratch_directory()

    @cached_property
    def _decryption_key(self) -> bytes:
        variables = {name: os.environ.get(name, "") for name in self.evidence.masked_variables}
        self.masker.add(variables)
        return derive_key(variables, self.evidence.attempt)

    def _download(self, name: str) -> Path | None:
        stored, path = self.evidence.files.get(name), self._directory / name
        if stored and not path.exists():
            download_verified(self.context.store, self.evidence.get_file_key(name), stored.sha256, path)
        return path if stored else None

    def _read_change(self, name: str = layout.WORKSPACE) -> Iterable[Entry]:
        archive = self.get_file(name)
        return read_archive(archive) if archive else ()

    @property
    def base_directory(self) -> Path:
        return self.context.unpack_blob(self.evidence.base.workspace)

    @cached_property
    def before(self) -> dict[str, Entry]:
        return get_listing(self.base_directory)

    @property
    def hidden(self) -> dict[str, Entry]:
        directory = self.context.suite / self.task.hidden_files_path
        return {entry.path: entry for entry in walk_tree(directory)} if directory.is_dir() else {}

    @cached_property
    def change(self) -> tuple[Path, list[Entry]]:
        """The directory to which the agent's change was extracted, and the change's entries."""
        root, change = self.context.create_scratch_directory(), []

        def make_readable() -> Iterator[Entry]:
            for entry in self._read_change():
                change.append((entry, entry.mode))
                entry.mode = 0o700
                yield entry

        extract_entries(make_readable(), root)
        for entry, mode in change:
            entry.mode = mode
            if entry.kind == "file" and (extracted := read_entry(f"{root}/{entry.path}", entry.path)):
                entry.open = extracted.open
        return root, [entry for entry, _ in change]

    @cached_property
    def after(self) -> dict[str, Entry]:
        return apply_change_to_listing(self.before, self.change[1])

    @contextmanager
    def _open_restored_sandbox(self, undo: RevertPredicate | None = None) -> Iterator[Sandbox]:
        task = add_arm_includes(self.task, self.arm)
        if task.has_image:  # a regrade's suite may name another
            task = task.model_copy(update={"workdir": self.evidence.workspace_path})
        with self.context.open_sandbox(task, self.evidence.base) as sandbox:
            self.is_relocated = sandbox.workspace_path != self.evidence.workspace_path
            sandbox.workspace.apply_entries(_filter_undone(self._read_change(), undo) if undo else self._read_change())
            if layout.HOME in self.evidence.files:
                sandbox.home.apply_entries(self._read_change(layout.HOME))
            if isinstance(sandbox, ImageSandbox) and undo is not undo_all:
                sandbox.write_entries("/", self._read_change(layout.ROOT))  # last, as it may replace the workdir
            yield sandbox

    @contextmanager
    def open_sandbox(self, *, hidden: bool = False, undo: RevertPredicate | None = None) -> Iterator[Sandbox]:
        with self._open_restored_sandbox(undo) as sandbox:
            if hidden and (directory := self.context.suite / self.task.hidden_files_path).is_dir():
                sandbox.workspace.copy_directory(directory)
            sandbox.env["SUITE"] = sandbox.mount_path(self.suite, "/suite")
            sandbox.env["TASK"] = f"{sandbox.env['SUITE']}/{self.task.directory}"
            yield sandbox

    @contextmanager
    def open_live_sandbox(self) -> Iterator[ImageSandbox]:
        live = self.context.live_sandboxes.get(self.evidence.attempt)
        if live is None or live.is_verified:
            # A retry keeps the processes, if there are any, but only a pass is then trusted.
            self.has_lost_processes = self.evidence.had_live_processes
            live = live if self.has_lost_processes else None
        if live:
            live.is_verified = True
        with nullcontext(live.sandbox) if live else self._open_restored_sandbox() as sandbox:
            assert isinstance(sandbox, ImageSandbox)
            with sandbox.open_verifier() as verifier:
                yield verifier

    def open_image_sandbox(self, task: Task) -> AbstractContextManager[ImageSandbox]:
        return self.context.open_image_sandbox(task)


def _filter_undone(change: Iterable[Entry], undo: RevertPredicate) -> Iterator[Entry]:
    undone: set[str] = set()
    for entry in change:
        if entry.path.rpartition("/")[0] in undone or undo(entry):
            undone.add(entry.path)
        else:
            yield entry
