"""Excel workbooks, through openpyxl."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from datetime import date, datetime, time
from itertools import chain, islice
from typing import IO, Any
from xml.etree.ElementTree import ParseError

from evalfleet.errors import UsageError
from evalfleet.rows.formats.base import Source, SourceRecord
from evalfleet.rows.formats.streams import open_random_access
from evalfleet.rows.formats.tables import MAX_TITLE_LINES, count_known_columns, find_header_index, iter_table_records


def read_xlsx(source: Source, stream: IO[bytes]) -> Iterator[SourceRecord]:
    try:
        from openpyxl import load_workbook
    except ImportError:
        raise source.create_extra_error("xlsx") from None
    with open_random_access(source, stream) as file:
        try:
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
                workbook = load_workbook(file, read_only=True, data_only=True)
            with closing(workbook):
                yield from _read_sheet(source, _select_sheet(source, workbook.worksheets))
        except (KeyError, ValueError, ParseError) as error:
            raise UsageError(f"{source.path} is not a readable .xlsx workbook: {error}") from None


def _select_sheet(source: Source, sheets: list[Any]) -> Any:
    by_title = {sheet.title: sheet for sheet in sheets}
    with_header = [
        title
        for title, sheet in by_title.items()
        if any(count_known_columns(source, cells) for _, cells in islice(_iter_rows(sheet), MAX_TITLE_LINES))
    ]
    return by_title[source.select_table(with_header if with_header and source.table is None else list(by_title))]


def _read_sheet(source: Source, sheet: Any) -> Iterator[SourceRecord]:
    rows = _iter_rows(sheet)
    if head := list(islice(rows, MAX_TITLE_LINES)):
        index = find_header_index(source, [cells for _, cells in head])
        yield from iter_table_records(source, head[index], chain(head[index + 1 :], rows), None)


def _iter_rows(sheet: Any) -> Iterator[tuple[str, list[str]]]:
    sheet.reset_dimensions()  # some writers record a wrong range, which would drop rows
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        yield f"sheet '{sheet.title}', row {number}", list(map(_format_cell, values))


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # the precision that a spreadsheet displays
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return "" if value is None else value.isoformat() if isinstance(value, date | time) else str(value)
