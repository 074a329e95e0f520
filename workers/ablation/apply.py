"""Application of an ablation to a base snapshot, leaving no trace of the removed files."""

import os
import posixpath
from dataclasses import replace
from pathlib import Path

from evalfleet.environments.base import DEFAULT_WORKDIR
from evalfleet.filesystem.trees import (
    Entry,
    extract_entries,
    list_ancestors,
    prepend_ancestors,
    read_entry,
    remove_path,
    walk_tree,
)
from evalfleet.graders.files.globs import Globs
from evalfleet.records.task import Ablation
from evalfleet.suites.ablations import AGENT_DIRECTORIES, SKILL, is_instruction
from evalfleet.workers.ablation.history import rewrite_history
from evalfleet.workers.ablation.mentions import MentionEraser, has_only_headings
from evalfleet.workers.ablation.selection import SOURCE_FILES, AblationRules, select_removed_paths
from evalfleet.workers.runtime.context import JobContext


def apply_ablation(context: JobContext, root: Path, ablation: Ablation) -> bool:
    """Apply `ablation` to the workspace at `root`, and return whether anything changed."""
    entries = {entry.path: entry for entry in walk_tree(root, lambda entry: "/.git/" in f"/{entry.path}")}
    sources = (read_entry(str((context.suite / source).resolve()), path) for path, source in ablation.replace.items())
    replacements = {entry.path: entry for entry in sources if entry}
    globs = Globs(ablation.remove)
    selected = select_removed_paths(globs, entries)
    if not selected and all(_has_same_content(entries.get(path), entry) for path, entry in replacements.items()):
        return False
    rules = AblationRules(globs, MentionEraser(set(), (), set()), replacements, replacements.keys() - entries.keys())
    _apply_rules(root, entries, selected, rules)
    for directory, name in map(posixpath.split, entries):
        if name == ".git" and (not directory or directory in SOURCE_FILES) and (root / directory / name).exists():
            rewrite_history(context, root, posixpath.join(directory, ""), rules)
    return True


def find_ablated_home_paths(home: Path, ablation: Ablation) -> set[str]:
    """Return the paths in the agent directories of `home` that the `**/` globs of `ablation` match."""
    prefixes = [f"{directory}/" for directory in AGENT_DIRECTORIES]

    def is_unrelated(entry: Entry) -> bool:
        return not any(f"{entry.path}/".startswith(name) or name.startswith(f"{entry.path}/") for name in prefixes)

    globs = Globs([pattern for pattern in ablation.remove if pattern.startswith("**/")])
    return select_removed_paths(globs, (entry.path for entry in walk_tree(home, is_unrelated)))


def _has_same_content(old: Entry | None, new: Entry) -> bool:
    return old is not None and old.kind == "file" and old.read() == new.read()


def _apply_rules(root: Path, entries: dict[str, Entry], selected: set[str], rules: AblationRules) -> None:
    """Iterate to a fixed point, since removing a file can orphan another that only pointed to it."""
    links = [entry for entry in entries.values() if entry.kind == "link" and _has_target(root, entry)]
    removed: set[str] = set()
    while True:
        for path in sorted(selected):
            if removed.isdisjoint(list_ancestors(path)):
                removed |= _remove_with_empty_parents(root, path)
        for entry in rules.replacements.values():
            extract_entries(prepend_ancestors(replace(entry, mtime=None)), root)
            removed -= {*list_ancestors(entry.path), entry.path}
        remaining = {path: entry for path, entry in entries.items() if os.path.lexists(root / path)}
        # A replacement may have recreated a removed directory without its other entries.
        removed |= {path for path in entries.keys() - remaining.keys() if posixpath.dirname(path) in remaining}
        kept = {*rules.replacements, *(path for path in remaining if path in SOURCE_FILES)}
        rules.eraser = MentionEraser(removed, entries, kept)
        edits = {}
        for path, entry in remaining.items():
            if entry.kind == "file" and rules.is_editable(path, entry.size):
                data = entry.read()
                if (erased := rules.eraser.erase_from_file(path, data)) != data:
                    edits[path] = erased
        selected = {path for path, data in edits.items() if _is_pointer_file(path) and has_only_headings(data)}
        selected |= {link.path for link in links if link.path in remaining and not _has_target(root, link)}
        selected -= rules.replacements.keys()
        if not selected:
            break
    for path, data in edits.items():
        _overwrite_file(root / path, entries[path], data)


def _is_pointer_file(path: str) -> bool:
    """Return whether `path` may exist only to point one CLI to the real instructions, as CLAUDE.md often does."""
    return is_instruction(path) and posixpath.basename(path) not in ("AGENTS.md", SKILL)


def _has_target(root: Path, link: Entry) -> bool:
    is_in_workspace = link.target.startswith(f"{DEFAULT_WORKDIR}/")
    return os.path.exists(f"{root}{link.target.removeprefix(DEFAULT_WORKDIR)}" if is_in_workspace else root / link.path)


def _remove_with_empty_parents(root: Path, path: str) -> set[str]:
    remove_path(root / path)
    removed = {path}
    for directory in reversed(list_ancestors(path)):
        if os.listdir(root / directory):
            break
        os.rmdir(root / directory)
        removed.add(directory)
    return removed


def _overwrite_file(path: Path, old: Entry, data: bytes) -> None:
    """Preserve the mode and mtime: a newer mtime would reveal the edit and trigger a rebuild."""
    path.chmod(0o600)
    path.write_bytes(data)
    path.chmod(old.mode)
    os.utime(path, (old.mtime or 0, old.mtime or 0))
