"""The execute job: run the agent in a sandbox, and commit its changes and logs as evidence."""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from pathlib import Path

from evalfleet.errors import HarnessError, LimitError
from evalfleet.filesystem.archive import enforce_size_limit, write_archive
from evalfleet.filesystem.trees import Entry, remove_path, walk_tree
from evalfleet.filesystem.workspace import get_listing
from evalfleet.masking import Masker, is_credential
from evalfleet.records.base import commit_record
from evalfleet.records.evidence import AgentReport, Evidence, StoredFile
from evalfleet.records.plan import Trial
from evalfleet.runs.arms import build_agent_task
from evalfleet.sandbox.base import ImageSandbox
from evalfleet.settings import format_limit_error
from evalfleet.store import Store, layout
from evalfleet.store.blobs import hash_file
from evalfleet.text import sanitize_text
from evalfleet.workers.agents import get_agent
from evalfleet.workers.agents.base import Attempt
from evalfleet.workers.agents.monitor import AgentError
from evalfleet.workers.runtime.context import JobContext
from evalfleet.workers.shims.install import instrument_attempt
from evalfleet.workers.trials.bases import load_or_build_base
from evalfleet.workers.trials.live import LivePublisher
lazy from evalfleet.encryption import derive_key, encrypt_file
lazy from evalfleet.workers.trials.harbor.steps import add_host_variables, run_steps

_ALWAYS_STORED = (layout.WORKSPACE, layout.CLI_LOG, layout.TRANSCRIPT)
_EMPTY_FILE = StoredFile(sha256=hashlib.sha256().hexdigest(), size=0)


def run_attempt(
    context: JobContext,
    trial: Trial,
    attempt_id: str,
    directory: Path,
    live: LivePublisher,
    on_cost: Callable[[float], object],
) -> Evidence:
    """Run the agent, and write the evidence files to `directory`. Nothing is stored yet."""
    arm, base = context.plan.arms[trial.arm], load_or_build_base(context, trial)
    task = build_agent_task(trial.task, arm, options := context.plan.get_options(arm))
    task = add_host_variables(task, options) if task.harbor else task
    with context.open_agent_sandbox(task, base, attempt_id) as sandbox:
        attempt = Attempt(context, task, arm, sandbox, task.prompt, directory, base, on_cost=on_cost)
        home = sandbox.home if trial.task.keep_home else None
        try:
            unmasked_directory = sandbox.spec.scratch / "unmasked"
            publishing = live.publish_logs(attempt_id, directory, partial(_get_secret_variables, attempt))
            report, masked = _run_agent(attempt, unmasked_directory, publishing)
            masked += _archive_change(
                attempt, sandbox.workspace.iter_changes(), layout.WORKSPACE, report, unmasked_directory
            )
            if home:
                kept = (entry for entry in home.iter_changes() if _is_declared(entry, trial.task.keep_home))
                masked += _archive_change(attempt, kept, layout.HOME, report, unmasked_directory)
            if isinstance(sandbox, ImageSandbox):
                masked += _archive_change(attempt, sandbox.iter_root_changes(), layout.ROOT, report, unmasked_directory)
            masked_variables = _encrypt_unmasked_files(attempt, unmasked_directory, attempt_id) if masked else []
        except OSError as error:  # its message may hold a file name that the agent chose
            raise HarnessError(attempt.masker.mask_text(f"{type(error).__name__}: {error}"), temporary=True) from None
    return Evidence(
        run=context.plan.run,
        trial=trial.id,
        attempt=attempt_id,
        worker=context.machine.name,
        sandbox=context.machine.backend.name,
        workspace_path=sandbox.workspace_path,
        prompt=attempt.prompt,
        base=base,
        agent=report,
        files=_describe_files(directory),
        had_live_processes=isinstance(sandbox, ImageSandbox) and sandbox.has_processes(),
        steps=attempt.step_results,
        masked=masked,
        masked_variables=masked_variables,
    )


def commit_evidence(store: Store, evidence: Evidence, directory: Path) -> Evidence:
    """Return the committed evidence, which is another attempt's if that one committed first."""
    store.put_files(evidence.get_file_key(""), [directory / name for name in evidence.files])
    return commit_record(store, layout.get_trial_key(evidence.run, evidence.trial, layout.EVIDENCE), evidence)


