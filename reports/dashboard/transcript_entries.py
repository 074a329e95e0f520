"""A transcript as entries: each tool call with its result, followed by the events of the subagent that it started."""

import marshal
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import IO, Any

from evalfleet.filesystem.scratch import get_scratch_root
lazy from evalfleet.transcripts.events import TranscriptEvent

type Entry = dict[str, Any]


def iter_entries(events: Iterable[TranscriptEvent]) -> Iterator[Entry]:
    """Yield the entries of `events`, depth first.

    A result or a subagent's event may come at any distance after its call. So all events from the first call onwards
    are spooled to a file, and only their offsets stay in memory.
    """
    with tempfile.TemporaryFile(dir=get_scratch_root(None)) as spool:
        tree, previous_line = _EntryTree(spool), 0
        for event in events:
            entry = _create_entry(event, previous_line)
            previous_line = max(previous_line, event.line)
            if tree.has_calls or event.kind == "tool_call":
                tree.add_entry(event, entry)
            else:
                yield entry | {"depth": int(bool(event.parent_call_id))}
        yield from tree.iter_depth_first()


def _create_entry(event: TranscriptEvent, previous_line: int) -> Entry:
    entry: Entry = {
        "index": event.index,
        # A grader may cite a line that holds no event. Such a line belongs to the next event.
        "lines": (min(previous_line + 1, event.line), event.line),
        "kind": event.kind,
        "text": event.text,
    }
    if event.kind == "tool_call":
        entry |= {"tool": event.tool, "is_command": bool(event.command)}
    return entry | {"failed": True} if event.failed or event.kind == "error" else entry


class _EntryTree:
    """Entries are identified by their offsets in `spool`."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool, self._size = spool, 0
        self._children: dict[int | None, list[int]] = defaultdict(list)
        self._results: dict[int, int] = {}
        self._calls: dict[str, int] = {}
        self._pending_calls: dict[tuple[str, str], list[int]] = defaultdict(list)

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def add_entry(self, event: TranscriptEvent, entry: Entry) -> None:
        offset, parent = self._size, self._calls.get(event.parent_call_id) if event.parent_call_id else None
        # A subagent's event is nested even if the call that started it is unknown.
        entry["depth"] = int(bool(event.parent_call_id) and parent is None)
        self._size += self._spool.write(marshal.dumps(entry))
        key = event.parent_call_id, event.call_id
        if event.kind == "tool_result" and (pending := self._pending_calls.get(key)):
            # An id that is reused, or empty, belongs to its latest call that has no result.
            self._results[pending.pop()] = offset
            return
        self._children[parent].append(offset)
        if event.kind == "tool_call":
            self._calls[event.call_id] = offset
            self._pending_calls[key].append(offset)

    def iter_depth_first(self) -> Iterator[Entry]:
        stack = [iter(self._children[None])]
        while stack:
            if (offset := next(stack[-1], None)) is None:
                stack.pop()
                continue
            entry = self._read_entry(offset)
            entry["depth"] += len(stack) - 1
            if offset in self._results:
                entry["result"] = self._read_entry(self._results[offset])
            yield entry
            stack.append(iter(self._children.get(offset, ())))

    def _read_entry(self, offset: int) -> Entry:
        self._spool.seek(offset)
        entry: Entry = marshal.load(self._spool)
        return entry
