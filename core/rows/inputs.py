"""Conversion of a file's records to validated rows, and to supplied outputs."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evalfleet.errors import UsageError
from evalfleet.records.plan import Columns, Prompt, Verifier, compute_short_digest
from evalfleet.rows import promptfoo
from evalfleet.rows.batch import Row
from evalfleet.rows.columns import (
    MISSING,
    ColumnOptions,
    describe_missing_column,
    find_expected_column,
    get_value,
    list_known_columns,
    map_columns,
)
from evalfleet.rows.formats.base import Source, SourceRecord, normalize_column, to_text
from evalfleet.rows.formats.detection import read_records
from evalfleet.rows.matching.modes import get_expected_value_error
from evalfleet.rows.templates import (
    SubjectTemplate,
    is_message_list,
    list_placeholders,
    parse_messages,
    render_verifier_prompt,
)
from evalfleet.settings import Limits
lazy from evalfleet.rows.qrels import read_qrels

_MAX_ID_LENGTH = 500
_TOTAL_LABEL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
_LABELS = dict.fromkeys(("true", "pass", "passed", "yes", "correct", "1", "1.0"), True) | dict.fromkeys(
    ("false", "fail", "failed", "no", "incorrect", "0", "0.0"), False
)


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    path: Path
    columns: ColumnOptions = field(default_factory=ColumnOptions)
    table: str | None = None
    qrels: Path | None = None


@dataclass(slots=True)
class SuppliedOutput:
    text: str | None
    label: bool | None
    arm: str | None = None


def check_verifiable(verifier: Verifier, columns: Columns, row: Row) -> None:
    """Raise `ValueError` if `verifier` could not grade any output of `row`."""
    if verifier.match and (message := get_expected_value_error(verifier.match, row)):
        raise ValueError(message)
    if verifier.prompt and verifier.prompt.is_template:
        try:
            render_verifier_prompt(verifier.prompt, columns, row, "")
        except ValueError as error:
            raise ValueError(f"in {verifier.prompt.path}, {error}") from None


class RowReader:
    """Reads the inputs file. `columns` is set once the first row has been read."""

    def __init__(
        self, options: InputOptions, limits: Limits, verifier: Verifier, prompts: Sequence[Prompt | None] = (None,)
    ) -> None:
        """`prompts` has each subject's prompt, whose placeholders every row must fill."""
        self._options, self._verifier, self._prompts = options, verifier, prompts
        names = [name for prompt in prompts for name in list_placeholders(prompt)]
        self._source = Source(options.path, limits, list_known_columns(options.columns, names), options.table)
        self._qrels = read_qrels(options.qrels, limits) if options.qrels else None
        self._templates: list[tuple[Prompt, SubjectTemplate]] = []
        self._id_locations: dict[str, str] = {}
        self._unjudged_ids: set[str] = set()
        self._duplicate_counts: dict[str, int] = {}
        self._previous_keys: tuple[str, ...] | None = None
        self._hidden_keys: set[str] = set()
        self.columns = Columns()

    def list_unsent_columns(self) -> list[str]:
        """Return the columns of the last row read that no prompt uses."""
        used = {normalize_column(name.partition(".")[0]) for _, template in self._templates for name in template.names}
        unsent = (key for key in self._previous_keys or () if key not in self._hidden_keys)
        return [key for key in unsent if normalize_column(key) not in used]

    def has_id(self, row_id: str) -> bool:
        return row_id in self._id_locations or row_id in self._unjudged_ids

    def iter_rows(self) -> Iterator[tuple[Row, SuppliedOutput | None]]:
        """Yield each row, with the output and the label that it carries if --output-field or --label-field is set."""
        with closing(read_records(self._source)) as records:
            for record in records:
                try:
                    if promptfoo.is_test_case(record.fields):
                        record.fields = promptfoo.flatten_test_case(record.fields)
                    if (keys := tuple(record.fields)) != self._previous_keys:
                        self._update_columns(record.fields)
                        self._previous_keys = keys
                    if row := self._create_row(record):
                        has_output = self._options.columns.output or self._options.columns.label
                        yield row, _read_output(record.fields, self._options.columns) if has_output else None
                except ValueError as error:
                    raise self._source.create_error(record.location, str(error)) from None
        if self._qrels and (unknown := [query for query in self._qrels if query not in self._id_locations]):
            raise UsageError(f"{self._options.qrels} judges the query '{unknown[0]}', which {self._source.path} lacks")
        if not self._id_locations:
            raise UsageError(f"{self._source.path} has no rows")

    def _update_columns(self, fields: dict[str, Any]) -> None:
        """The first record decides the columns, but an optional `expected` may first appear in a later one."""
        options, columns = self._options.columns, self.columns
        if self._previous_keys is None:
            columns = map_columns(fields, options, has_templates=all(map(list_placeholders, self._prompts)))
            if self._qrels and not columns.id:
                raise ValueError(describe_missing_column(fields, "`id` column, which --qrels needs", "--id-field"))
        if not self._qrels and (columns.expected is None or get_value(fields, columns.expected) is MISSING):
            is_required = bool(self._verifier.match) and not _has_final_reply(fields, columns)
            if columns.expected is None:
                columns = columns.replace(expected=find_expected_column(fields, options, is_required=is_required))
            elif is_required or (options.expected is None and find_expected_column(fields, options, is_required=False)):
                raise ValueError(f"this row has no `{columns.expected}`, unlike an earlier one")
        self.columns = columns
        self._templates = [
            (prompt, SubjectTemplate(prompt, columns)) for prompt in self._prompts if prompt and prompt.is_template
        ]
        # An answer's sibling keys, such as `answer_start`, would reveal it.
        expected_root = (columns.expected or "").partition(".")[0]
        hidden = columns.id, columns.input, columns.expected, expected_root, options.output, options.label
        normalized = {normalize_column(name) for name in hidden if name}
        self._hidden_keys = {
            key for key in fields if normalize_column(key) in normalized or promptfoo.EXPECTED_COLUMN.fullmatch(key)
        }

    def _create_row(self, record: SourceRecord) -> Row | None:
        """Return None for a query that --qrels does not judge, since it belongs to another split."""
        fields, columns = record.fields, self.columns
        row = Row("", "", "", "", {key: value for key, value in fields.items() if key not in self._hidden_keys})
        if columns.id:
            row.id = _read_id(fields, columns.id)
        if self._qrels is not None:
            if row.id not in self._qrels:
                self._unjudged_ids.add(row.id)
                return None
            row.expected = to_text(dict(sorted(self._qrels[row.id].items())))
        elif columns.expected:
            self._set_expected(row, record, columns.expected)
        self._set_input(row, record)
        row.digest = compute_short_digest(row.input, row.expected)
        if not columns.id:
            row.id = self._derive_id(row)
        if row.id in self._id_locations:
            raise ValueError(f"duplicate id '{row.id}', first used on {self._id_locations[row.id]}; see --id-field")
        self._id_locations[row.id] = record.location if columns.id else ""
        if not row.input.strip() and _TOTAL_LABEL.fullmatch(row.id):
            raise ValueError(f"'{row.id}' has no `input`, and looks like a spreadsheet total; delete it")
        # Without an id, such a row is a note below a table, or its text is in another column.
        if not (row.input.strip() or columns.id or self._templates or self._options.columns.input):
            raise ValueError(f"`{columns.input}` is empty; delete the row, or name the input with --input-field")
        check_verifiable(self._verifier, columns, row)
        for prompt, template in self._templates:
            try:
                template.check_row(row)
            except ValueError as error:
                raise ValueError(f"in {prompt.path}, {error}") from None
        return row

    def _set_input(self, row: Row, record: SourceRecord) -> None:
        if (column := self.columns.input) is None:
            row.input = to_text(_get_content(row, self._options.columns))
            return
        if (value := get_value(record.fields, column)) is MISSING or value is None:
            raise ValueError(f"this row has no `{column}`")
        if not record.is_typed:
            value = parse_messages(value) or value
        if not row.expected and _has_final_reply(record.fields, self.columns):
            value, row.expected, row.is_list = value[:-1], to_text(value[-1]["content"]), False
        row.input, row.is_chat = to_text(value), is_message_list(value)

    def _set_expected(self, row: Row, record: SourceRecord, column: str) -> None:
        match = self._verifier.match
        if promptfoo.EXPECTED_COLUMN.fullmatch(column):
            assertions = promptfoo.parse_assertions(record.fields)
            row.expected, row.is_list = "\n".join(map(str, assertions)), False
            row.assertions = assertions if len(assertions) > 1 or any(item.type for item in assertions) else None
            if match and not assertions:
                raise ValueError("this test has no assertion, which --match needs")
            return
        if (value := get_value(record.fields, column)) is MISSING:
            if match:
                raise ValueError(f"this row has no `{column}`, which --match {match} needs")
            return
        row.expected = "null" if value is None and match == "json" else to_text(value)
        if record.is_typed and row.expected.lstrip().startswith("["):
            row.is_list = isinstance(value, list)
        is_numeric = match in ("number", "math")
        if is_numeric and record.has_decimal_commas and re.fullmatch(r"-?\d+,\d{3}", row.expected.strip()):
            raise ValueError(f"'{row.expected}' is ambiguous; use a decimal point or remove the comma")

    def _derive_id(self, row: Row) -> str:
        """Return a digest of the row's content, which does not depend on the order of rows or columns."""
        content = sorted(
            (normalize_column(name), text) for name, text in _get_content(row, self._options.columns).items()
        )
        digest = hashlib.sha256(json.dumps([row.digest, content]).encode()).hexdigest() if content else row.digest
        if (row_id := digest[:16]) not in self._id_locations:
            return row_id
        self._duplicate_counts[row_id] = count = self._duplicate_counts.get(row_id, 1) + 1
        return f"{row_id}-{count}"


