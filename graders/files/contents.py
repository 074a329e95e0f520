"""Size-limited reading and comparison of entries."""

import json
import posixpath
from typing import Any

from evalfleet.filesystem.trees import Entry

MAX_TEXT_BYTES = 16 << 20


class UnreadableError(Exception):
    """A file cannot be checked. The message names the file and becomes the detail of a fail."""


def read_text(entry: Entry, max_bytes: int = MAX_TEXT_BYTES) -> str:
    if entry.kind != "file":
        raise UnreadableError(f"{entry.path} is a {entry.kind}, not a file")
    if entry.size > max_bytes:
        raise UnreadableError(
            f"{entry.path} is too large to check: {entry.size:,} bytes, and the limit is {max_bytes:,}"
        )
    return entry.read().decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def read_text_or_empty(entry: Entry | None) -> str:
    try:
        return read_text(entry) if entry else ""
    except UnreadableError:
        return ""


def read_json_object(entry: Entry | None) -> dict[str, Any]:
    """Return the JSON object in `entry`, or an empty dict if it has none."""
    try:
        value = json.loads(read_text_or_empty(entry))
    except ValueError, RecursionError:
        return {}
    return value if isinstance(value, dict) else {}


def resolve_link_target(link: Entry) -> str:
    """Return the target of `link` as a workspace-relative path."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(link.path), link.target))


def is_unchanged(old: Entry | None, new: Entry | None) -> bool:
    """Whether `old` and `new` have the same content, ignoring times and modes."""
    if old is new or old is None or new is None:
        return old is new
    if (old.kind, old.size, old.target) != (new.kind, new.size, new.target):
        return False
    if old.kind != "file":
        return True
    with old.open() as first, new.open() as second:
        while chunk := first.read(1 << 20):
            if chunk != second.read(1 << 20):
                return False
    return True
