"""The header and rows of a table of text cells, for CSV, TSV and xlsx."""

from collections.abc import Iterable, Iterator, Sequence

from evalfleet.rows.formats.base import Source, SourceRecord, normalize_column

MAX_TITLE_LINES = 30


def count_known_columns(source: Source, cells: Sequence[str]) -> int:
    return len({normalize_column(cell) for cell in cells if len(cell) < 200} & source.known_columns)


def count_filled_cells(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header_index(source: Source, rows: Sequence[Sequence[str]]) -> int:
    """Return the index of the header among a table's first `rows`, which may start with titles."""
    scores, widths = [count_known_columns(source, row) for row in rows], list(map(count_filled_cells, rows))
    index = scores.index(max(scores))
    # One known name may be a value in a data row, unless every earlier row is narrower.
    if scores[index] > 1 or (scores[index] and max(widths[:index], default=0) < widths[index]):
        return index
    return widths.index(max(widths))


def iter_table_records(
    source: Source, header: tuple[str, list[str]], rows: Iterable[tuple[str, list[str]]], delimiter: str | None
) -> Iterator[SourceRecord]:
    """Yield a record for each of `rows`. Like `header`, each is a location and its cells."""
    names = [name.strip() for name in header[1]]
    normalized = list(map(normalize_column, names))
    known_indices = [index for index, name in enumerate(normalized) if name in source.known_columns]
    if duplicates := [names[index] for index in known_indices if normalized.count(normalized[index]) > 1]:
        raise source.create_error(header[0], f"the header has `{duplicates[0]}` twice")
    min_cell_count = max(known_indices, default=-1) + 1 if delimiter else 0
    for location, cells in rows:
        text = "".join(cells)
        is_header = len(cells) == len(names) > 1 and all(
            len(cell) < 200 and normalize_column(cell) == name for cell, name in zip(cells, normalized, strict=True)
        )
        if is_header or not text.strip():  # concatenated files repeat the header
            continue
        if len(text.encode()) > source.limits.max_row:
            raise source.create_size_error(location)
        if len(cells) < min_cell_count or (delimiter and "".join(cells[len(names) :]).strip()):
            hint = f"; quote any cell that contains {delimiter!r}" if len(cells) > len(names) else ""
            raise source.create_error(
                location, f"the header has {len(names)} cells and this row has {len(cells)}{hint}"
            )
        cells += [""] * (len(names) - len(cells))
        fields = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        yield SourceRecord(location, fields, is_typed=False, has_decimal_commas=delimiter == ";")