def _describe_files(directory: Path) -> dict[str, StoredFile]:
    """Return the files to store: the non-empty ones, and those of `_ALWAYS_STORED`, which are created if absent."""
    sizes = {entry.name: entry.stat().st_size for entry in os.scandir(directory)}
    stored = dict.fromkeys(_ALWAYS_STORED, _EMPTY_FILE)
    for name in stored.keys() - sizes.keys():
        open(f"{directory}/{name}", "xb", buffering=0).close()
    stored |= {name: StoredFile(sha256=hash_file(directory / name), size=size) for name, size in sizes.items() if size}
    return dict(sorted(stored.items()))


def _run_agent(
    attempt: Attempt, unmasked_directory: Path, publishing: AbstractContextManager[None]
) -> tuple[AgentReport, list[str]]:
    """Return the report and the names of the masked logs. Logs are masked after an error too, as they are stored."""
    try:
        with instrument_attempt(attempt), publishing:
            agent = get_agent(attempt.arm.agent)
            report = run_steps(attempt, agent) if attempt.task.harbor else agent.run_attempt(attempt)
    finally:
        _exempt_public_values(attempt)
        masked = _mask_logs(attempt, unmasked_directory) if attempt.masker else []
    report.detail = sanitize_text(report.detail)
    if attempt.machine_error:
        raise AgentError(str(attempt.machine_error), report, temporary=True)
    return report, masked


def _exempt_public_values(attempt: Attempt) -> None:
    for name in attempt.masker.variables.keys() - _get_secret_variables(attempt).keys():
        attempt.masker.discard(name)


def _get_secret_variables(attempt: Attempt) -> dict[str, str]:
    """Omit non-credential values that the prompt or base already contains, such as a bucket name."""
    base = attempt.sandbox.spec.base
    return {
        name: value
        for name, value in attempt.masker.variables.copy().items()
        if is_credential(name, value) or not (value in attempt.prompt or (base and _is_in_base(base, name, value)))
    }


@lru_cache(maxsize=1024)
def _is_in_base(base: Path, name: str, value: str) -> bool:
    masker = Masker({name: value})
    return bool(masker) and any(
        entry.kind == "file" and masker.has_secret(entry) for entry in get_listing(base).values()
    )


def _mask_logs(attempt: Attempt, unmasked_directory: Path) -> list[str]:
    masked = []
    try:
        unmasked_directory.mkdir()
        for entry in list(walk_tree(attempt.evidence_directory)):
            if attempt.masker.write_masked_copy(entry, copy := unmasked_directory / "masked"):
                (attempt.evidence_directory / entry.path).rename(unmasked_directory / entry.path)
                copy.rename(attempt.evidence_directory / entry.path)
                masked.append(entry.path)
    except OSError:
        remove_path(attempt.evidence_directory)  # a missing log is better than one that holds a key
        raise
    return masked


def _encrypt_unmasked_files(attempt: Attempt, unmasked_directory: Path, attempt_id: str) -> list[str]:
    """Add the encrypted files to the evidence. Return the names of the variables that decrypt them."""
    variables = {
        name: value for name, value in attempt.masker.variables.items() if name in attempt.masker.matched_names
    }
    key = derive_key(variables, attempt_id)
    for path in unmasked_directory.iterdir():
        encrypt_file(path, attempt.evidence_directory / f"{path.name}{layout.ENCRYPTED_SUFFIX}", key)
    return sorted(variables)


def _is_declared(entry: Entry, declared: list[str]) -> bool:
    """Return whether `entry` is a path in `declared`, or a descendant or an ancestor of one."""
    path = f"{entry.path}/"
    return any(path.startswith(f"{kept}/") or kept.startswith(path) for kept in declared)


def _archive_change(
    attempt: Attempt, change: Iterable[Entry], archive: str, report: AgentReport, unmasked_directory: Path
) -> list[str]:
    """Archive `change` and return its masked paths. If it exceeds its limit, archive nothing and fail the trial."""
    limits, masked = attempt.context.plan.limits, []
    limit = "max_disk" if archive == layout.ROOT else "max_change"  # installing packages is ordinary work in an image
    try:
        entries = enforce_size_limit(change, getattr(limits, limit), format_limit_error("its change", limits, limit))
    except LimitError as error:
        entries = []
        if report.ending != "limit":
            report.ending, report.detail = "limit", str(error)
    if attempt.masker:
        checked = list(attempt.masker.mask_entries(entries, attempt.context.create_scratch_directory()))
        masked = [sanitize_text(f"{archive.partition('.')[0]}/{entry.path}") for entry, altered in checked if altered]
        if masked:
            write_archive(entries, unmasked_directory / archive)
        entries = [entry for entry, _ in checked]
    write_archive(entries, attempt.evidence_directory / archive)
    return masked
