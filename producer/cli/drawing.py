"""Layout of report blocks for the width of a terminal."""

from collections.abc import Iterator
from typing import TextIO

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from evalfleet.reports.formats.document import Banner, Block, BulletList, Heading, Table, Verbatim, to_single_line
from evalfleet.text import sanitize_text

Column = tuple[str, ...]
"""The header followed by the cells."""
_COLUMN_GAP = 2
# Longer words may be wrapped, so that one long path does not split a table.
_MAX_UNBROKEN_WIDTH = 20


def draw_block(block: Block, file: TextIO) -> None:
    console = Console(file=file, highlight=False)
    match block:
        case Table(names, rows):
            columns = list(zip(*(map(to_single_line, row) for row in (names, *rows)), strict=True))
            for index, part in enumerate(_split_columns(columns, console.width)):
                console.line(bool(index))
                console.print(_build_grid(part, console.width))
        case BulletList(lines):
            grid = Grid.grid(padding=(0, 1))
            grid.add_column()
            grid.add_column(overflow="fold")
            for line in lines:
                grid.add_row("-", Text(to_single_line(line)))
            console.print(grid)
        case Verbatim(text):
            console.print(Text(sanitize_text(text)), soft_wrap=True)
        case Heading(text):
            console.print(Text(to_single_line(text), style="bold"))
        case Banner(text, is_success):
            console.print(Text(to_single_line(text), style="bold green" if is_success else "bold red"))
        case _:
            console.print(Text(to_single_line(block)))


def _split_columns(columns: list[Column], width: int) -> Iterator[list[Column]]:
    """Split a table that exceeds `width` into several, each of which repeats the first column."""
    first, part = columns[0], [columns[0]]
    available = remaining = width - min(_measure_words(first), width * 2 // 3)
    for column in columns[1:]:
        required = _COLUMN_GAP + max(_measure_words(column[:1]), min(_measure_words(column), _MAX_UNBROKEN_WIDTH))
        if required > remaining and len(part) > 1:
            yield part
            part, remaining = [first], available
        part.append(column)
        remaining -= required
    yield part


def _build_grid(columns: list[Column], width: int) -> Grid:
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, _COLUMN_GAP - 1, 0, 0), pad_edge=False)
    widths = _fit_widths(columns, width - _COLUMN_GAP * (len(columns) - 1))
    for column, column_width in zip(columns, widths, strict=True):
        grid.add_column(Text(column[0]), overflow="fold", width=column_width)
    for row in zip(*(column[1:] for column in columns), strict=True):
        grid.add_row(*map(Text, row))
    return grid


def _fit_widths(columns: list[Column], available: int) -> list[int]:
    """Return column widths that fit `available`, wrapping between words before breaking any word."""
    widths = [max(1, min(available, max(map(cell_len, column)))) for column in columns]
    for min_widths in ([_measure_words(column) for column in columns], [1] * len(columns)):
        while sum(widths) > available and (wide := [i for i, minimum in enumerate(min_widths) if widths[i] > minimum]):
            widths[max(wide, key=widths.__getitem__)] -= 1
    return widths


def _measure_words(cells: Column) -> int:
    """Return the width of the widest word in `cells`."""
    return max((cell_len(word) for cell in cells for word in cell.split()), default=1)
