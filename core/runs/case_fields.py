"""The attributes of a run's cases: a task's tags, or a row's other fields."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import Any

from evalfleet.compressed_sequence import SequentialLookup
from evalfleet.records.plan import Plan
from evalfleet.records.results import Outcome
from evalfleet.store import Store
lazy from evalfleet.rows.batch import load_batch

TAGS = "tags"
type Fields = dict[str, Any]


class CaseFields:
    """Iterates over each case's id and fields, in order. Rows are read again each time, to bound memory."""

    def __init__(self, store: Store, plan: Plan) -> None:
        self._store, self._plan = store, plan

    def __iter__(self) -> Iterator[tuple[str, Fields]]:
        if self._plan.rows is None:
            return ((task.name, {TAGS: list(task.tags)}) for task in self._plan.tasks)
        rows = (row for digest in self._plan.rows.batches for row in load_batch(self._store, digest).rows)
        return ((case, next(copies).fields) for case, copies in groupby(rows, attrgetter("id")))

    def list_names(self) -> list[str]:
        return list(dict.fromkeys(name for _, fields in self for name in fields))

    def join_outcomes(self, outcomes: Iterable[Outcome]) -> Iterator[tuple[Outcome, Fields]]:
        """Yield each of `outcomes` with the fields of its case."""
        if self._plan.rows is None:
            by_case = dict(self)
            yield from ((outcome, by_case[outcome.case]) for outcome in outcomes)
            return
        lookup = SequentialLookup(self)
        for case, group in groupby(outcomes, attrgetter("case")):  # outcomes of rows are in case order
            fields = lookup.pop(case) or {}
            yield from ((outcome, fields) for outcome in group)


def list_tags(fields: Fields) -> list[Any]:
    """Return the tags of a case. A row's are in its field `tags`, as a list or separated by commas."""
    tags = fields.get(TAGS)
    if isinstance(tags, str):
        return [tag.strip() for tag in tags.split(",") if tag.strip()]
    return [] if tags is None else list(tags) if isinstance(tags, list) else [tags]
