"""The mapping from a file's columns to a row's id, input and expected value."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from evalfleet.records.plan import Columns
from evalfleet.rows.formats.base import format_columns, normalize_column
from evalfleet.rows.promptfoo import EXPECTED_COLUMN

type _Tiers = tuple[tuple[str, ...], ...]
"""Normalized column names in order of precedence. Two columns of the same tier are ambiguous."""

NO_COLUMN = "none"
MISSING = object()
_ID_NAMES: _Tiers = (("id",), ("_id",))
_INPUT_NAMES: _Tiers = (
    ("input",),
    ("question", "prompt", "query", "problem", "messages", "inputs", "instruction", "user_input"),
    ("text",),
)
_EXPECTED_NAMES: _Tiers = (
    ("expected",),
    ("__expected", "__expected1"),
    (
        *("answer", "answers", "ideal", "target", "targets", "expected_output", "expected_answer", "gold"),
        *("gold_answer", "ground_truth", "reference_answer", "best_answer", "correct_answer", "final_answer"),
    ),
    ("reference", "solution"),
)
# With a verifier model, `label` may be a category or a reference verdict.
_MATCH_NAMES: _Tiers = (*_EXPECTED_NAMES, ("label",))
_EXPECTED_LOOKALIKE = re.compile(r"^\W*(expec|exepc|expc|expet|excepted)|(^|_)(answers?|gold|ideal)(_|$)|ground.?truth")


@dataclass(frozen=True, kw_only=True)
class ColumnOptions:
    """The --*-field flags. Each is a column's name, or a path such as `answers.text`."""

    id: str | None = None
    input: str | None = None
    expected: str | None = None
    output: str | None = None
    label: str | None = None


def list_known_columns(options: ColumnOptions, other_names: Collection[str]) -> frozenset[str]:
    usual = (name for tiers in (_ID_NAMES, _INPUT_NAMES, _EXPECTED_NAMES) for tier in tiers for name in tier)
    return frozenset(map(normalize_column, [*usual, *filter(None, vars(options).values()), *other_names]))


def get_value(fields: dict[str, Any], name: str) -> Any:
    """Return the value of the column or dotted path `name`, or `MISSING`. A column's name is case-insensitive."""
    if name in fields:
        return fields[name]
    normalized = normalize_column(name)
    for key, value in fields.items():
        if normalize_column(key) == normalized:
            return value
    parent, _, child = name.rpartition(".")
    container = get_value(fields, parent) if parent else None
    if isinstance(container, list) and child.isdecimal() and int(child) < len(container):
        return container[int(child)]
    return container.get(child, MISSING) if isinstance(container, dict) else MISSING


def describe_missing_column(fields: dict[str, Any], description: str, flag: str) -> str:
    return f"there is no {description}; the columns are {format_columns(list(fields))}; name one with {flag}"


def _find_column(fields: dict[str, Any], flag: str, name: str | None, tiers: _Tiers) -> str | None:
    """Raise `ValueError` if `name` is absent, or if it is None and the usual names are ambiguous."""
    if name == NO_COLUMN and name not in fields:
        return None
    if name in fields:
        return name
    for tier in tiers if name is None else [(normalize_column(name),)]:
        matches = [key for key in fields if normalize_column(key) in tier]
        if len(matches) > 1:
            raise ValueError(f"the columns {format_columns(matches)} are ambiguous; choose one with {flag}")
        if matches:
            return matches[0]
    if name is not None and get_value(fields, name) is MISSING:
        raise ValueError(describe_missing_column(fields, f"column `{name}`", flag))
    return name


def find_expected_column(fields: dict[str, Any], options: ColumnOptions, *, is_required: bool) -> str | None:
    """Raise `ValueError` if there is none and it `is_required`, or if a column's name resembles a usual one."""
    taken = {normalize_column(name) for name in (options.id, options.input, options.output, options.label) if name}
    free = fields if options.expected else {key: fields[key] for key in fields if normalize_column(key) not in taken}
    column = _find_column(free, "--expected-field", options.expected, _MATCH_NAMES if is_required else _EXPECTED_NAMES)
    if column is None and is_required:
        raise ValueError(describe_missing_column(fields, "`expected` column, which --match needs", "--expected-field"))
    lookalikes = (key for key in free if _EXPECTED_LOOKALIKE.search(normalize_column(key)))
    if column is None and options.expected is None and (lookalike := next(lookalikes, None)):
        raise ValueError(
            f"this row has `{lookalike}` and no `expected`; the columns are {format_columns(list(fields))}; "
            f"name one with --expected-field, or give --expected-field {NO_COLUMN}"
        )
    return column


def map_columns(fields: dict[str, Any], options: ColumnOptions, *, has_templates: bool) -> Columns:
    """Choose the id and input columns from a file's first record. Raise `ValueError` if the input is unknown.

    `has_templates` says that every subject's prompt can build the input from other columns.
    """
    taken = {normalize_column(name) for name in (options.expected, options.output, options.label) if name}
    free = fields if options.input else {key: fields[key] for key in fields if normalize_column(key) not in taken}
    input_column = _find_column(free, "--input-field", options.input, _INPUT_NAMES)
    if input_column is None and not has_templates:
        variables = [key for key in free if not key.startswith("__")]
        if len(variables) != 1 or not any(map(EXPECTED_COLUMN.fullmatch, fields)):
            message = describe_missing_column(fields, "`input` column", "--input-field")
            raise ValueError(f"{message}, or write {{{{column}}}} in --prompt")
        input_column = variables[0]
    return Columns(id=_find_column(fields, "--id-field", options.id, _ID_NAMES), input=input_column, expected=None)
