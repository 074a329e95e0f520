"""Format-independent report blocks, which the terminal and Markdown renderers share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from evalfleet.text import sanitize_text

MAX_ROWS = 20


@dataclass
class Heading:
    text: str
    level: int = 2


@dataclass
class Table:
    columns: list[str]
    rows: list[list[str]]


@dataclass
class BulletList:
    lines: list[str]


@dataclass
class Verbatim:
    text: str


@dataclass
class Banner:
    """An emphasized one-line verdict."""

    text: str
    is_success: bool = False


Block = Heading | Table | BulletList | Verbatim | Banner | str
"""Block text is untrusted: renderers escape it, and preserve line breaks only in `Verbatim`."""


def to_single_line(text: str) -> str:
    """Remove control characters and line breaks, so that `text` cannot forge additional report lines."""
    return " ".join(sanitize_text(text).replace("\t", " ").splitlines())


def truncate_text(text: str, max_length: int = 300) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 3]}..."


def format_names(names: Sequence[str], max_count: int = 5) -> str:
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(to_single_line(truncate_text(name, 80)) for name in names[:max_count]) + suffix


def build_truncated_table(
    columns: list[str], rows: Iterable[list[str]], total: int, hint: str, max_rows: int = MAX_ROWS
) -> Iterator[Block]:
    """Yield a table of at most `max_rows` of `total` rows, then `hint`, which says where to find any others."""
    yield Table(columns, [[truncate_text(cell) for cell in row] for row in islice(rows, max_rows)])
    if total > max_rows:
        yield f"And {total - max_rows:,} more; {hint}."
