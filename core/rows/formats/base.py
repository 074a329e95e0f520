"""What all readers share: their options, their records, and the conversion of a value to text."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from evalfleet.errors import UsageError
from evalfleet.settings import Limits, format_limit_error

NOT_UTF8_MESSAGE = "the text is not UTF-8 or contains a NUL; save it as UTF-8 (`CSV UTF-8` in a spreadsheet)"
INVALID_CHARACTER = re.compile("[\udc80-\udcff\x00]")
_CONTAINER_KEYS = ("examples", "data", "rows", "tests", "test", "samples", "questions", "items", "records", "instances")
_encode_json = json.JSONEncoder(ensure_ascii=False).encode


@dataclass(frozen=True)
class Source:
    path: Path
    limits: Limits
    known_columns: frozenset[str]
    """Normalized names, by which a header is told from a title, and a record from an object that holds records."""
    table: str | None = None
    """The worksheet, or the key of the list of records."""
    value_column: str | None = None
    """If set, a JSON object of {id: value} is read as records with `id` and this column."""

    def create_error(self, location: str, message: str) -> UsageError:
        return UsageError(f"{self.path}, {location}: {message}")

    def create_size_error(self, location: str, subject: str = "this row") -> UsageError:
        return self.create_error(location, format_limit_error(subject, self.limits, "max_row"))

    def create_extra_error(self, extra: str) -> UsageError:
        return UsageError(f"reading {self.path} needs the `{extra}` extra: pip install 'evalfleet[{extra}]'")

    def select_table(self, names: list[str]) -> str:
        """Return the one of `names` that --table selects, or else the only one, or the only one with a usual name."""
        if self.table is not None:
            candidates = [name for name in names if name == self.table]
        else:
            candidates = names if len(names) == 1 else [name for name in names if name.lower() in _CONTAINER_KEYS]
        if len(candidates) == 1:
            return candidates[0]
        if not names:
            raise UsageError(f"{self.path} has no list of rows")
        raise UsageError(f"{self.path} has the tables {format_columns(names)}; choose one with --table")


@dataclass(slots=True)
class SourceRecord:
    location: str
    """Such as `line 3`."""
    fields: dict[str, Any]
    is_typed: bool = True
    """False for a table, in which every value is text."""
    has_decimal_commas: bool = False  # if so, 1,234 is ambiguous


class SourceFloat(float):
    """A float that keeps its source text, so that 1.10 is not read as 1.1."""

    def __init__(self, source: str) -> None:
        self.source = source


def to_text(value: Any) -> str:
    """Return `value` as text, so that every format gives the same row. None gives ""."""
    if value is None or isinstance(value, str):
        return value or ""
    return value.source if isinstance(value, SourceFloat) else _encode_json(value)


@lru_cache(1024)
def normalize_column(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def format_columns(names: list[str]) -> str:
    return ", ".join(f"`{name[:60]}`" for name in names[:40]) + ", ..." * (len(names) > 40)


def build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("an object has a duplicate key")
    return fields


def create_record(source: Source, location: str, value: Any) -> SourceRecord:
    """Return `value` as a record, after checking its type and size. For formats whose records are not lines."""
    if not isinstance(value, dict):
        raise source.create_error(location, "each row must be an object of named fields")
    # Stops at the limit, since YAML aliases can make a value far larger than its file.
    size, pending = 0, [value]
    while pending and size <= source.limits.max_row:
        item: Any = pending.pop()
        if isinstance(item, str):
            size += len(item) if item.isascii() else len(item.encode(errors="replace"))
        elif isinstance(item, dict | list):
            size += len(item)
            pending += item.values() if isinstance(item, dict) else item
    if size > source.limits.max_row:
        raise source.create_size_error(location)
    return SourceRecord(location, value)
