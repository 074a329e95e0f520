"""The agent's work as a judge sees it: its diff and transcript, masked and of bounded length."""

from collections import deque
from collections.abc import Iterable, Iterator

from evalfleet.filesystem.patches import iter_patch_lines
from evalfleet.filesystem.trees import Entry
from evalfleet.graders.answers import get_final_answer, read_transcript
from evalfleet.graders.base import GradingContext
from evalfleet.graders.files.contents import is_unchanged
from evalfleet.graders.files.globs import Globs
from evalfleet.text import pluralize, sanitize_text

_MAX_FILES, _MAX_FILE_BYTES = 300, 1 << 20
_MAX_EVENT_CHARS, _MAX_ANSWER_CHARS = 2000, 10_000


class Submission:
    """The diff gets at most `max_chars` characters, and the transcript half as many."""

    def __init__(self, context: GradingContext, files: Globs, max_chars: int) -> None:
        self._context, self.shortened = context, set[str]()
        self.fields = {
            "task": self._clean(context.task.prompt),  # without the prompt template, which would identify the arm
            "diff": self._build_diff(files, max_chars),
            "transcript": self._build_transcript(max_chars // 2),
            "final_answer": self._shorten(self._clean(get_final_answer(context).text), _MAX_ANSWER_CHARS, "answer"),
        }

    def _clean(self, text: str) -> str:
        return sanitize_text(self._context.masker.mask_text(text))

    def _shorten(self, text: str, max_chars: int, part: str) -> str:
        if len(text) <= max_chars:
            return text
        self.shortened.add(part)
        half = max_chars // 2
        return f"{text[:half]}\n[{len(text) - 2 * half:,} characters omitted]\n{text[len(text) - half :]}"

    def _build_diff(self, files: Globs, max_chars: int) -> dict[str, str]:
        """Return each changed file's patch. Long ones share what short ones leave, so that none hides another."""
        old, new = map(files.select, (self._context.before, self._context.after))
        paths = sorted(path for path in old | new if not is_unchanged(old.get(path), new.get(path)))
        patches = {
            self._clean(path): self._clean(_format_patch(old.get(path), new.get(path))) for path in paths[:_MAX_FILES]
        }
        remaining_chars = max_chars
        for index, path in enumerate(sorted(patches, key=lambda path: len(patches[path]))):
            share = max(0, remaining_chars) // (len(patches) - index)
            patches[path] = self._shorten(patches[path], share, "diff")
            remaining_chars -= len(patches[path])
        if len(paths) > _MAX_FILES:
            self.shortened.add("diff")
            patches["..."] = f"[{pluralize(len(paths) - _MAX_FILES, 'more changed file')} omitted]"
        return patches

    def _build_transcript(self, max_chars: int) -> list[str]:
        events, omitted_count = _keep_ends(self._iter_events(), max_chars)
        if omitted_count:
            self.shortened.add("transcript")
        return events

    def _iter_events(self) -> Iterator[str]:
        for event in read_transcript(self._context):
            if event.kind not in ("thinking", "answer"):
                text = self._clean(f"{event.kind} {event.tool}".strip() + f": {event.text}")
                yield self._shorten(text, _MAX_EVENT_CHARS, "transcript")


def _format_patch(old: Entry | None, new: Entry | None) -> str:
    change = "modified" if old and new else "added" if new else "deleted"
    if any(entry and entry.size > _MAX_FILE_BYTES for entry in (old, new)):
        return f"{change}, too large to show"
    before, after = map(_read_content, (old, new))
    if b"\0" in before or b"\0" in after:
        return f"{change}, binary"
    return "\n".join([change, *iter_patch_lines(before, after)])


def _read_content(entry: Entry | None) -> bytes:
    if entry is None:
        return b""
    return entry.read() if entry.kind == "file" else f"{entry.kind} {entry.target}\n".encode(errors="replace")


def _keep_ends(events: Iterable[str], max_chars: int) -> tuple[list[str], int]:
    """Return the first and last `events` that fit in `max_chars`, and the number that were omitted between them."""
    head: list[str] = []
    tail: deque[str] = deque()
    head_chars = tail_chars = omitted_count = 0
    for event in events:
        if head_chars < max_chars // 2:
            head.append(event)
            head_chars += len(event)
            continue
        tail.append(event)
        tail_chars += len(event)
        while tail and head_chars + tail_chars > max_chars:
            tail_chars -= len(tail.popleft())
            omitted_count += 1
    marker = [f"[{pluralize(omitted_count, 'event')} omitted]"] if omitted_count else []
    return [*head, *marker, *tail], omitted_count
