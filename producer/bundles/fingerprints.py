"""Digests of each task's input, instructions and graders, by which `diff` knows what changed between runs.

The input is the prompt, setup, `env` and the starting files, less the agent's instructions. The graders are their
keys, the task's own files, and any other part of the suite that these name, such as lib/ in `../lib/check.sh`.
Solutions and includes are in neither: one decides no verdict, and the other is what is being tested.

An image and its build context are input. So is all that a Harbor task defines, except its verifiers and their tests.
"""

import hashlib
import json
import posixpath
import re
from bisect import bisect_left
from collections import defaultdict
from functools import cache, cached_property
from pathlib import Path

from evalfleet.filesystem.trees import Entry, list_ancestors
from evalfleet.records.harbor import HarborTask
from evalfleet.records.task import Task
from evalfleet.store.blobs import hash_stream
from evalfleet.suites.ablations import is_instruction
from evalfleet.suites.loader import Suite

Part = tuple[str, str]
"""Files that are digested together: a directory of the suite, and a group of its files."""
Files = list[tuple[str, Entry]]

_START, _INSTRUCTIONS, _GRADERS, _UNUSED = "/start", "/instructions", "/graders", "/unused"
# Editors and tools rewrite these on their own.
_GENERATED_FILE = re.compile(r"(^|/)(__pycache__/|\.\w+_cache/|\.DS_Store$|\.git/(index$|logs/|\w+_HEAD$))|~$|\.swp$")
_DOCUMENT = re.compile(r"[^/]*\.md|(readme|prompt)(\.txt)?", re.IGNORECASE)
_NAME = re.compile(r"(?:\.\./)?[\w+]+(?:-[\w+]+)*")
_MAX_SCRIPT_BYTES = 1 << 18


def fingerprint_tasks(suite: Suite, tasks: list[Task], entries: list[Entry]) -> list[Task]:
    """Return `tasks` with their `digests`."""
    parts = _group_entries(suite, entries)
    trees = _TreeIndex(entries)
    parts_by_name = _index_by_name(parts)
    known_names = {name for _, name in parts_by_name}

    @cache
    def hash_part(part: Part) -> str:
        return _hash_files(parts.get(part, []))

    @cache
    def list_references(part: Part) -> set[str]:
        return {name for _, entry in parts.get(part, []) for name in _find_names(_read_script(entry)) & known_names}

    def hash_with_references(task: Task, found: set[Part], pending: set[str]) -> list[str]:
        while pending:
            name = pending.pop()
            for part in [*parts_by_name.get(("", name), []), *parts_by_name.get((task.directory, name), [])]:
                if part not in found:
                    found.add(part)
                    pending |= list_references(part)
        return sorted(map(hash_part, found))

    def digest_general_task(task: Task) -> dict[str, str]:
        specs = [grader.model_dump() for grader in sorted(task.graders, key=lambda grader: grader.id)]
        own, env = (task.directory, _GRADERS), sorted(task.env.items())
        files = hash_with_references(
            task, {own}, list_references(own) | _find_names(json.dumps(specs, ensure_ascii=False).replace("\\n", " "))
        )
        graders = _hash_values(json.dumps(specs, sort_keys=True), env, files)
        # A regrade keeps what its agent received.
        starts = task.repo or "", f"{task.directory}/repo"
        inputs = task.prompt.strip(), task.repo_setup, task.setup, env, [hash_part((start, _START)) for start in starts]
        # Only when set, so that other tasks stay comparable with runs stored before the key existed.
        flags = ["keep_git_history"] if task.keep_git_history else []
        flags += _describe_image(task, trees)
        instructions = _hash_values(*(hash_part((start, _INSTRUCTIONS)) for start in starts))
        return {"graders": graders, "input": _hash_values(*inputs, *flags), "instructions": instructions}

    def fingerprint_task(task: Task) -> Task:
        digests = _digest_harbor_task(task, task.harbor, trees) if task.harbor else digest_general_task(task)
        return task.model_copy(update={"digests": digests | task.digests | {"graders": digests["graders"]}})

    return list(map(fingerprint_task, tasks))


class _TreeIndex:
    """Looks up the files under a directory of the suite."""

    def __init__(self, entries: list[Entry]) -> None:
        self._entries = entries

    @cached_property
    def _sorted_files(self) -> list[Entry]:
        return sorted((entry for entry in self._entries if entry.kind != "directory"), key=lambda entry: entry.path)

    def _list_range(self, start: str, end: str) -> list[Entry]:
        indexes = (bisect_left(self._sorted_files, path, key=lambda entry: entry.path) for path in (start, end))
        return self._sorted_files[slice(*indexes)]

    def list_files(self, *parts: str, link_depth: int = 8) -> Files:
        """Return the files at or under the path `parts`, relative to it, with those that its symlinks lead to."""
        path = posixpath.normpath(posixpath.join(*parts))
        under = self._sorted_files if path == "." else self._list_range(f"{path}/", f"{path}0")  # "0" follows "/"
        files: Files = []
        for entry in (*self._list_range(path, f"{path}\0"), *under):
            if _GENERATED_FILE.search(name := posixpath.relpath(entry.path, path)):
                continue
            files.append((name, entry))
            if entry.kind == "link" and link_depth:
                target = posixpath.normpath(posixpath.join(posixpath.dirname(entry.path), entry.target))
                if not f"{target}/".startswith(f"{path}/") and path != ".":
                    linked = self.list_files(target, link_depth=link_depth - 1)
                    files += [(f"{name}/{inner}", linked_entry) for inner, linked_entry in linked]
        return files


