"""Writing a stored run to a directory as plain files."""

import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from evalfleet.errors import CorruptDataError, StoreError, UsageError
from evalfleet.filesystem.archive import read_archive
from evalfleet.filesystem.scratch import get_scratch_root
from evalfleet.filesystem.trees import Entry, extract_entries, remove_path
from evalfleet.producer.planning.arguments import split_names
from evalfleet.records.base import load_record
from evalfleet.records.evidence import Evidence, Grade
from evalfleet.records.plan import Arm, Plan, Trial
from evalfleet.reports.stored_reports import REPORT_FILE_NAMES
from evalfleet.reports.views.trial_view import RERUN_ID, find_trial_or_rerun, select_trials
from evalfleet.runs.outcomes import load_trial_record
from evalfleet.store import Store, layout
from evalfleet.store.blobs import download_verified
from evalfleet.store.deltas import download_archive
from evalfleet.text import pluralize
from evalfleet.transcripts.atif import write_trajectory

type PullCallback = Callable[[int, int], object]
"""Receives the number of trials written so far, and their total."""

_DIRECTORY_NAMES = {layout.WORKSPACE: "workspace", layout.HOME: "home"}


def _export_trial(store: Store, run: str, trial: str, arm: Arm, target: Path, get_blob: Callable[[str], Path]) -> None:
    """`get_blob` returns a local copy of a blob, which many trials share."""
    evidence = load_record(store, layout.get_trial_key(run, trial, layout.EVIDENCE), Evidence)
    record = load_record(store, layout.get_trial_key(run, trial, layout.GRADE), Grade) or load_trial_record(
        store, run, trial
    )
    if not evidence and not record:
        return
    remove_path(target)
    target.mkdir(parents=True)
    if record:
        name = layout.GRADE if isinstance(record, Grade) else layout.ERROR
        (target / name).write_text(record.model_dump_json(indent=2) + "\n", encoding="utf-8")
    if not evidence:
        for key in store.keys(layout.get_trial_key(run, trial, "")):
            if not key.endswith(layout.ERROR) and not layout.is_live_chunk(key):
                store.download(key, target / key.rpartition("/")[2])
        return
    (target / layout.EVIDENCE).write_text(evidence.model_dump_json(indent=2) + "\n", encoding="utf-8")
    for name, stored in evidence.files.items():
        if name.endswith(layout.ENCRYPTED_SUFFIX):
            continue
        path = download_verified(store, evidence.get_file_key(name), stored.sha256, target / Path(name).name)
        if name in _DIRECTORY_NAMES:
            directory = target / _DIRECTORY_NAMES[name]
            directory.mkdir()
            for archive in [get_blob(evidence.base.workspace), path] if name == layout.WORKSPACE else [path]:
                extract_entries(_clear_set_id_bits(read_archive(archive)), directory)
            path.unlink()
    write_trajectory(target, arm, evidence)


def _clear_set_id_bits(entries: Iterable[Entry]) -> Iterator[Entry]:
    """An agent's program must not be able to run as the user who pulled it."""
    for entry in entries:
        if entry.kind == "file":
            entry.mode &= ~0o6000
        yield entry


_RUN_FILES = (layout.PLAN, layout.RESULTS, layout.TRIALS, *REPORT_FILE_NAMES, "outputs.jsonl", "verdicts.jsonl")


def export_run(
    store: Store,
    plan: Plan,
    target: Path,
    trial_names: str | Sequence[str] | None = None,
    on_progress: PullCallback | None = None,
) -> None:
    started = set(store.list_directories(layout.get_run_key(plan.run, "trials/"))) if plan.tasks else set()
    selected = None if trial_names is None else _select_trials(plan, trial_names, started)
    if selected is not None and not (started := started & selected):
        raise UsageError(f"--trial: {min(selected)} has not started, so it has no files")
    create_output_directory(target)
    for name in _RUN_FILES:
        if store.exists(key := layout.get_run_key(plan.run, name)):
            store.download(key, target / name)
    if not plan.tasks:
        return
    download_lock = threading.Lock()
    with (
        tempfile.TemporaryDirectory(dir=get_scratch_root(None)) as blob_directory,
        ThreadPoolExecutor(store.parallelism) as pool,
    ):

        def get_blob(digest: str) -> Path:
            path = Path(blob_directory, digest)
            with download_lock:
                return path if path.exists() else download_archive(store, digest, path)

        def try_export(planned: tuple[Plan, Trial]) -> Exception | None:
            trial, arm = planned[1], planned[0].arms[planned[1].arm]
            try:
                _export_trial(store, plan.run, trial.id, arm, target / "trials" / trial.id, get_blob)
            except (CorruptDataError, OSError) as error:
                remove_path(target / "trials" / trial.id / "workspace")  # a partial one would look complete
                return error
            return None

        trials = [(plan, trial) for index in range(plan.trial_count) if (trial := plan.get_trial(index)).id in started]
        trials += (find_trial_or_rerun(store, plan, name) for name in sorted(filter(RERUN_ID.fullmatch, started)))
        errors = []
        for done_count, error in enumerate(pool.map(try_export, trials, buffersize=4 * store.parallelism), 1):
            errors += [error] if error else []
            if on_progress:
                on_progress(done_count, len(trials))
    if errors:
        raise StoreError(
            f"{pluralize(len(errors), 'trial')} could not be pulled completely; the rest were. {errors[0]}"
        )


def _select_trials(plan: Plan, trial_names: str | Sequence[str], started: set[str]) -> set[str]:
    if plan.rows:
        raise UsageError("--trial is for a run of tasks; `evalfleet show` prints one row")
    if not (names := split_names(trial_names)):
        raise UsageError("--trial names nothing; give a value, or omit it")
    return select_trials(plan, names, started)


def create_output_directory(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot create {directory}: {error.strerror}") from None
