"""Archiving a suite and its includes, and uploading them to the store."""

import logging
import os
import shutil
import stat
import tempfile
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from evalfleet.environments import host
from evalfleet.errors import LimitError, StoreError, UsageError
from evalfleet.filesystem.archive import enforce_size_limit, write_archive
from evalfleet.filesystem.scratch import get_scratch_root
from evalfleet.filesystem.trees import READ_PERMISSIONS, Entry, list_ancestors, prepend_ancestors, read_entry, walk_tree
from evalfleet.producer.bundles.credential_scan import Credentials, check_content, scan_on_read
from evalfleet.producer.bundles.dotenv_files import find_ignored_files, is_dotenv_name
from evalfleet.producer.bundles.duplicates import link_duplicates
from evalfleet.producer.bundles.fingerprints import fingerprint_tasks
from evalfleet.producer.bundles.git_history import find_history_roots, is_git_pointer, split_history, split_suite
from evalfleet.producer.bundles.provenance import describe_source
from evalfleet.records.plan import Source
from evalfleet.records.task import Include, Task, UploadedInclude, get_program_directory
from evalfleet.settings import Limits, format_limit_error
from evalfleet.store import Store, layout
from evalfleet.store.blobs import hash_file
from evalfleet.suites.loader import Suite
from evalfleet.text import pluralize

logger = logging.getLogger(__name__)


