"""Reverting the agent's changes to installed dependencies, so that a modified test runner cannot fake a pass.

The base's packages are restored unless they were upgraded to a release. New packages stay unless they shadow one.
"""

import re
import shutil

from pydantic import Field

from evalfleet.errors import HarnessError
from evalfleet.filesystem.trees import Entry, list_ancestors
from evalfleet.graders.base import Grader, GradingContext
from evalfleet.graders.dependencies.upgrades import verify_upgrades
from evalfleet.graders.execution.script import ScriptGrader
from evalfleet.graders.files.contents import is_unchanged, read_json_object, read_text_or_empty
from evalfleet.records.task import OneOrMore
from evalfleet.records.verdict import Verdict

# Directories in which an installer puts one entry for each package or program.
_PACKAGE_CONTAINER = re.compile(r"node_modules|site-packages|\.pnpm|\.?bin|@.*")
_IMPLICITLY_LOADED = re.compile(r"(site|user)customize(\..*)?|__pycache__|\.cache|package\.json|node_modules")
# `python -m` searches the working directory first. The observer detects a shadowed pytest or unittest.
_TYPE_CHECKER = "mypy"
_NPM_REDIRECT = re.compile(r"(?im)^\s*(?:script[-_]shell|node[-_]options)\s*=.*")


class DependencyAwareGrader(Grader):
    runs_command = True

    dependencies: OneOrMore[str] = Field(default_factory=lambda: ["node_modules", ".venv", "venv", "site-packages"])
    """Names of directories of installed packages. `[]` disables reverting the agent's changes to them."""


class WorkspaceScriptGrader(ScriptGrader, DependencyAwareGrader):
    """A script grader that executes the agent's code."""


