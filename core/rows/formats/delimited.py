"""CSV and TSV."""

import csv
import threading
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO

from evalfleet.rows.formats.base import Source, SourceRecord
from evalfleet.rows.formats.streams import iter_lines
from evalfleet.rows.formats.tables import MAX_TITLE_LINES, count_known_columns, find_header_index, iter_table_records

_DELIMITERS = ",\t;|"
_FIELD_LIMIT_LOCK = threading.Lock()


def read_delimited(source: Source, stream: IO[bytes]) -> Iterator[SourceRecord]:
    lines = iter_lines(source, stream)
    if not (head := list(islice(lines, MAX_TITLE_LINES))):
        return
    delimiters = "\t,;|" if ".tsv" in source.path.name.lower() else _DELIMITERS
    candidates = (_find_header(source, head, delimiter) for delimiter in delimiters)
    index, delimiter, names = max(
        candidates, key=lambda header: (count := count_known_columns(source, header[2]), 0 if count else len(header[2]))
    )
    is_padded = delimiter != "\t" and f"{delimiter} " in head[index]
    rows = _iter_rows(source, chain(head[index + 1 :], lines), index + 1, delimiter, is_padded)
    yield from iter_table_records(source, (f"line {index + 1}", names), rows, delimiter)


def _find_header(source: Source, head: list[str], delimiter: str) -> tuple[int, str, list[str]]:
    """Return the header's index in `head`, `delimiter`, and the header's cells."""
    rows = []
    for line in head:
        quoted = _read_cells(source, csv.reader([line], delimiter=delimiter, skipinitialspace=True)) or []
        split = [cell.strip(' "\n') for cell in line.split(delimiter)]
        # A line that is quoted whole has one cell when parsed.
        rows.append(max(quoted, split, key=lambda cells: count_known_columns(source, cells)))
    index = find_header_index(source, rows)
    return index, delimiter, rows[index]


def _read_cells(source: Source, reader: Iterator[list[str]]) -> list[str] | None:
    with _FIELD_LIMIT_LOCK:  # the field size limit is process-wide, so restore it after each row
        previous_limit = csv.field_size_limit(source.limits.max_row + 2)
        try:
            return next(reader, None)
        finally:
            csv.field_size_limit(previous_limit)


def _iter_rows(
    source: Source, lines: Iterator[str], header_number: int, delimiter: str, is_padded: bool
) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=is_padded)
    while True:
        location = f"line {header_number + reader.line_num + 1}"
        try:
            cells = _read_cells(source, reader)
        except csv.Error as error:
            if "field limit" in str(error):
                raise source.create_size_error(location, "this row, or an unclosed quote,") from None
            message = 'a quote is not closed at the end of its cell; quote the cell and escape quotes as ""'
            raise source.create_error(location, message) from None
        if cells is None:
            return
        yield location, cells
