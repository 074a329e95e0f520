"""Reading bug-fix commits from the user's repository, which is never modified."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import batched
from pathlib import Path, PurePosixPath

from wcmatch import glob

from evalfleet.errors import UsageError
from evalfleet.producer.bundles.provenance import GitError, run_git

_TEST_FILE_GLOBS = [
    "**/{test,tests,__tests__,__snapshots__,__mocks__,__fixtures__,testdata,test-d}/**",
    "{spec,specs,testing,e2e}/**",
    "**/{test_*,conftest,tests}.py",
    "**/{test,test-*}.{js,cjs,mjs,ts,cts,mts}",
    "**/*{.test,.spec,_test,_spec,-test,.test-d}.*",
]
_GLOB_FLAGS = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE | glob.FORCEUNIX
_SYMLINK_MODE, _SUBMODULE_MODE = "120000", "160000"
_MAX_RANGE_COMMITS = 1000


class CommitRefusedError(Exception):
    """One commit cannot become a task. Other commits are unaffected."""


@dataclass(frozen=True)
class Commit:
    sha: str
    subject: str
    is_from_range: bool


@dataclass(frozen=True)
class Fix:
    """A commit's change from its first parent, split into tests and the rest."""

    parent: str
    message: str
    """Without its trailers."""
    patch: str
    """Every change except those to `changed_tests`."""
    changed_tests: list[str]
    """The test files that the commit added or modified."""
    unchanged_tests: list[str]


def create_test_matcher(patterns: list[str]) -> Callable[[str], bool]:
    """Return a predicate for the paths of test files. A pattern that names a directory matches its descendants."""
    directories = [f"{PurePosixPath(pattern)}/**" for pattern in patterns]
    globs = [*(str(PurePosixPath(pattern)) for pattern in patterns), *directories] or _TEST_FILE_GLOBS
    return glob.compile(globs, flags=_GLOB_FLAGS).match


class SourceRepository:
    def __init__(self, path: Path) -> None:
        """Raise `UsageError` unless `path` is the root of a repository, or its git directory."""
        if not path.is_dir():
            raise UsageError(f"--repo {path} is not a directory; clone the repository, and give its path")
        self._path = path
        try:
            self.git_directory = Path(self._run_git("rev-parse", "--absolute-git-dir").removesuffix("\n"))
            self.object_format = self._run_git("rev-parse", "--show-object-format").strip()
            prefix = self._run_git("rev-parse", "--show-prefix").removesuffix("\n")
        except GitError as error:
            raise UsageError(f"--repo {path}: {error}") from None
        if prefix:
            raise UsageError(
                f"--repo {path} is the subdirectory {prefix} of a repository; give the repository's root, "
                "and `cd` to the subdirectory in --setup and --test-command"
            )

    def _run_git(self, *arguments: str, stdin: str = "") -> str:
        return run_git(self._path, "--literal-pathspecs", *arguments, stdin=stdin)

    def resolve_commits(self, revisions: list[str]) -> list[Commit]:
        """Return each commit once. A range gives its first-parent commits, oldest first, so a merge is one fix."""
        commits: dict[str, Commit] = {}
        for revision in revisions:
            is_range = ".." in revision
            selection = ["--first-parent", f"--max-count={_MAX_RANGE_COMMITS + 1}"] if is_range else ["--no-walk"]
            argument = revision if is_range else f"{revision}^{{commit}}"
            options = "--no-commit-header", "--format=%H %s", *selection, "--end-of-options"
            try:
                found = self._run_git("rev-list", *options, argument, "--").split("\n")[:-1]
            except GitError as error:
                raise UsageError(f"--commit {revision} is not in {self._path}: {error}") from None
            if not found:
                raise UsageError(f"--commit {revision} holds no commit; a range is OLDER..NEWER")
            if len(found) > _MAX_RANGE_COMMITS:
                raise UsageError(f"--commit {revision} holds more than {_MAX_RANGE_COMMITS:,} commits; narrow it")
            for line in reversed(found):
                sha, _, subject = line.partition(" ")
                if not is_range or sha not in commits:
                    commits[sha] = Commit(sha, subject, is_range)
        return list(commits.values())

    def read_fix(self, sha: str, is_test_file: Callable[[str], bool]) -> Fix:
        """Raise `CommitRefusedError` if `sha` has no parent, or changes only tests."""
        parents = self._run_git("rev-parse", f"{sha}^@").split()
        if not parents:
            raise CommitRefusedError("it has no parent commit; if the clone is shallow, run `git fetch --unshallow`")
        diff_tree = "diff-tree", "-r", "--ignore-submodules", parents[0], sha
        fields = self._run_git(*diff_tree, "-z", "--no-renames", "--name-status").split("\0")[:-1]
        statuses = {path: status for status, path in batched(fields, 2, strict=True)}
        fixed_paths = [path for path in statuses if not is_test_file(path)]
        if not fixed_paths:
            raise CommitRefusedError("it changes no file except tests; if that is wrong, give --test-files")
        # hidden/ can only add files, so the patch deletes the tests that the commit removed.
        fixed_paths += [path for path, status in statuses.items() if status == "D" and is_test_file(path)]
        modes = {path: mode for path, mode in self._list_modes(sha).items() if is_test_file(path)}
        return Fix(
            parent=parents[0],
            message=self._read_message(sha, parents),
            patch=self._run_git(*diff_tree, "--binary", "--full-index", "--find-renames", "--", *fixed_paths),
            changed_tests=[path for path in modes if path in statuses],
            unchanged_tests=[path for path, mode in modes.items() if path not in statuses and mode != _SYMLINK_MODE],
        )

    def _list_modes(self, sha: str) -> dict[str, str]:
        records = (record.partition("\t") for record in self._run_git("ls-tree", "-rz", sha).split("\0")[:-1])
        return {path: metadata[:6] for metadata, _, path in records if not metadata.startswith(_SUBMODULE_MODE)}

    def _read_message(self, sha: str, parents: list[str]) -> str:
        def read_field(revision: str, placeholder: str) -> str:
            options = "--no-walk", "--no-commit-header", "--encoding=UTF-8", f"--format={placeholder}"
            return self._run_git("rev-list", *options, revision, "--").strip()

        subject = read_field(sha, "%s")
        body = read_field(sha, "%b").removesuffix(read_field(sha, "%(trailers)")).strip()
        if len(parents) > 1 and subject.startswith("Merge "):  # the subject names only branches
            return body or self._read_message(parents[1], [])
        return f"{subject}\n\n{body}".strip()
