"""The documents of the run view: statistics, the grid of cases by arms, and rows or signals."""

import ast
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from evalfleet.compressed_sequence import iter_sorted
from evalfleet.records.plan import Plan
from evalfleet.records.results import Outcome, Results
from evalfleet.reports.dashboard.ablations import describe_ablations
from evalfleet.reports.formats.numbers import prefix_ending
from evalfleet.reports.views.conclusions import build_conclusions
from evalfleet.reports.views.groups import build_groups, format_field_value, list_values
from evalfleet.reports.views.run_list import Overview
from evalfleet.runs.case_fields import TAGS, CaseFields, Fields
from evalfleet.runs.outcomes import group_by_case
from evalfleet.store import Store, layout
lazy from evalfleet.reports.views.calibration import check_solutions, list_setup_failures
lazy from evalfleet.rows.details import iter_row_details

# A case with more repeats spans several grid lines, which bounds the size of a line.
_MAX_REPEATS_PER_LINE = 100
_MAX_GROUP_FIELDS, _MAX_GROUP_VALUES = 20, 200
_get_case = attrgetter("case")

TrialMark = tuple[str, str, str, float | None]
"""A trial's id, status and failure reason, and its score if that is partial credit."""


@dataclass(slots=True)
class _GridEntry:
    """A trial in the grid, with the failure and error counts of its case."""

    case: str
    failed: int
    errors: int
    arm: int
    repeat: int
    mark: TrialMark | None


def build_run_document(store: Store, plan: Plan, overview: Overview) -> dict[str, object]:
    baseline = overview.gate.baseline if overview.gate else None
    document: dict[str, object] = {
        "results": overview,
        "conclusions": build_conclusions(overview),
        "is_baseline_stored": bool(baseline and is_run_stored(store, baseline)),
        "planned_trials": plan.trial_count,
        "repeats": plan.repeats,
        "ablations": describe_ablations(plan),
        "settings": _parse_settings({"evalfleet": plan.version} | overview.tested),
        "arm_settings": [_parse_settings(arm.tested) for arm in overview.arms],
    }
    if plan.kind == "calibration":
        checks = check_solutions(store, plan)
        mismatches = [*list_setup_failures(checks), *(check for check in checks if check.verdict == "mismatch")]
        document["mismatches"] = [(check.trial, check.summary) for check in mismatches]
    return document


def is_run_stored(store: Store, run: str) -> bool:
    is_valid = run not in ("", ".", "..") and "/" not in run
    return (
        is_valid
        and store.exists(layout.get_run_key(run, layout.PLAN))
        and not store.exists(layout.get_tombstone_key(run))
    )


def _parse_settings(settings: dict[str, str]) -> dict[str, str | list[str] | None]:
    return {name: parse_setting(value) for name, value in settings.items()}


def parse_setting(value: str | None) -> str | list[str] | None:
    """Return the words of a setting that results.json holds as the `repr` of a list, such as a command."""
    if value and value.startswith("["):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if isinstance(words := ast.literal_eval(value), list) and all(isinstance(word, str) for word in words):
                return words
    return value


def list_group_fields(store: Store, plan: Plan) -> list[str]:
    """Return the names of the fields that have few enough values for a table of rates."""
    values: dict[str, set[str]] = defaultdict(set)
    for _, fields in CaseFields(store, plan):
        for name in fields:
            if len(values[name]) <= _MAX_GROUP_VALUES:
                values[name].update(map(format_field_value, list_values(fields, name)))
    return [name for name, distinct in values.items() if 0 < len(distinct) <= _MAX_GROUP_VALUES][:_MAX_GROUP_FIELDS]


def build_groups_document(store: Store, plan: Plan, results: Results, by: str) -> dict[str, object]:
    groups = build_groups(results, CaseFields(store, plan), by).groups
    for group in groups:
        group.value = None if group.value is None else format_field_value(group.value)
    return {"groups": groups}


def _format_fields(fields: Fields) -> dict[str, list[str]]:
    return {name: list(map(format_field_value, list_values(fields, name))) for name in fields}


def build_run_lists(
    store: Store, plan: Plan, outcomes: Callable[[], Collection[Outcome]]
) -> dict[str, Iterator[object]]:
    """Return the run's lists by name, as generators that read nothing until they are iterated."""

    def iter_cases() -> Iterator[object]:
        yield from iter_grid_lines(plan, outcomes())

    def iter_signals() -> Iterator[object]:
        with_signals = (outcome for outcome in outcomes() if outcome.signals)
        for outcome in iter_sorted(Outcome, with_signals, lambda outcome: outcome.status == "pass"):
            yield {"mark": build_mark(outcome), "signals": outcome.signals}

    return {"cases": iter_cases()} | (
        {"rows": iter_row_lines(store, plan)} if plan.rows else {"signals": iter_signals()}
    )


def iter_row_lines(store: Store, plan: Plan) -> Iterator[dict[str, object]]:
    yield from (row._asdict() | {"fields": _format_fields(row.fields or {})} for row in iter_row_details(store, plan))


def iter_grid_lines(plan: Plan, outcomes: Collection[Outcome]) -> Iterator[dict[str, object]]:
    """Yield cases by descending failure count, then error count, then in plan order."""
    case_filters = [None if arm.only is None else set(arm.only) for arm in plan.arms]
    tags = {task.name: task.tags for task in plan.tasks if task.tags}
    worst_first = iter_sorted(
        _GridEntry, _iter_grid_entries(plan, outcomes), lambda entry: (-entry.failed, -entry.errors)
    )
    for case, entries in groupby(worst_first, _get_case):
        marks = {(entry.arm, entry.repeat): entry.mark for entry in entries}
        for first in range(1, plan.repeats + 1, _MAX_REPEATS_PER_LINE):
            repeats = range(first, min(first + _MAX_REPEATS_PER_LINE, plan.repeats + 1))
            cells = [
                [marks.get((arm, repeat)) for repeat in repeats] if case_filter is None or case in case_filter else []
                for arm, case_filter in enumerate(case_filters)
            ]
            yield {"id": case, "cells": cells, "fields": {TAGS: tags[case]} if case in tags else {}}


def _iter_grid_entries(plan: Plan, outcomes: Collection[Outcome]) -> Iterator[_GridEntry]:
    tasks = (task.name for task in plan.tasks)
    for case, group in groupby(outcomes, _get_case) if plan.rows else group_by_case(plan.kind, tasks, outcomes):
        marks = [(outcome.arm, outcome.repeat, build_mark(outcome)) for outcome in group]
        statuses = [status for _, _, (_, status, _, _) in marks]
        failed, errors = statuses.count("fail"), statuses.count("error")
        yield from (_GridEntry(case, failed, errors, *fields) for fields in marks)
        if not marks:
            yield _GridEntry(case, 0, 0, 0, 1, None)


def build_mark(outcome: Outcome) -> TrialMark:
    reason = f"{', '.join(outcome.failing)}: {outcome.detail}".removesuffix(": ") if outcome.failing else outcome.detail
    score = None if outcome.score == (outcome.status == "pass") else outcome.score
    return outcome.trial, outcome.status, prefix_ending(outcome, reason), score
