"""Selection of a file's reader, by its signature, its suffix and its first characters."""

import codecs
import json
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import IO

from evalfleet.errors import UsageError
from evalfleet.rows.formats.base import Source, SourceRecord
from evalfleet.rows.formats.json_lines import read_json_lines
from evalfleet.rows.formats.streams import ZIP_SIGNATURE, open_decompressed, peek_bytes
lazy from evalfleet.rows.formats.delimited import read_delimited
lazy from evalfleet.rows.formats.json_document import read_json_document
lazy from evalfleet.rows.formats.parquet import read_parquet
lazy from evalfleet.rows.formats.xlsx import read_xlsx
lazy from evalfleet.rows.formats.yaml_document import read_yaml_document

_UNSUPPORTED_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to download the data",
    b"\xd0\xcf\x11\xe0": "an .xls or encrypted workbook; save it as an unencrypted .xlsx",
}


def read_records(source: Source) -> Generator[SourceRecord]:
    with open_decompressed(source.path) as (stream, suffix):
        yield from _select_reader(source, stream, suffix)(source, stream)


def _select_reader(
    source: Source, stream: IO[bytes], suffix: str
) -> Callable[[Source, IO[bytes]], Iterator[SourceRecord]]:
    head = peek_bytes(stream, 4096)
    for signature, description in _UNSUPPORTED_SIGNATURES.items():
        if head.startswith(signature):
            raise UsageError(f"{source.path} is {description}")
    if head.startswith(b"PAR1"):
        return read_parquet
    if head.startswith(ZIP_SIGNATURE):
        return read_xlsx
    if suffix in (".yaml", ".yml"):
        return read_yaml_document
    first_character = head.removeprefix(codecs.BOM_UTF8).lstrip()[:1] or b"{"
    is_json = suffix in (".json", ".jsonl", ".ndjson")
    if suffix in (".csv", ".tsv") or not (is_json or first_character in b"{["):
        return read_delimited
    if first_character == b"[":
        return read_json_document
    if first_character != b"{" or suffix in (".jsonl", ".ndjson") or _is_json_lines(source, stream):
        return read_json_lines
    return read_json_document


def _is_json_lines(source: Source, stream: IO[bytes]) -> bool:
    """Return whether the content is blank, or its first line is a complete value and more lines follow."""
    head = peek_bytes(stream, source.limits.max_row + 4096).removeprefix(codecs.BOM_UTF8).strip()
    first_line, _, remainder = head.replace(b"\r", b"\n").partition(b"\n")
    with suppress(ValueError, RecursionError):
        return not head or (bool(remainder) and json.loads(first_line.decode(errors="replace")) is not None)
    return False
