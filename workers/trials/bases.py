"""Building the base snapshot from which all of a task's trials start."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from evalfleet.errors import HarnessError
from evalfleet.filesystem.archive import write_archive
from evalfleet.filesystem.repositories import find_repositories
from evalfleet.filesystem.trees import READ_PERMISSIONS, ROOT, ROOT_MODE, Entry, add_mode, remove_path, walk_tree
from evalfleet.filesystem.workspace import Workspace
from evalfleet.masking import Masker
from evalfleet.network.access import NetworkAccess
from evalfleet.network.mirrors import read_mirror_variables
from evalfleet.records.base import commit_record, load_record
from evalfleet.records.evidence import BaseSnapshot
from evalfleet.records.plan import Plan, Trial
from evalfleet.records.task import FULL, Task, UploadedInclude
from evalfleet.sandbox.base import Command, ImageSandbox, Sandbox, TruncatingBuffer
from evalfleet.store import layout
from evalfleet.store.blobs import hash_file, put_blob
from evalfleet.workers.runtime.context import JobContext
from evalfleet.workers.trials.base_cache import hash_directory, reuse_or_build_base
from evalfleet.workers.trials.base_deltas import BaseUploader
from evalfleet.workers.trials.git_history import PruningError, list_repositories, prune_history
from evalfleet.workers.trials.images import ablate_sandbox, copy_workdir, open_git_sandbox, store_layers
lazy from evalfleet.workers.ablation.apply import apply_ablation, find_ablated_home_paths


class SetupError(HarnessError):
    pass


_cached_bases: dict[str, BaseSnapshot] = {}
_setup_failures: dict[str, _SetupFailure] = {}
_MAX_SETUP_ATTEMPTS = 3
_SETUP_RETRY_SECONDS = 60.0
_MAX_CACHED_BASES = 10_000


@dataclass
class _SetupFailure:
    """Lets a task's later trials fail at once instead of repeating its setup."""

    plan: Plan
    """Compared by identity: a resume reloads the plan, and so retries at once."""
    count: int = 0
    message: str = ""
    last_time: float = 0


def load_or_build_base(context: JobContext, trial: Trial) -> BaseSnapshot:
    """Return the base of `trial`. An ablated base derives from the full one, so arms differ only in the ablation."""
    if context.base:
        return context.base
    case, ablation = trial.id.partition(".")[0], context.plan.arms[trial.arm].ablation
    full = _load_or_commit(context, case, partial(_build_full_base, context, trial.task))
    if ablation == FULL:
        return full
    index = list(context.plan.ablations).index(ablation)
    return _load_or_commit(
        context, f"{case}.{index}", partial(_load_or_build_ablated_base, context, trial.task, full, ablation)
    )


def _load_or_commit(context: JobContext, name: str, build: Callable[[], BaseSnapshot]) -> BaseSnapshot:
    key = layout.get_run_key(context.plan.run, f"bases/{name}.json")
    if key not in _cached_bases:
        with context.cache.hold_lock(key, context.check_stop):
            base = load_record(context.store, key, BaseSnapshot) or commit_record(
                context.store, key, _build_unless_failing(context, key, build)
            )
        if len(_cached_bases) > _MAX_CACHED_BASES:
            _cached_bases.clear()
        _cached_bases[key] = base
    return _cached_bases[key]


def _build_unless_failing(context: JobContext, key: str, build: Callable[[], BaseSnapshot]) -> BaseSnapshot:
    failure = (
        _setup_failures[key]
        if key in _setup_failures and _setup_failures[key].plan is context.plan
        else _SetupFailure(context.plan)
    )
    if failure.count >= _MAX_SETUP_ATTEMPTS and time.monotonic() - failure.last_time < _SETUP_RETRY_SECONDS:
        raise SetupError(failure.message)
    try:
        return build()
    except SetupError as error:
        _setup_failures[key] = _SetupFailure(context.plan, failure.count + 1, str(error), time.monotonic())
        raise


