"""Relevance judgements, in the layouts of BEIR and TREC."""

from collections import defaultdict
from pathlib import Path

from evalfleet.errors import UsageError
from evalfleet.rows.formats.base import Source
from evalfleet.rows.formats.streams import iter_lines, open_decompressed
from evalfleet.settings import Limits

BEIR_QUERIES, _BEIR_QRELS = "queries.jsonl", "qrels/test.tsv"


def find_qrels(queries: Path) -> Path | None:
    """Return the test split's judgements, if `queries` is in a BEIR directory."""
    path = queries.parent / _BEIR_QRELS
    return path if queries.name.startswith(BEIR_QUERIES) and path.is_file() else None


def read_qrels(path: Path, limits: Limits) -> dict[str, dict[str, int]]:
    """Return the grade of each relevant document, by query id and then document id."""
    source, grades = Source(path, limits, frozenset()), defaultdict[str, dict[str, int]](dict)
    with open_decompressed(path) as (stream, _):
        lines = ((number, line.strip()) for number, line in enumerate(iter_lines(source, stream), 1) if line.strip())
        for index, (number, line) in enumerate(lines):
            # TREC's columns are separated by any whitespace, and the second is a constant. BEIR's ids may have spaces.
            is_trec = len(words := line.split()) == 4 and words[1] in ("0", "Q0")
            cells = words if is_trec or "\t" not in line else [cell.strip(' "') for cell in line.split("\t")]
            if len(cells) in (3, 4) and cells[-1].removeprefix("-").removesuffix(".0").isdecimal():
                if (grade := int(cells[-1].removesuffix(".0"))) > 0:
                    grades[cells[0]][cells[-2]] = grade
            elif index or len(cells) not in (3, 4):
                message = "write a query id, a document id and an integer grade, separated by tabs"
                raise source.create_error(f"line {number}", message)
    if not grades:
        raise UsageError(f"{path} has no relevant document")
    return dict(grades)