def _get_content(row: Row, options: ColumnOptions) -> dict[str, str]:
    """Return the row's other fields as text, without empty ones, promptfoo's metadata, outputs and labels."""
    excluded = [name.partition(".")[0] for name in (options.output, options.label) if name]
    names = sorted(name for name in row.fields if not name.startswith("__") and name not in excluded)
    return {name: text for name in names if (text := to_text(row.fields[name]))}


def _has_final_reply(fields: dict[str, Any], columns: Columns) -> bool:
    """Return whether the input is a `messages` transcript that ends with the expected reply, as for fine-tuning."""
    messages: Any = fields.get("messages") if columns.input == "messages" else None
    return is_message_list(messages) and len(messages) > 1 and messages[-1]["role"] == "assistant"


def _read_id(fields: dict[str, Any], column: str) -> str:
    value = get_value(fields, column)
    if value is MISSING or isinstance(value, list | dict | bool) or not (row_id := to_text(value).strip()):
        raise ValueError(f"this row needs an `{column}`, as text or a number; runs are compared by it")
    if len(row_id) > _MAX_ID_LENGTH:
        raise ValueError(f"this `{column}` is longer than {_MAX_ID_LENGTH} characters")
    return row_id


def _read_output(fields: dict[str, Any], options: ColumnOptions) -> SuppliedOutput:
    output = SuppliedOutput(None, None)
    if options.output:
        if (value := get_value(fields, options.output)) is MISSING:
            raise ValueError(describe_missing_column(fields, f"column `{options.output}`", "--output-field"))
        output.text = None if value is None else to_text(value)
    if options.label and (value := get_value(fields, options.label)) is not MISSING and (text := to_text(value)):
        if (label := _LABELS.get(text.strip().lower())) is None:
            raise ValueError(f"`{options.label}` is '{text[:50]}'; --label-field takes true or false, or pass or fail")
        output.label = label
    return output


