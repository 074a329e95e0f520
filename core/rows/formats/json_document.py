"""A JSON array of records, an object that holds such an array, or a single record. The file is never loaded whole."""

import codecs
from collections.abc import Iterator
from decimal import Decimal
from itertools import pairwise
from typing import IO, Any

import ijson

from evalfleet.errors import UsageError
from evalfleet.rows.formats.base import Source, SourceFloat, SourceRecord, create_record, normalize_column
from evalfleet.rows.formats.streams import peek_bytes


class _UniqueKeyDict(dict[str, Any]):
    """Records a duplicate key, since ijson's C backend does not propagate an exception from `__setitem__`."""

    duplicate_key: str | None = None

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self:
            self.duplicate_key = key
        super().__setitem__(key, value)


def read_json_document(source: Source, stream: IO[bytes]) -> Iterator[SourceRecord]:
    count = 0
    try:
        for count, value in enumerate(_iter_values(source, stream), 1):
            yield create_record(source, f"item {count}", _convert_value(value))
    except (ijson.JSONError, ValueError, RecursionError) as error:
        detail = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        position = f" after item {count}" if count else ""
        raise UsageError(f"{source.path} is not valid UTF-8 JSON{position}: {' '.join(detail.split())[:200]}") from None


def _rewind(stream: IO[bytes]) -> IO[bytes]:
    stream.seek(0)
    stream.seek(len(codecs.BOM_UTF8) if peek_bytes(stream, 3) == codecs.BOM_UTF8 else 0)
    return stream


def _iter_values(source: Source, stream: IO[bytes]) -> Iterator[Any]:
    prefix = "item"
    if _rewind(stream).read(4096).lstrip().startswith(b"{"):
        keys, tables = _scan_object(stream)
        if source.table is None and any(normalize_column(key) in source.known_columns for key in keys - tables.keys()):
            # A record's own lists, such as its chat messages, have known names.
            tables = {name: None for name in tables if normalize_column(name) not in source.known_columns}
            prefix = "" if not tables else prefix
        if prefix and not tables and source.value_column:
            pairs = ijson.kvitems(_rewind(stream), "", map_type=_UniqueKeyDict)
            return ({"id": key, source.value_column: value} for key, value in pairs)
        prefix = f"{source.select_table(list(tables))}.item" if tables else ""
    values: Iterator[Any] = ijson.items(_rewind(stream), prefix, map_type=_UniqueKeyDict)
    return values


def _scan_object(stream: IO[bytes]) -> tuple[set[str], dict[str, None]]:
    """Return the keys of the top-level object, and those whose value is an array of objects."""
    keys, tables, key, depth = set(), dict[str, None](), "", 0
    for (event, value), (next_event, _) in pairwise(ijson.basic_parse(_rewind(stream))):
        if event in ("start_map", "start_array"):
            depth += 1
            if depth == 2 and event == "start_array" and next_event == "start_map":
                tables[key] = None
        elif event in ("end_map", "end_array"):
            depth -= 1
        elif event == "map_key" and depth == 1:
            keys.add(key := value)
    return keys, tables


def _convert_value(value: Any) -> Any:
    if isinstance(value, _UniqueKeyDict) and value.duplicate_key is not None:
        raise ValueError(f"an object has the key `{value.duplicate_key}` twice")
    if isinstance(value, dict):
        return {key: _convert_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_convert_value, value))
    return SourceFloat(str(value)) if isinstance(value, Decimal) else value