def _build_full_base(context: JobContext, task: Task) -> BaseSnapshot:
    starting_files, prune = task.starting_files_path, not task.keep_git_history
    if base := _store_unmodified_files(context, task):
        return base
    adds_nothing = not task.setup and not (context.suite / starting_files).is_dir()
    if not task.repo_setup and not (task.repo and adds_nothing):
        return _load_or_build_layer(context, task, None, [task.repo, starting_files], "setup", prune=prune)
    inputs = task.model_dump_json(include={"repo", "repo_setup", "env", "shipped", "allow_hosts"})
    if task.has_image:
        inputs += f"{task.image} {task.dockerfile and f'{task.directory}/{task.dockerfile}'} {task.workdir} {task.user}"
    inputs += "cache_setup" if task.cache_setup else ""
    name = f"repo.{hashlib.sha256(inputs.encode()).hexdigest()[:16]}"
    # The shared base keeps its history, because a task's `setup` may check out any commit.
    shared = _load_or_commit(
        context, name, partial(_load_or_build_layer, context, task, None, [task.repo], "repo_setup", prune=False)
    )
    if prune and not task.setup:
        shared = _load_or_commit(context, f"{name}.pruned", partial(_prune_shared_base, context, task, shared))
        prune = not adds_nothing and any(
            list_repositories(path) for path in _list_source_directories(context, task, starting_files)
        )
    return (
        shared if adds_nothing else _load_or_build_layer(context, task, shared, [starting_files], "setup", prune=prune)
    )


def _store_unmodified_files(context: JobContext, task: Task) -> BaseSnapshot | None:
    """Return the base of a task that starts from its own files as they are, without copying them. Else None."""
    if task.setup or task.repo or task.has_image or task.cache_setup:
        return None
    source = context.suite / task.starting_files_path
    if _list_source_directories(context, task, task.starting_files_path) != [source]:
        return None
    if find_repositories(entries := list(walk_tree(source))):
        return None

    def link_files(directory: Path) -> None:
        shutil.copytree(source, directory, symlinks=True, copy_function=os.link, dirs_exist_ok=True)
        directory.chmod(ROOT_MODE)

    write_archive(entries, archive := context.create_scratch_directory() / "base")
    digest = put_blob(context.store, archive, run=context.plan.run)
    context.get_cached_directory(digest, link_files)
    return BaseSnapshot(workspace=digest)


def _prune_shared_base(context: JobContext, task: Task, shared: BaseSnapshot) -> BaseSnapshot:
    if not list_repositories(context.unpack_blob(shared.workspace)):
        return shared
    return _load_or_build_layer(context, task, shared, [], "setup", prune=True)


def _list_source_directories(context: JobContext, task: Task, repo: str) -> list[Path]:
    """Return the directories that hold the files and the git directories of `repo`, a path in the suite."""
    layers = [context.suite / repo]
    if task.history_digest:
        resolved = layers[0].resolve().relative_to(context.suite.resolve())
        layers.append(context.unpack_blob(task.history_digest) / resolved)
    return [layer for layer in layers if layer.is_dir()]


def _load_or_build_layer(
    context: JobContext, task: Task, parent: BaseSnapshot | None, repos: list[str | None], step: str, *, prune: bool
) -> BaseSnapshot:
    def list_inputs() -> list[object]:
        directories = (path for repo in filter(None, repos) for path in _list_source_directories(context, task, repo))
        parent_digests = parent and parent.model_dump(exclude={"built_by"})
        return [parent_digests, list(map(hash_directory, directories)), getattr(task, step), prune]

    build = partial(_build_layer, task=task, parent=parent, repos=repos, step=step, prune=prune)
    base = reuse_or_build_base(context, task, list_inputs, build)
    if parent and base.built_by in (None, context.plan.run):
        base.built_by = parent.built_by
    return base


def _build_layer(
    context: JobContext, task: Task, parent: BaseSnapshot | None, repos: list[str | None], step: str, *, prune: bool
) -> BaseSnapshot:
    """Copy the suite's `repos` over `parent`, run the task's script `step`, and if `prune`, prune git history."""
    script = getattr(task, step)
    # The repositories of an image that the task adds nothing to are its author's to prune.
    prune &= not task.has_image or bool(
        script or parent or any(repo and (context.suite / repo).is_dir() for repo in repos)
    )
    with context.open_setup_sandbox(_add_include_history(task), parent) as sandbox:
        for layer in (layer for repo in filter(None, repos) for layer in _list_source_directories(context, task, repo)):
            # Over an existing build, files get the current time, so that build tools treat them as changed.
            sandbox.workspace.apply_entries(
                replace(entry, mtime=None) if parent else entry for entry in walk_tree(layer)
            )
        home_digest = parent.home if parent else None
        # HOME may hold a workspace repository's alternate or its common directory.
        uses_home = bool(script or (prune and home_digest))
        if uses_home and home_digest:
            sandbox.home.apply_entries(walk_tree(context.unpack_blob(home_digest)))
        masker = Masker(read_mirror_variables())  # a mirror's address may hold a password
        if script:
            _run_setup(sandbox, task, step, masker)
        if prune and (repositories := list_repositories(sandbox.workspace.root, unlock=True)):
            try:
                with open_git_sandbox(context, task, sandbox) as git_sandbox:
                    prune_history(context, git_sandbox, repositories)
            except PruningError as error:
                raise SetupError(str(error)) from None
        if isinstance(sandbox, ImageSandbox):
            root = copy_workdir(context, task, sandbox, sandbox.spec.scratch / "w")
            if script and masker:
                masker.mask_directory(root, context.create_scratch_directory())
            layers = store_layers(context, sandbox, parent, masker if script else None)
            return BaseSnapshot(workspace=_store_tree(context, root), image=sandbox.image_digest, layers=layers)
        for root in (sandbox.workspace.root, sandbox.home.root) if script and masker else ():
            masker.mask_directory(root, context.create_scratch_directory())
        uploader = BaseUploader(context, task, parent)
        if uses_home:
            home_digest = (
                _store_tree(context, sandbox.home.root, uploader=uploader)
                if next(walk_tree(sandbox.home.root, unlock=True), None)
                else None
            )
        workspace_digest = _store_tree(context, sandbox.workspace.root, bool(script or parent), uploader)
        return BaseSnapshot(workspace=workspace_digest, home=home_digest, references=uploader.references)


