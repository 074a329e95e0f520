"""Unified diffs of file contents, in bounded time."""

import difflib
from collections.abc import Iterator
from io import BytesIO

# difflib is quadratic in the number of lines between the first change and the last.
_MAX_ALIGNED_LINES = 5000
_CONTEXT_LINES = 3


def iter_patch_lines(before: bytes, after: bytes) -> Iterator[str]:
    """Yield the lines of the hunks of a unified diff."""
    old, new = BytesIO(before).readlines(), BytesIO(after).readlines()
    if old == new:
        return
    start = max(_count_common_prefix(old, new) - _CONTEXT_LINES, 0)
    end = max(_count_common_prefix(old[start:][::-1], new[start:][::-1]) - _CONTEXT_LINES, 0)
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    if min(len(old), len(new)) > _MAX_ALIGNED_LINES:
        hunks = [[("replace", 0, len(old), 0, len(new))]]
    else:
        hunks = list(difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT_LINES))
    for hunk in hunks:
        (_, old_from, _, new_from, _), (_, _, old_to, _, new_to) = hunk[0], hunk[-1]
        old_range = _format_range(start + old_from, old_to - old_from)
        yield f"@@ -{old_range} +{_format_range(start + new_from, new_to - new_from)} @@"
        for opcode, old_from, old_to, new_from, new_to in hunk:
            yield from _prefix_lines(" " if opcode == "equal" else "-", old[old_from:old_to])
            if opcode != "equal":
                yield from _prefix_lines("+", new[new_from:new_to])


def _count_common_prefix(old: list[bytes], new: list[bytes]) -> int:
    return next((index for index, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))


def _format_range(first: int, length: int) -> str:
    return f"{first + bool(length)},{length}"


def _prefix_lines(sign: str, lines: list[bytes]) -> Iterator[str]:
    for line in lines:
        yield sign + line.removesuffix(b"\n").decode(errors="replace")
        if not line.endswith(b"\n"):
            yield "\\ No newline at end of file"
