"""Storing once the files that several tasks of a suite have in common."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from evalfleet.filesystem.trees import Entry, list_ancestors
from evalfleet.store.blobs import hash_stream

# File systems limit the links to one file, and a worker doubles them for the graders' copy of the suite.
_MAX_LINKS = 10_000


def link_duplicates(entries: list[Entry], task_directories: Collection[str]) -> list[Entry]:
    """Return `entries`, with each file as a hard link to an identical file at the same path of an earlier task.

    No two files of one task are linked, so a copy of its starting or hidden files has no hard link.
    """
    owners = {entry.path: _find_owner(entry.path, task_directories) for entry in entries if entry.kind == "file"}
    keys = {
        entry.path: (entry.path.removeprefix(owner), entry.mode, entry.size)
        for entry in entries
        if (owner := owners.get(entry.path))
    }
    key_counts = Counter(keys.values())
    originals: dict[object, tuple[str, int]] = {}
    linked = []
    for entry in entries:
        if entry.path in keys and key_counts[keys[entry.path]] > 1:
            identity = keys[entry.path], hash_stream(entry.open())
            original, link_count = originals.get(identity, ("", _MAX_LINKS))
            if link_count < _MAX_LINKS:
                originals[identity] = original, link_count + 1
                linked.append(replace(entry, hard_link=original))
                continue
            originals[identity] = entry.path, 1
        linked.append(entry)
    return linked


def _find_owner(path: str, task_directories: Collection[str]) -> str | None:
    return next((ancestor for ancestor in list_ancestors(path) if ancestor in task_directories), None)