class BundleUploader:
    def __init__(self, store: Store, limits: Limits, credentials: Credentials | None = None) -> None:
        """A file that holds one of `credentials` is refused with `InputError`."""
        self._store, self._limits, self._credentials = store, limits, credentials or {}
        self._uploaded: dict[tuple[str, str, bool], UploadedInclude] = {}
        self._suite_root: Path | None = None
        self._staging: Path | None = None
        self._excluded_dotenv_files: set[Path] = set()

    @contextmanager
    def defer_uploads(self) -> Iterator[None]:
        """Upload the blobs that the block packs when it ends, and none if it raises. Blocks may nest."""
        if self._staging:
            yield
            return
        with tempfile.TemporaryDirectory(dir=get_scratch_root(None)) as directory:
            self._staging = Path(directory)
            try:
                yield
                for archive in self._staging.iterdir():
                    if not self._store.exists(key := layout.get_blob_key(archive.name)):
                        self._store.put(key, archive)
            except StoreError as error:
                raise UsageError(f"{error}; check --store") from None
            finally:
                self._staging = None

    def upload_suite(self, suite: Suite, tasks: list[Task], *, builds_bases: bool = True) -> tuple[Source, list[Task]]:
        """Return the suite's source, and `tasks` with their digests and uploaded includes.

        A regrade reuses its bases, so with `builds_bases` false no git history is uploaded.
        """
        self._suite_root = suite.root
        entries = self._list_entries(self._walk_files(suite.root), suite.root)
        repos = {repo for task in tasks for repo in (task.repo, task.starting_files_path)}
        # A suite that is read-only as a whole, as an installed one may be, must still give a writable workspace.
        owner_write = 0 if suite.root.stat().st_mode & stat.S_IWUSR else stat.S_IWUSR
        listing = split_suite(suite, tasks if builds_bases else [], entries)
        excluded = self._find_ignored_dotenv_files(listing.files, suite.root)
        entries = [entry for entry in listing.files if entry.path not in excluded]
        history = self._list_entries([*entries, *listing.history], suite.root)[len(entries) :]  # one limit for both
        for entry in (*entries, *history):
            entry.mode |= owner_write
        _warn_of_broken_links(suite.root, entries, repos)
        with self.defer_uploads():
            directories = {task.directory for task in suite.tasks}
            digest = self._stage_archive(link_duplicates(entries, directories), suite.root)
            history_digest = self._stage_archive(link_duplicates(history, directories), suite.root) if history else None
            uploaded_tasks = []
            for task in tasks:
                names = {item.name for item in task.shipped}  # a regrade keeps those of its original run
                missing = (item for item in suite.includes[task.name] if item.name not in names)
                includes = [self.upload_include(item, keep_git_history=task.keep_git_history) for item in missing]
                uploaded_tasks.append(
                    task.model_copy(update={"shipped": task.shipped + includes, "history_digest": history_digest})
                )
                if self._credentials:  # `prompt_file` may be outside the suite
                    check_content(task.prompt.encode(), f"the prompt of {task.name}", self._credentials)
        fingerprinted = [entry for entry in listing.fingerprinted if entry.path not in excluded]
        return describe_source(suite.root, digest), fingerprint_tasks(suite, uploaded_tasks, fingerprinted)

    def upload_include(self, include: Include, *, keep_git_history: bool = True) -> UploadedInclude:
        """Without `keep_git_history`, git directories and bundles go in a second blob, which only setup sees."""
        source = Path(include.source).resolve()
        name = include.name or source.name
        key = include.source, name, keep_git_history
        if key not in self._uploaded:
            root_entry = read_entry(str(source), name) if source.exists() else None
            if root_entry is None:
                raise UsageError(f"include: {include.source} does not exist; build it first, or correct `from`")
            if include.on_path and root_entry.kind == "file" and not root_entry.mode & 0o100:
                raise UsageError(f"{include.source} is not executable; run chmod +x on it")
            inner = self._list_entries(self._walk_files(source), source) if root_entry.kind == "directory" else []
            inner = [entry for entry in inner if not is_git_pointer(entry)]
            _warn_of_broken_links(source, inner)
            entries = [
                *prepend_ancestors(root_entry),
                *(replace(entry, path=f"{name}/{entry.path}") for entry in inner),
            ]
            entries = self._list_entries(entries, source)
            files, history = split_history(entries, find_history_roots(entries))
            excluded = self._find_ignored_dotenv_files(files, source, name)
            if keep_git_history:
                files, history = entries, []
            with self.defer_uploads():
                digest = self._stage_archive([entry for entry in files if entry.path not in excluded], source, name)
                history_digest = self._stage_archive(history, source, name) if history else None
            self._uploaded[key] = UploadedInclude(name=name, digest=digest, history_digest=history_digest)
        uploaded = self._uploaded[key].model_copy(update={"on_path": include.on_path})
        if include.on_path and source.is_dir():
            uploaded.programs = sorted(
                path.name for path in get_program_directory(source).iterdir() if shutil.which(path)
            )
        return uploaded

    def _walk_files(self, root: Path) -> Iterator[Entry]:
        def is_excluded(entry: Entry) -> bool:
            if entry.path == ".git" or entry.kind != "directory":  # a fixture's own repository is uploaded
                return entry.path == ".git"
            location = f"{root}/{entry.path}"
            return location == self._store.url or os.path.exists(f"{location}/{layout.IDENTITY}")

        if str(root) == self._store.url:
            raise UsageError(f"--store is {root} itself; give a directory inside it or elsewhere")
        return walk_tree(root, is_excluded)

    def _find_ignored_dotenv_files(self, entries: list[Entry], source: Path, prefix: str = "") -> set[str]:
        """Return the paths of the `entries` that must not be uploaded, and name each file to the user once."""
        candidates = {
            _locate_entry(entry, source, prefix): entry.path
            for entry in entries
            if entry.kind != "directory" and is_dotenv_name(source.name if entry.path == prefix else entry.path)
        }
        root = source if source.is_dir() else source.parent
        if self._suite_root and root.is_relative_to(self._suite_root):
            root = self._suite_root
        ignored = find_ignored_files(candidates, root) if candidates else set()
        if unreported := sorted(ignored - self._excluded_dotenv_files):
            logger.info("note: git-ignored dotenv files are not uploaded: %s", ", ".join(map(str, unreported)))
        self._excluded_dotenv_files |= ignored
        return {candidates[path] for path in ignored}

    def _list_entries(self, entries: Iterable[Entry], root: Path) -> list[Entry]:
        """Drop mtimes, so that equal content is stored once, and make each entry readable by its owner."""
        message = format_limit_error(str(root), self._limits, "max_bundle")
        entries = (  # as git would check them out
            replace(entry, hard_link="", extents=None) if entry.hard_link or entry.extents is not None else entry
            for entry in entries
        )
        try:
            listed = enforce_size_limit(entries, self._limits.max_bundle, message)
        except (LimitError, OSError) as error:
            raise UsageError(str(error)) from None
        for entry in listed:
            entry.mtime = None
            entry.mode |= READ_PERMISSIONS.get(entry.kind, 0)
        return listed

    def _stage_archive(self, entries: list[Entry], source: Path, prefix: str = "") -> str:
        """Pack `entries` for the enclosing `defer_uploads` block, and return the blob's digest."""
        assert self._staging
        if credentials := self._credentials:
            entries = [scan_on_read(item, str(_locate_entry(item, source, prefix)), credentials) for item in entries]
        archive = self._staging / "incomplete"
        try:
            write_archive(entries, archive)
        except PermissionError as error:
            raise UsageError(f"cannot read {error.filename}, which would be uploaded with the run") from None
        return archive.replace(self._staging / hash_file(archive)).name


def _locate_entry(entry: Entry, source: Path, prefix: str) -> Path:
    """Return the location on this machine of `entry`, from an archive in which `source` has the path `prefix`."""
    return source / entry.path.removeprefix(prefix).lstrip("/")


def _warn_of_broken_links(root: Path, entries: list[Entry], repos: Container[str | None] = ()) -> None:
    """A symlink that resolves here may not in a trial. A fixture may intend that, so it is only a warning."""
    broken_links = []
    for entry in entries:
        if entry.kind == "link" and os.path.exists(root / entry.path):
            boundary = root / next((parent for parent in list_ancestors(entry.path) if parent in repos), "")
            target = (root / entry.path).resolve()
            if os.path.isabs(entry.target):
                is_valid = not target.is_relative_to(root) and host.is_installed(target)
            else:
                is_valid = target.is_relative_to(boundary)
            if not is_valid:
                broken_links.append(f"{root / entry.path} -> {entry.target}")
    if broken_links:
        logger.warning(
            f"{pluralize(len(broken_links), 'link')} will be broken in a trial, such as {broken_links[0]}. Copy the "
            "target in, or use a relative link that is_excluded within its repo/, include or suite."
        )