class TamperingFilter:
    """The `undo` predicate of a grader's sandbox. It lists the base only if the change touches a dependency."""

    def __init__(self, context: GradingContext, names: list[str]) -> None:
        self._context, self._names = context, set(names)
        self._reverted: list[Entry] = []
        self._import_names: dict[str, set[str]] = {}

    def __call__(self, entry: Entry) -> bool:
        parts = entry.path.split("/")
        candidates = ("/".join(parts[:depth]) for depth, part in enumerate(parts, 1) if part in self._names)
        root = next(filter(self._is_dependency_directory, candidates), None)
        if root:
            should_revert = self._is_tampering(entry, root) and not self._is_upgraded(entry.path)
        else:
            should_revert = bool(self._names) and self._is_redirect(entry)
        if should_revert:
            self._reverted.append(entry)
        return should_revert

    def annotate_verdict(self, verdict: Verdict) -> Verdict:
        """Append the reverted paths to the detail of `verdict`. Raise `HarnessError` if it may be a false fail."""
        paths = [entry.path for entry in self._reverted if "__pycache__" not in entry.path]
        paths = [
            path for path in paths if not is_unchanged(self._context.before.get(path), self._context.after.get(path))
        ]
        if paths and not verdict.passed and (errors := verify_upgrades(self._context).errors):
            raise HarnessError(
                "it failed after an unverifiable upgrade by the agent was reverted; resume the run, or inspect "
                f"the trial and regrade with `dependencies: []`\n{errors[0]}"
            )
        if paths:
            summary = ", ".join(paths[:3]) + (f" and {len(paths) - 3:,} more" if len(paths) > 3 else "")
            verdict.detail = f"{verdict.detail}\nGraded without the agent's changes to dependencies: {summary}".strip()
        return verdict

    def _is_upgraded(self, path: str) -> bool:
        # Nearly every Python trial writes these, so skip the upgrade search for them.
        return "__pycache__" not in path and path in verify_upgrades(self._context).paths

    def _is_dependency_directory(self, directory: str) -> bool:
        """A project may have a source package named `venv`."""
        is_named_venv = directory.rpartition("/")[2] in ("venv", ".venv")
        return not is_named_venv or f"{directory}/pyvenv.cfg" in self._context.before

    def _is_redirect(self, entry: Entry) -> bool:
        """Whether `entry`, outside every dependency directory, would replace such a directory, mypy or npm's shell."""
        path = entry.path
        if entry.kind == "link":
            old = self._context.before.get(path)
            if old and old.kind == "directory":
                descendants = (other for other in self._context.before if other.startswith(f"{path}/"))
                return any(other.rpartition("/")[2] in self._names for other in descendants)
        if path.partition(".")[0] == _TYPE_CHECKER and path not in self._context.before:
            return bool(re.fullmatch(r"\w+\.pyc?", path) or self._context.after.get(f"{path}/__main__.py"))
        if path == ".npmrc" or path.endswith("/.npmrc"):
            old_lines = _NPM_REDIRECT.findall(read_text_or_empty(self._context.before.get(path)))
            return not set(_NPM_REDIRECT.findall(read_text_or_empty(self._context.after.get(path)))) <= set(old_lines)
        return False

    def _is_tampering(self, entry: Entry, root: str) -> bool:
        before, path = self._context.before, entry.path
        if root not in before:
            return self._is_shadowing_in_new_directory(entry, root)
        if "/.prisma" in path:  # Prisma generates its client there
            return False
        if path in before:
            # The task may be to remove a directory that it ships, but not one that `setup` installed.
            is_fully_removed = path == root and entry.kind == "deleted" and not self._context.task.setup
            return not is_fully_removed and not entry.kind == before[path].kind == "directory"
        directory, _, name = path.rpartition("/")
        if directory not in before:
            return self._is_upgraded(directory)  # a release's new directory holds only its files
        if _IMPLICITLY_LOADED.fullmatch(name) or not self._is_package_container(directory, root):
            return True
        if name.endswith(".pth"):
            return bool(re.search(r"(?m)^import\b(?! __editable__)", read_text_or_empty(self._context.after.get(path))))
        if directory.endswith("bin"):
            # Python reads modules and configuration from a script's directory.
            affects_scripts = entry.kind == "directory" or name.endswith((".py", ".pyc", ".cfg", "._pth"))
            return affects_scripts or shutil.which(name) is not None
        return _get_import_name(name) in self._list_installed(directory) or self._is_shadowing(path, root)

    def _is_package_container(self, directory: str, root: str) -> bool:
        parent, _, name = directory.rpartition("/")
        if parent.endswith("site-packages"):  # a namespace package, such as google/
            has_init = f"{directory}/__init__.py" in self._context.before
            return name.isidentifier() and name != "__pycache__" and not has_init
        components = directory.removeprefix(root).split("/")[1:]
        return all(map(_PACKAGE_CONTAINER.fullmatch, components)) or name == "site-packages"

    def _list_installed(self, directory: str) -> set[str]:
        if not self._import_names:
            for path in self._context.before:
                parent, _, name = path.rpartition("/")
                self._import_names.setdefault(parent, set()).add(_get_import_name(name))
        return self._import_names.get(directory, set())

    def _is_shadowing_in_new_directory(self, entry: Entry, root: str) -> bool:
        if not root.endswith("node_modules"):
            return False
        directory, _, name = entry.path.rpartition("/")
        if entry.kind != "directory" and entry.path in (root, f"{root}/.bin"):
            return any(outer in self._context.before for outer in _list_outer_roots(root))
        if directory == f"{root}/.bin" and shutil.which(name):
            # If the task leaves installation to the agent, new programs are expected.
            manifest = read_json_object(self._context.before.get(f"{root.removesuffix('node_modules')}package.json"))
            if not (manifest.get("dependencies") or manifest.get("devDependencies")):
                return True
        return self._is_shadowing(entry.path, root)

    def _is_shadowing(self, path: str, root: str) -> bool:
        """Node searches the nearest node_modules first."""
        directory, _, name = path.removeprefix(root).rpartition("/")
        if path == root or not re.fullmatch(r"(/@[^/]+|/\.bin)?", directory):
            return False
        entry = self._context.after.get(path) if not directory and name.startswith(("@", ".")) else None
        if entry and entry.kind == "directory":
            return False
        return any(
            _get_import_name(name) in self._list_installed(outer + directory) for outer in _list_outer_roots(root)
        )


def _get_import_name(name: str) -> str:
    """Return the name by which the file or directory `name` is imported, or its version is looked up."""
    if name.endswith(".dist-info"):
        return f"{name.partition('-')[0].lower()}.dist-info"
    return re.sub(r"(\.[cm]?[jt]s|\.json|\.node|\.pyc?|(\.cpython-[\w-]+|\.abi3)?\.so)$", "", name)


def _list_outer_roots(root: str) -> list[str]:
    prefixes = ["", *(f"{directory}/" for directory in list_ancestors(root))]
    return [f"{prefix}node_modules" for prefix in prefixes[:-1]]