def _hash_files(files: Files) -> str:
    return _hash_values(*((path, entry.mode & 0o100, _hash_content(entry)) for path, entry in files))


def _describe_image(task: Task, trees: _TreeIndex) -> list[str]:
    """Return nothing for a task without an image, so that it stays comparable with runs stored before images."""
    keys = [f"{key}={value}" for key in ("image", "workdir", "user") if (value := getattr(task, key))]
    if not task.dockerfile:
        return keys
    dockerfile = posixpath.normpath(f"{task.directory}/{task.dockerfile}")
    context, name = posixpath.split(dockerfile)
    # A context that contains the task holds its graders and solutions too, which are not input.
    contains_task = not context or f"{task.directory}/".startswith(f"{context}/")
    return [*keys, name, _hash_files(trees.list_files(dockerfile if contains_task else context))]


def _digest_harbor_task(task: Task, harbor: HarborTask, trees: _TreeIndex) -> dict[str, str]:
    is_environment_used = task.dockerfile or task.layout.starting_files == "environment"
    environment = trees.list_files(task.directory, "environment") if is_environment_used else []
    step_files = [_hash_files(trees.list_files(task.directory, step.files)) for step in harbor.steps if step.files]
    settings = harbor.model_dump(
        exclude={
            "reward_strategy": True,
            "solution_env": True,
            "steps": {"__all__": {"verifier", "solution", "timeout"}},
        },
        exclude_defaults=True,
    )
    env, starting_files = sorted(task.env.items()), [item for item in environment if not is_instruction(item[0])]
    inputs = task.prompt.strip(), task.setup, env, task.image, task.workdir, json.dumps(settings, sort_keys=True)
    verifiers = [
        (
            json.dumps(step.verifier.model_dump(exclude_defaults=True), sort_keys=True),
            [_hash_files(trees.list_files(task.directory, path)) for path in step.verifier.source_directories],
        )
        for step in harbor.steps
    ]
    return {
        "graders": _hash_values(harbor.reward_strategy, env, verifiers),
        "input": _hash_values(*inputs, _hash_files(starting_files), step_files),
        "instructions": _hash_files([item for item in environment if is_instruction(item[0])]),
    }


def _group_entries(suite: Suite, entries: list[Entry]) -> dict[Part, Files]:
    sources = {Path(include.source) for includes in suite.includes.values() for include in includes}
    roles = {str(path.relative_to(suite.root)): _UNUSED for path in sources if path.is_relative_to(suite.root)}
    roles |= {task.repo: _START for task in suite.tasks if task.repo}
    for task in suite.tasks:
        roles |= {task.directory: _GRADERS, f"{task.directory}/repo": _START, f"{task.directory}/solutions": _UNUSED}
    parts: dict[Part, Files] = defaultdict(list)
    for entry in entries:
        owner = next((parent for parent in reversed([*list_ancestors(entry.path), entry.path]) if parent in roles), "")
        path, role = entry.path.removeprefix(f"{owner}/"), roles.get(owner)
        if entry.kind == "directory" or _GENERATED_FILE.search(path) or role == _UNUSED:
            continue
        if role == _START:
            parts[owner, _INSTRUCTIONS if is_instruction(path) else _START].append((path, entry))
        elif role == _GRADERS and path != "task.yaml":
            parts[owner, path if _DOCUMENT.fullmatch(path) else _GRADERS].append((path, entry))
        elif role is None and path != "suite.yaml":
            parts["", path.removeprefix("tasks/").partition("/")[0]].append((path, entry))
    return parts


def _index_by_name(parts: dict[Part, Files]) -> dict[tuple[str, str], list[Part]]:
    """Index the parts that count only if a grader refers to them, by owner and by the first word of their name."""
    found = defaultdict(list)
    for owner, group in parts:
        scope, name = ("", f"../{owner.rpartition('/')[2]}") if group == _GRADERS else (owner, group)
        if group not in (_START, _INSTRUCTIONS) and (word := _NAME.search(name)):
            found[scope, word[0]].append((owner, group))
    return found


def _find_names(text: str) -> set[str]:
    words = set(_NAME.findall(text))
    return words | {word.removeprefix("../") for word in words}


def _read_script(entry: Entry) -> str:
    if entry.kind != "file":
        return entry.target
    with entry.open() as file:
        return file.read(_MAX_SCRIPT_BYTES).decode(errors="replace")


def _hash_content(entry: Entry) -> str:
    return hash_stream(entry.open()) if entry.kind == "file" else entry.target


def _hash_values(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:16]
