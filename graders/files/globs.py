"""Selecting entries by glob."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator
from wcmatch import glob

from evalfleet.filesystem.trees import Entry
from evalfleet.graders.base import GradingContext
from evalfleet.graders.files.contents import is_unchanged, resolve_link_target
from evalfleet.records.task import OneOrMore, RelativePath

_FLAGS = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE | glob.FORCEUNIX
_SKIPPED_DIRECTORIES = {".git", "node_modules", ".venv", "__pycache__", ".pytest_cache"}


def _validate_glob(pattern: str) -> str:
    if pattern.startswith("!"):
        raise ValueError("a glob cannot start with '!'; list exclusions under `exclude`")
    if "\\" in pattern:
        raise ValueError(f"'{pattern}': separate directories with '/'")
    try:
        glob.compile(pattern, flags=_FLAGS)
    except Exception as error:  # wcmatch and its brace expander share no base class
        raise ValueError(f"'{pattern}' is not a valid glob: {error}") from None
    return pattern


Glob = Annotated[RelativePath, AfterValidator(_validate_glob)]
GlobList = OneOrMore[Glob]


class Globs:
    """Globs relative to the workspace root. A directory also matches its descendants."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns = list(patterns)
        # Each also matches literally, for names such as app/[id]/page.tsx.
        variants = {variant for pattern in self.patterns for variant in (pattern, glob.escape(pattern))}
        descendants = [f"{variant}/**" for variant in variants if not variant.endswith("*")]
        self._matcher = glob.compile([*variants, *descendants], flags=_FLAGS, limit=0)
        self._skipped = _SKIPPED_DIRECTORIES - {part for pattern in self.patterns for part in pattern.split("/")}

    def __contains__(self, path: str) -> bool:
        """Wildcards skip .git, caches and dependency directories unless a pattern names them."""
        return self._skipped.isdisjoint(path.split("/")) and self._matcher.match(path)

    def select(self, listing: dict[str, Entry], exclude: Iterable[str] = ()) -> dict[str, Entry]:
        """Return the matching entries other than directories, sorted by path."""
        excluded = Globs(exclude)
        paths = (path for path, entry in listing.items() if entry.kind != "directory" and path in self)
        return {path: listing[path] for path in sorted(paths) if path not in excluded}

    def __str__(self) -> str:
        return ", ".join(self.patterns)


def find_escaping_symlinks(context: GradingContext, globs: Globs, exclude: Iterable[str]) -> list[str]:
    """Return a violation for each new symlink that moves content out of the files that `globs` selects."""
    exclude = list(exclude)
    old, new = globs.select(context.before, exclude), globs.select(context.after, exclude)
    violations = []
    for path, entry in context.after.items():
        if entry.kind != "link" or is_unchanged(context.before.get(path), entry):
            continue
        target = resolve_link_target(entry)
        if target not in new and (path in new or any(other.startswith(f"{path}/") for other in old)):
            violations.append(f"{path} is now a link to {entry.target}, and links are not followed")
    return violations
