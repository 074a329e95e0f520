"""The per-path rules of an ablation, shared by the workspace and every commit of its history."""

import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field

from evalfleet.filesystem.trees import Entry
from evalfleet.graders.files.globs import Globs
from evalfleet.suites.ablations import SKILL
from evalfleet.workers.ablation.mentions import MentionEraser

SOURCE_FILES = Globs(["**"])
"""Every path except dependencies and git's own files."""
_MAX_EDITABLE_BYTES = 1 << 20


def select_removed_paths(globs: Globs, paths: Iterable[str]) -> set[str]:
    """Return the `paths` that match `globs`. A SKILL.md under a skills directory selects its whole skill."""
    selected = set()
    for path in (path for path in paths if path in globs):
        directory, name = posixpath.split(path)
        is_skill_root = name == SKILL and posixpath.basename(posixpath.dirname(directory)) in ("skills", "skill")
        selected.add(directory if is_skill_root else path)
    return selected


@dataclass
class AblationRules:
    globs: Globs
    eraser: MentionEraser
    replacements: dict[str, Entry]
    added_paths: set[str]
    """The paths in `replacements` that did not exist before."""
    former_paths: set[str] = field(default_factory=set)
    """The paths of removed files before a commit renamed them."""

    def is_removed(self, path: str) -> bool:
        removed = self.eraser.is_removed(path) or path in self.former_paths or path in self.globs
        return removed and path not in self.replacements

    def is_editable(self, path: str, size: int) -> bool:
        return size <= _MAX_EDITABLE_BYTES and path not in self.replacements and path in SOURCE_FILES
