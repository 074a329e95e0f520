"""Printing of report blocks to a terminal, or as plain text to a pipe."""

import os
import re
import sys
from collections.abc import Iterable
from typing import TextIO

from evalfleet.reports.formats.document import Banner, Block, BulletList, Heading, Table, Verbatim, to_single_line
from evalfleet.text import sanitize_text
lazy from evalfleet.producer.cli.drawing import draw_block

# A GitHub Actions runner executes log lines that start with `::name` or contain `##[name]`.
_RUNNER_COMMAND = re.compile(r"^([^\S\n]*:)(?=:)|(##)(?=\[)", re.MULTILINE)


def print_blocks(blocks: Iterable[Block], *, stderr: bool = False) -> None:
    file = sys.stderr if stderr else sys.stdout
    write_block = draw_block if file.isatty() else _write_plain
    previous: Block | None = None
    for block in blocks:
        after_heading = isinstance(previous, Heading)
        if isinstance(block, Heading | Banner) or (
            previous and not after_heading and _needs_blank_line(previous, block)
        ):
            print(file=file)
        write_block(block, file)
        previous = block
    file.flush()


def _needs_blank_line(previous: Block, block: Block) -> bool:
    return isinstance(block, Table) or (isinstance(previous, Table | Verbatim) and isinstance(block, str | Verbatim))


def _write_plain(block: Block, file: TextIO) -> None:
    """Write `block` without wrapping, so that grep matches whole lines."""
    match block:
        case Table(columns, rows):
            cells = [[to_single_line(cell) for cell in row] for row in (columns, *rows)]
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            cells.insert(1, ["-" * len(name) for name in cells[0]])
            text = "\n".join("  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in cells)
        case BulletList(lines):
            text = "\n".join(f"- {to_single_line(line)}" for line in lines)
        case Verbatim():
            text = sanitize_text(block.text)
        case Heading(content) | Banner(content) | str(content):
            text = to_single_line(content)
    print(_RUNNER_COMMAND.sub(r"\1\2 ", text) if "GITHUB_ACTIONS" in os.environ else text, file=file)