def _add_include_history(task: Task) -> Task:
    """Return `task` as setup sees it: with the git history of its includes, from which it may clone."""
    history = [
        UploadedInclude(name=item.name, digest=item.history_digest) for item in task.shipped if item.history_digest
    ]
    return task.model_copy(update={"shipped": [*task.shipped, *history]})


def _run_setup(sandbox: Sandbox, task: Task, step: str, masker: Masker) -> None:
    output, network = TruncatingBuffer(), NetworkAccess(task.allow_hosts, allow_public=True, allow_mirrors=True)
    with masker.mask_stream(output) as sink:
        result = sandbox.run(Command(["sh", "-ec", getattr(task, step)], task.setup_timeout, sink, network=network))
    if result.code != 0:
        summary = result.reason or f"exited with {result.code}: {str(output).rpartition(chr(10))[2][:200]}"
        step += " was stopped:" if result.termination == "limit" else ""
        raise SetupError(f"{step} {summary}\n{output}", temporary=result.termination == "exited")


def _load_or_build_ablated_base(context: JobContext, task: Task, full: BaseSnapshot, name: str) -> BaseSnapshot:
    def list_inputs() -> list[object]:
        ablation = context.plan.ablations[name]
        paths = [context.suite / source for source in ablation.replace.values()]
        replacements = [(path.stat().st_mode, hash_file(path)) for path in paths]
        return [full.model_dump(exclude={"built_by"}), ablation.model_dump(), replacements]

    return reuse_or_build_base(
        context, task, list_inputs, partial(_build_ablated_base, task=task, full=full, name=name)
    )


def _build_ablated_base(context: JobContext, task: Task, full: BaseSnapshot, name: str) -> BaseSnapshot:
    base, ablation = full.model_copy(), context.plan.ablations[name]
    if task.has_image:
        with context.open_setup_sandbox(task, full) as sandbox:
            assert isinstance(sandbox, ImageSandbox)
            base.workspace = _store_tree(context, ablate_sandbox(context, sandbox, ablation))
            base.layers = store_layers(context, sandbox, full)
        return base if base.layers != full.layers else full.model_copy(update={"not_ablated": True})
    with context.cache.open_temporary_directory() as scratch:
        root = Workspace(context.unpack_blob(full.workspace), scratch / "w").root
        if apply_ablation(context, root, ablation):
            base.workspace = _store_tree(context, root)
        if full.home and (paths := find_ablated_home_paths(context.unpack_blob(full.home), ablation)):
            home = Workspace(context.unpack_blob(full.home), scratch / "h").root
            for path in paths:
                remove_path(home / path)
            base.home = _store_tree(context, home)
    base.not_ablated = base == full
    return base


def _store_tree(context: JobContext, root: Path, keep_times: bool = True, uploader: BaseUploader | None = None) -> str:
    """Store `root` as a blob and return its digest. Move `root` into the cache to avoid unpacking it again."""

    def normalize_entry(entry: Entry) -> Entry:
        entry.mode |= READ_PERMISSIONS.get(
            entry.kind, 0
        )  # slots share a base, so it keeps the permissions that walk() added
        entry.mtime = entry.mtime if keep_times else None
        return entry

    archive = root.with_suffix(".zst")
    root_mode = add_mode(root, 0o700) | 0o700
    root_entries = [] if root_mode == ROOT_MODE else [Entry(ROOT, "directory", root_mode)]
    write_archive(chain(root_entries, map(normalize_entry, walk_tree(root, unlock=True))), archive)
    digest = uploader.put_archive(archive) if uploader else put_blob(context.store, archive, run=context.plan.run)
    context.get_cached_directory(digest, root.replace)
    return digest