class OutputReader:
    """Reads the --outputs file. `header` is set once a line such as the first of outputs.jsonl has been read."""

    def __init__(self, path: Path, limits: Limits, options: ColumnOptions, id_column: str | None) -> None:
        output_column = options.output or "output"
        self._options = ColumnOptions(output=output_column, label=options.label)
        self._id_columns = ["id", *filter(None, [id_column])]
        names = frozenset(map(normalize_column, [*self._id_columns, output_column]))
        self.source = Source(path, limits, names, value_column=output_column)
        self.header: dict[str, Any] = {}

    def iter_outputs(self) -> Iterator[tuple[str, str, SuppliedOutput]]:
        """Yield each output's location, its row's id and the output."""
        with closing(read_records(self.source)) as records:
            for index, record in enumerate(records):
                fields = record.fields
                column = next((name for name in self._id_columns if get_value(fields, name) is not MISSING), None)
                is_header = record.is_typed and not column and (index == 0 or "format" in fields)
                if is_header and get_value(fields, self._options.output or "") is MISSING:
                    self.header = fields
                    continue
                try:
                    if column is None:
                        raise ValueError(
                            "this output has no `id`; to grade a file that holds both inputs and outputs, "
                            "give it as INPUTS with --output-field"
                        )
                    row_id, output = _read_id(fields, column), _read_output(fields, self._options)
                except ValueError as error:
                    raise self.source.create_error(record.location, str(error)) from None
                output.arm = to_text(fields.get("arm")) or None
                yield record.location, row_id, output
