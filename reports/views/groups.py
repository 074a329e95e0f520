"""A run's rates for each tag, or for each value of a row's field."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from evalfleet.base_models import Model
from evalfleet.compressed_sequence import SequentialLookup
from evalfleet.errors import UsageError, format_unknown_name_error
from evalfleet.records.results import CaseResult, Range, Results
from evalfleet.reports.analysis.statistics import estimate_mean
from evalfleet.reports.formats.document import Block, Heading, Table, truncate_text
from evalfleet.reports.formats.numbers import UNKNOWN, format_percent, format_range
from evalfleet.runs.case_fields import TAGS, CaseFields, Fields, list_tags

_MAX_VALUES = 1000


class GroupView(Model):
    value: Any
    """None for the cases that have no value."""
    arm: str
    cases: int
    passed: int
    failed: int
    errors: int
    pass_at_1: float | None
    """None if one of its cases has no graded trial."""
    interval: Range
    """The 95% interval of `pass_at_1`, or its bounds if it is None."""
    mean_score: float | None


class GroupsView(Model):
    by: str
    groups: list[GroupView]


@dataclass
class _GroupAccumulator:
    totals: CaseResult = field(default_factory=lambda: CaseResult(""))
    rates: Counter[float | None] = field(default_factory=Counter)
    scores: Counter[float | None] = field(default_factory=Counter)

    def add_case(self, case: CaseResult) -> None:
        self.totals.passed += case.passed
        self.totals.failed += case.failed
        self.totals.errors += case.errors
        self.rates[case.passed / case.graded if case.graded else None] += 1
        self.scores[case.mean_score] += 1

    def build_view(self, value: Any, arm: str) -> GroupView:
        rate, interval = estimate_mean(self.rates)
        return GroupView(
            value=value,
            arm=arm,
            cases=self.rates.total(),
            passed=self.totals.passed,
            failed=self.totals.failed,
            errors=self.totals.errors,
            pass_at_1=rate,
            interval=interval,
            mean_score=estimate_mean(self.scores)[0],
        )


def build_groups(results: Results, case_fields: CaseFields, by: str) -> GroupsView:
    """Group the cases of `results` by the field `by`. A case with a list of values is in the group of each."""
    lookups = [SequentialLookup((case.id, case) for case in arm.cases) for arm in results.arms]
    groups: dict[str, dict[int, _GroupAccumulator]] = defaultdict(lambda: defaultdict(_GroupAccumulator))
    names: set[str] = set()
    for case_id, fields in case_fields:
        names.update(fields)
        keys = {json.dumps(value, sort_keys=True) for value in list_values(fields, by)} or {"null"}
        for index, lookup in enumerate(lookups):
            # The cases that an early stop reached are a random sample, so the others leave no rate unknown.
            if (case := lookup.pop(case_id)) and (case.graded or not results.stopped_early):
                for key in keys:
                    groups[key][index].add_case(case)
        if len(groups) > _MAX_VALUES:
            raise UsageError(f"--by {by}: it has more than {_MAX_VALUES:,} values; use `report --csv`")
    if by not in (choices := names - {TAGS} | {"tag"} if TAGS in names else names) | names:
        raise UsageError(f"--by: {format_unknown_name_error('field', by, choices)}")
    views = [
        group.build_view(value, results.arms[index].label)
        for value, key in sorted(((json.loads(key), key) for key in groups), key=_get_sort_key)
        for index, group in sorted(groups[key].items())
    ]
    return GroupsView(by=by, groups=views)


def list_values(fields: Fields, by: str) -> list[Any]:
    if by == TAGS or (by == "tag" and by not in fields):
        return list_tags(fields)
    value = fields.get(by)
    return value if isinstance(value, list) else [] if value in (None, "") else [value]


def _get_sort_key(entry: tuple[Any, str]) -> tuple[int, float, str]:
    value, key = entry
    return (0, value, key) if isinstance(value, int | float) else (2 if value is None else 1, 0, key.casefold())


def build_groups_report(view: GroupsView) -> Iterator[Block]:
    has_scores = any(group.mean_score != group.pass_at_1 for group in view.groups)
    rows = [
        [
            _format_value(group.value),
            group.arm,
            f"{group.cases:,}",
            f"{format_percent(group.pass_at_1)} ({format_range(group.interval)})",
            *([UNKNOWN if group.mean_score is None else f"{group.mean_score:.3f}"] if has_scores else []),
            f"{group.errors:,}",
        ]
        for group in view.groups
    ]
    by = truncate_text(view.by, 60)
    yield Heading(f"By {by}")
    yield Table([by, "Arm", "Cases", "pass@1", *(["Mean score"] if has_scores else []), "Errors"], rows)
    yield "In brackets: each group's own 95% interval, or the bounds of a rate that is unknown."


def _format_value(value: Any) -> str:
    return "(none)" if value is None else truncate_text(format_field_value(value), 60)


def format_field_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)
