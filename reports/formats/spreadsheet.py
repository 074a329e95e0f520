"""A flat record for each trial: the lines of `report --csv`, and the dicts of `Run.iter_trials`."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from evalfleet.records.results import Outcome, Results
from evalfleet.runs.case_fields import TAGS, CaseFields, list_tags
from evalfleet.text import sanitize_text

_COLUMNS = (
    "run trial case agent model ablation repeat status failing_graders "
    "detail ending version seconds tokens cost arm tags score"
).split()
# Spreadsheets run such a cell as a formula, and some start a new cell at a semicolon or a tab.
_FORMULA = re.compile(r"(?:^|(?<=[;\t\n]))(?=(?:[^\S\t\n]|\")*+[=+\-@\uff1d\uff0b\uff0d\uff20])")


def iter_trial_records(
    results: Results, outcomes: Collection[Outcome], case_fields: CaseFields | None = None
) -> Iterator[dict[str, Any]]:
    """Every record has the same keys: the fixed columns, each signal, then each row field. An unknown value is None."""
    return _iter_records(results, outcomes, case_fields, *_name_columns(outcomes, case_fields))


def write_csv(
    results: Results, outcomes: Collection[Outcome], file: TextIO, case_fields: CaseFields | None = None
) -> None:
    writer, (signal_columns, field_columns) = (
        csv.writer(file, lineterminator="\n"),
        _name_columns(outcomes, case_fields),
    )
    writer.writerow(map(_format_cell, [*_COLUMNS, *signal_columns.values(), *field_columns.values()]))
    records = _iter_records(results, outcomes, case_fields, signal_columns, field_columns)
    writer.writerows(map(_format_cell, record.values()) for record in records)


def _iter_records(
    results: Results,
    outcomes: Collection[Outcome],
    case_fields: CaseFields | None,
    signal_columns: dict[str, str],
    field_columns: dict[str, str],
) -> Iterator[dict[str, Any]]:
    for outcome, fields in case_fields.join_outcomes(outcomes) if case_fields else ((item, {}) for item in outcomes):
        arm = results.arms[outcome.arm]
        trial = results.run, outcome.trial, outcome.case, arm.agent, arm.model, arm.ablation, outcome.repeat
        verdict = outcome.status, " ".join(outcome.failing), outcome.detail, outcome.ending, outcome.version
        others = outcome.seconds, outcome.tokens, outcome.cost, arm.label, list_tags(fields), outcome.score
        record = dict(zip(_COLUMNS, (*trial, *verdict, *others), strict=True))
        record |= {column: outcome.signals.get(name) for name, column in signal_columns.items()}
        yield record | {column: fields.get(name) for name, column in field_columns.items()}


def _name_columns(
    outcomes: Collection[Outcome], case_fields: CaseFields | None
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the column of each signal and of each field. A name that is taken gets a prefix."""
    taken = set(_COLUMNS)

    def reserve_column(name: str, prefix: str) -> str:
        while name in taken:
            name = f"{prefix}.{name}"
        taken.add(name)
        return name

    signal_names = dict.fromkeys(name for outcome in outcomes for name in outcome.signals)
    field_names = [name for name in case_fields.list_names() if name != TAGS] if case_fields else []
    signal_columns = {name: reserve_column(name, "signal") for name in signal_names}
    return signal_columns, {name: reserve_column(name, "field") for name in field_names}


def _format_cell(value: object) -> object:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = ",".join(value)
    elif isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    return _FORMULA.sub("'", sanitize_text(value)) if isinstance(value, str) else value
